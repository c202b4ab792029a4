"""What `fit` varies: the batch, or another size such as a length or an image's side."""

from __future__ import annotations

from dataclasses import dataclass

from gpuviz.errors import GpuvizError
from gpuviz.terminal import printable

BATCH = "batch"
_FIRST_BATCH = 2  # A batch of 1 takes other code paths, and BatchNorm rejects it.
_FIRST_SIZE = 64  # A model that halves its input several times needs this much.
_FIRST_MULTIPLE, _FEWEST_MULTIPLES = 8, 4


@dataclass
class Varied:
    name: str = BATCH
    multiple: int = _FIRST_MULTIPLE  # Many models take only sizes that they can halve several times.

    def __post_init__(self) -> None:
        if not self.name.replace("-", "_").isidentifier():
            raise GpuvizError(f"vary must be a name, such as length, not {printable(self.name)!r}")

    @property
    def is_batch(self) -> bool:
        return self.name == BATCH

    @property
    def noun(self) -> str:
        return BATCH if self.is_batch else "size"

    @property
    def first(self) -> int:
        return _FIRST_BATCH if self.is_batch else _FIRST_SIZE

    def of(self, size: int) -> str:
        return f"a batch of {size:,}" if self.is_batch else f"{self.name}={size}"

    def rounded(self, size: int) -> int:
        """The largest size up to that one which is worth trying."""
        is_free = self.is_batch or (self.multiple == _FIRST_MULTIPLE and size < _FEWEST_MULTIPLES * self.multiple)
        return size if is_free or size < self.multiple else size - size % self.multiple

    def avoid(self, size: int) -> None:
        """The job ended with an error at that size, so only rounder ones are tried, if there are any."""
        if size % _FIRST_SIZE:
            self.multiple = max(self.multiple, 2 * (size & -size))
