"""Searches the job's Python objects for what keeps a tensor alive."""
