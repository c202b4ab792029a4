"""Turns an error in parsing a recording into a message that names the file."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from gpuviz.errors import GpuvizError, first_line

_PARSING_ERRORS = (
    ValueError,
    TypeError,
    LookupError,
    OverflowError,
    StopIteration,
    RecursionError,
    OSError,
    struct.error,
    pa.ArrowException,
)


@contextlib.contextmanager
def decoding(name: str, passing: Any = ()) -> Iterator[None]:
    """Report any parsing error raised inside as a malformed file. Errors of the type `passing` are left alone."""
    try:
        yield
    except passing:
        raise
    except MemoryError:
        raise GpuvizError(f"{name}: there is not enough memory to read it") from None
    except _PARSING_ERRORS as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise GpuvizError(f"{name}: a record is malformed ({cause})") from error
