"""Polls the figures that have no events: the driver's totals, pinned-memory counters and allocator settings."""
