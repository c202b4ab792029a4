"""Gets from a path to plain data, through folders, archives and compression, within the stated limits."""
