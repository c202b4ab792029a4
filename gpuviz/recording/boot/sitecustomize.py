"""Python runs this at start-up in every descendant of a process that records to a folder (see children.py).

It imports nothing heavy, and does nothing at all in a Python that lacks gpuviz or never imports torch.
"""

import contextlib
import importlib
import importlib.util
import os
import sys


def _torch_imported(torch: object) -> None:
    with contextlib.suppress(ImportError):
        importlib.import_module("gpuviz.recording.lifecycle").stand_by(torch)


def _start() -> None:
    folder = os.path.dirname(__file__)  # noqa: PTH120 (pathlib would slow every start-up)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    with contextlib.suppress(ImportError):
        importlib.import_module("wrapt").register_post_import_hook(_torch_imported, "torch")
    # The environment may have a sitecustomize of its own, which this one has hidden.
    this = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    _start()
