"""File descriptors that share a process with a job that knows nothing about them.

The job may close them, as daemons and sandboxes do, and then get the same numbers for its own files. It may also need
nearly all that its limit allows.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import resource
import threading
import time
import weakref
from pathlib import Path

MOST_READERS = 32
_ROOM_AT_THE_TOP = 64
_READ_AHEAD = 1 << 14
_REOPEN_EVERY_S = 1


def _moved_up(number: int) -> int:
    """New files get the lowest free numbers, so a high one is unlikely to be reused between a check and a write."""
    soft_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    try:
        moved = fcntl.fcntl(number, fcntl.F_DUPFD_CLOEXEC, max(min(soft_limit, 1024) - _ROOM_AT_THE_TOP, 3))
    except OSError:
        return number
    os.close(number)
    return moved


class Descriptor:
    """An open file. Its number is checked before each use, and the file is opened again if the number was closed."""

    def __init__(self, path: Path, flags: int) -> None:
        self._number = -1
        self.path, self._flags = path, flags & ~(os.O_CREAT | os.O_EXCL)
        self._number = _moved_up(os.open(path, flags, 0o600))
        self.stat = os.fstat(self._number)

    @property
    def is_open(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self._number), self.stat)
        except OSError:
            return False

    @property
    def is_at_path(self) -> bool:
        try:
            return os.path.samestat(self.path.stat(), self.stat)
        except OSError:
            return False

    def fileno(self) -> int:
        if not self.is_open:
            if not self.is_at_path:
                raise FileNotFoundError(errno.ENOENT, "the file was moved, replaced or deleted")
            self._number = _moved_up(os.open(self.path, self._flags))
        return self._number

    def close(self) -> None:
        with contextlib.suppress(OSError):
            if self._number >= 0 and self.is_open:
                os.close(self._number)
        self._number = -1

    def __del__(self) -> None:
        with contextlib.suppress(AttributeError, TypeError):  # At exit, `os` may already be gone.
            self.close()


class Reader(Descriptor):
    """A descriptor for reading. Only the few most recently used stay open, however many files a run has."""

    _recent: dict[int, weakref.ref[Reader]] = {}
    _lock = threading.RLock()

    def __init__(self, path: Path, *, keep_open: bool = False) -> None:
        self._keep_open, self._opened_at = keep_open, time.monotonic()
        self._ahead = 0, b""  # An offset and the bytes there, since records are small and are read in order.
        super().__init__(path, os.O_RDONLY | os.O_NONBLOCK)  # Opening a pipe would otherwise block.
        with Reader._lock:
            self._note_use()

    def read(self, offset: int, length: int) -> bytes:
        start, held = self._ahead
        if start <= offset and offset + length <= start + len(held):
            return held[offset - start : offset - start + length]
        with Reader._lock:
            if not 0 < length < _READ_AHEAD:
                return os.pread(self._use(), length, offset)
            self._ahead = offset, (held := os.pread(self._use(), _READ_AHEAD, offset))
            return held[:length]

    def size(self) -> int:
        """What is read after this call is at least as new as the size."""
        with Reader._lock:
            self._ahead = 0, b""
            # NFS can go on giving an open file's old size for a minute, but asks the server when it is opened.
            if time.monotonic() - self._opened_at > _REOPEN_EVERY_S and not self._keep_open:
                self._opened_at = time.monotonic()
                with contextlib.suppress(OSError):
                    os.close(os.open(self.path, self._flags))
            return os.fstat(self._use()).st_size

    def close(self) -> None:
        self._ahead = 0, b""
        super().close()

    def _use(self) -> int:
        self._note_use()
        return self.fileno()

    def _note_use(self) -> None:
        recent = Reader._recent
        recent.pop(id(self), None)
        recent[id(self)] = weakref.ref(self)
        while len(recent) > MOST_READERS:
            # A deleted file could not be opened again, so it is left open.
            if (oldest := recent.pop(next(iter(recent)))()) and oldest.is_at_path and not oldest._keep_open:
                oldest.close()


def _renew_lock() -> None:
    Reader._lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)
