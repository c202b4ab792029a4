"""Reads the stacks in snapshots and Flight Recorder dumps, which are lists of frames with the innermost first."""

from __future__ import annotations

from typing import Any

from gpuviz.session.tables.rows import Frame

from .builder import Names, integer, text

_ENGINE = "torch::autograd::Engine::"


def _is_python(frame: Frame) -> bool:
    return frame.file.endswith((".py", ".pyw", ".ipynb")) or frame.file.startswith("<")


class StackReader:
    """Turns lists of frames into owners. It caches by `id()`, so the document must stay alive while this is used."""

    def __init__(self, names: Names) -> None:
        self._names = names
        self._by_identity: dict[tuple[int, ...], int] = {}
        self._by_value: dict[tuple[Any, ...], int] = {}
        self.saw_python = False

    def owner(self, frames: Any) -> int:
        if not frames:
            return 0
        identity = tuple(map(id, frames))
        if (owner := self._by_identity.get(identity)) is None:
            value = tuple((frame.get("filename", ""), frame.get("line", 0), frame.get("name", "")) for frame in frames)
            if (owner := self._by_value.get(value)) is None:
                owner = self._by_value[value] = self._read(value)
            if len(self._by_identity) < 1 << 17:  # JSON never shares frames, so the cache needs a bound.
                self._by_identity[identity] = owner
        return owner

    def _read(self, value: tuple[Any, ...]) -> int:
        frames = [Frame(text(file or ""), integer(line or 0), text(name or "")) for file, line, name in value[::-1]]
        python = list(filter(_is_python, frames))
        self.saw_python |= bool(python)
        files = [frame.file.replace("\\", "/") for frame in python]
        phase: str | None
        if any(_ENGINE in frame.function for frame in frames) or any(
            f.endswith("torch/autograd/graph.py") for f in files
        ):
            phase = "backward"
        elif any(frame.function in ("_call_impl", "forward") for frame in python):
            phase = "forward"
        else:
            phase = "optimizer" if any("/torch/optim/" in file for file in files) else None
        if not python:  # Of the C++ frames, only the autograd node's name is useful.
            nodes = [f.function for f in frames if "Backward" in f.function and "::apply" in f.function]
            python = [Frame("", 0, node.partition("::apply")[0].rpartition("::")[2]) for node in nodes[-1:]]
        return self._names.owner(python, None, phase)
