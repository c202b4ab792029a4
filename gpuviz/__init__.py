"""A live, per-allocation memory profiler for PyTorch. In a notebook: `%load_ext gpuviz`, then `%gpuviz`."""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import GpuvizError

if TYPE_CHECKING:
    from . import hooks
    from .api import Session, diff, fit, layout, measure, open, record, serve, show
    from .capture.ranges import mark, step
    from .version import __version__

__all__ = [
    "GpuvizError", "Session", "diff", "fit", "hooks", "layout", "mark", "measure", "open", "record", "serve", "show",
    "step", "__version__",
]  # fmt: skip
_MODULE_OF = {"mark": ".capture.ranges", "step": ".capture.ranges", "__version__": ".version"}


def __getattr__(name: str) -> Any:
    """Load each public name on first use, so that `import gpuviz` pulls in neither NumPy nor Arrow."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "hooks":
        return importlib.import_module(".hooks", __name__)
    module = importlib.import_module(_MODULE_OF.get(name, ".api"), __name__)
    globals()[name] = getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def load_ipython_extension(shell: Any) -> None:
    from . import magics

    magics.load(shell)


def unload_ipython_extension(shell: Any) -> None:
    from . import magics

    magics.unload(shell)
