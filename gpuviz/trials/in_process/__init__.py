"""Trials of a function, which run in the user's own process and so must put its state back."""
