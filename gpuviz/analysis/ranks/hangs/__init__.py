"""Finds why ranks wait for good: hangs, and calls that do not match."""
