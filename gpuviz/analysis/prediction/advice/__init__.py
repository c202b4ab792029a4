"""Finds the fixes for a step that does not fit, and words them."""
