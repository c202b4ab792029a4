"""Recordings on disk and in memory: typed tables, the file format, and following a file or folder as it grows."""
