"""Attributes each block to an owner, module, role, shape and loop."""
