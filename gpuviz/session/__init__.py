"""Recordings on disk and in memory. Nothing here imports torch or Bokeh."""
