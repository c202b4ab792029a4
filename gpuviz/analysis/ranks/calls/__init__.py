"""Matches the ranks' collective calls with each other, and puts them on one clock."""
