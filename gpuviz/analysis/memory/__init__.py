"""Findings about one device's memory: why it ran out, what leaks and what is wasted."""
