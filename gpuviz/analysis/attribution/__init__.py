"""Whose a block is and what it is for: its owner, module, role, shape and loop."""
