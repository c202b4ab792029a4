"""Writes a run in each export format. Start at exporting.py."""
