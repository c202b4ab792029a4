"""Copies a growing recording to an object store, from a process of its own."""
