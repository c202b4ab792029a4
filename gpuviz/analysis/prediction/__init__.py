"""Predicts what the allocator would do under other settings, or on a GPU of another size."""
