"""Reads PyTorch's memory snapshots."""
