"""PyTorch's allocator: its settings, its limit, and replays through a model of it."""
