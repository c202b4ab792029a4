"""Watches torch.distributed: process groups from Python, and each collective from a kernel on the dispatcher."""
