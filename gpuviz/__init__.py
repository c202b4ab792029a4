"""A live, per-allocation memory profiler for PyTorch. In a notebook: `%load_ext gpuviz`, then `%gpuviz`."""

from typing import Any

from . import hooks
from .api import Session, diff, layout, open, record, serve, show
from .capture.ranges import mark
from .errors import GpuvizError

__all__ = ["GpuvizError", "Session", "diff", "hooks", "layout", "mark", "open", "record", "serve", "show"]


def load_ipython_extension(shell: Any) -> None:
    from . import magics

    magics.load(shell)


def unload_ipython_extension(shell: Any) -> None:
    from . import magics

    magics.unload(shell)
