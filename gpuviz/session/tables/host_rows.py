"""The rows about the host's memory."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple


class HostSample(NamedTuple):
    time: int
    resident: int
    anonymous: int | None  # The part of `resident` that no file or shared memory backs: the heap.
    children: int | None  # The proportional set sizes of all the processes under this one.
    total: int | None  # This process and its children, with each page counted once.
    processes: int  # How many children it has.
    shared: int | None  # In use in /dev/shm, by any process.
    shared_limit: int | None
    mapped: int | None  # The files of /dev/shm that this process has mapped. Not every sample counts them.
    free: int  # The least that is free under any cgroup's limit or on the machine.
    limit: int  # The lowest of those limits.
    machine: int  # The machine's memory. A lower `limit` is a cgroup's.
    kills: int | None  # The kernel's count of OOM kills in the cgroup, or else on the machine.
    malloc_free: int | None = None  # What glibc's malloc keeps of freed memory. Not every sample counts it.


class ChildSample(NamedTuple):
    """The workers that one DataLoader started together, or any other one child process."""

    time: int
    group: int  # The first of their pids.
    loader: int | None  # The owner that stands for the line which started the workers. It is 0 if that is unknown.
    processes: int
    largest: int  # The pid of the process with the most private memory.
    private: int  # Summed over the group: the pages that no other process has.
    anonymous: int  # Summed likewise. A page that is copied after a fork adds to `private` and not to this.


class HostFailure(IntEnum):
    WORKER_KILLED = 1  # By SIGKILL, or by something that the DataLoader could not tell.
    SHARED_FULL = 2
    BUS_ERROR = 3  # A worker gets this signal if it writes to /dev/shm when that is full.
    ALLOCATION = 4


class HostError(NamedTuple):
    """An error that ended the job or a cell, and that a lack of host memory can cause."""

    time: int
    failure: int  # A `HostFailure`.
    pid: int | None  # The worker's.
