"""Finds the ranks that keep the others waiting, and why."""
