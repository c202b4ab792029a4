"""Matches collectives across ranks, aligns the ranks' clocks, and finds the ranks that hold the others up."""
