"""The host's memory: that of the process, its children and /dev/shm, and the DataLoaders that use it."""
