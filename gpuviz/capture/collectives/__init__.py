"""Watches torch.distributed: groups from Python, and every operation from a kernel on the dispatcher."""
