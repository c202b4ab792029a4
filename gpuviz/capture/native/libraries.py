"""Loads a compiled library, and declares the types of its functions to ctypes."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from gpuviz.errors import GpuvizError, first_line

from . import toolchain

Signatures = Mapping[str, Sequence[Any]]  # By name, the result's type followed by the arguments' types.
ERROR = object()  # As a result's type: the function returns null, or the text of an error that is then raised.


def _raise_if_set(message: bytes | None, *call: Any) -> None:
    if message is not None:
        raise GpuvizError(first_line(message.decode(errors="replace")))


def load(path: Path, *, holding_gil: Signatures, releasing_gil: Signatures) -> SimpleNamespace:
    """The library's functions, without their `gpuviz_` prefix. Any that this build lacks are left out."""
    functions = SimpleNamespace()
    for loader, signatures in ((ctypes.PyDLL, holding_gil), (ctypes.CDLL, releasing_gil)):
        try:
            library = loader(str(path))
        except OSError as error:
            cause = toolchain.why_it_does_not_load(path, str(error)) or error
            raise GpuvizError(f"{path} could not be loaded: {cause}") from error
        for name, (result, *arguments) in signatures.items():
            if function := getattr(library, f"gpuviz_{name}", None):
                function.restype, function.argtypes = ctypes.c_char_p if result is ERROR else result, arguments
                if result is ERROR:
                    function.errcheck = _raise_if_set
                setattr(functions, name, function)
    return functions
