"""Saves tensors' bytes in a temporary file, and writes back those that changed. It takes no memory on a device."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from gpuviz.capture.ranges import own_calls
from gpuviz.errors import GpuvizError
from gpuviz.units import MIB, format_size

_PIECE = 64 * MIB


class SavedStorages:
    """It keeps no storage alive. Each is named by its position in the sequence that was saved."""

    @own_calls()
    def __init__(self, torch: ModuleType, storages: Sequence[Any]) -> None:
        self._torch = torch
        self._starts = np.cumsum([0, *(storage.nbytes() for storage in storages)]).tolist()
        if (size := self._starts[-1]) > shutil.disk_usage(folder := tempfile.gettempdir()).free * 0.9:
            raise GpuvizError(
                f"{folder}: has no space to save {format_size(size)} of weights and state before the trial; "
                "set TMPDIR to a larger disk"
            )
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (`close` closes it)
        for storage in storages:
            for _, piece in self._pieces(storage):
                self._file.write(self._on_the_host(piece))
        self._file.flush()

    def _pieces(self, storage: Any) -> Iterator[tuple[int, Any]]:
        every_byte = self._torch.empty(0, dtype=self._torch.uint8, device=storage.device).set_(storage)
        if storage.device.type == "cuda":  # Work on another stream may still be writing to it.
            self._torch.cuda.synchronize(storage.device)
        return ((start, every_byte[start : start + _PIECE]) for start in range(0, len(every_byte), _PIECE))

    def _on_the_host(self, piece: Any) -> bytearray:
        copy = bytearray(len(piece))
        self._torch.frombuffer(copy, dtype=self._torch.uint8).copy_(piece)
        return copy

    def size_of(self, number: int) -> int:
        return self._starts[number + 1] - self._starts[number]

    @own_calls()
    def restore(self, number: int, storage: Any) -> None:
        """A piece that has not changed is not written, since the storage may be a read-only map of a file."""
        if storage.nbytes() != self.size_of(number):  # FSDP resizes its gathered parameters, and refills them itself.
            return
        for start, piece in self._pieces(storage):
            saved = os.pread(self._file.fileno(), len(piece), self._starts[number] + start)
            if saved != self._on_the_host(piece):
                piece.copy_(self._torch.frombuffer(bytearray(saved), dtype=self._torch.uint8))

    def close(self) -> None:
        self._file.close()
