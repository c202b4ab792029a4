"""The fixes for a step that does not fit, and their words."""
