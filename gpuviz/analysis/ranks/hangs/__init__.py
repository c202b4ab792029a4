"""Finds hangs, and calls that do not match between ranks."""
