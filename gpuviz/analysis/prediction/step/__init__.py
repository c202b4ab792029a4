"""Reconstructs the whole step, even if it ran out of memory part of the way through."""
