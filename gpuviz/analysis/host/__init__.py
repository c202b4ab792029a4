"""Findings about the host's memory: leaks, kills and a full /dev/shm."""
