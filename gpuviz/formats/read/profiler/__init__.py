"""Reads torch.profiler's traces."""
