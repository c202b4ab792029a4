"""Python runs this at start-up in every child of a recorded process, and after an exec (see children.py)."""

import os
import sys


def _start() -> None:
    folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    if os.path.join(folder, "runner.py") not in sys.orig_argv:  # The runner starts the watcher itself.
        path = os.path.join(folder, "watcher.py")
        code = sys.modules["_frozen_importlib_external"].SourceFileLoader("watcher", path).get_code("watcher")
        exec(code, {"__name__": "gpuviz_watcher", "__file__": path})
    # Run the environment's own sitecustomize, which this one has hidden. If there is none, Python expects the error.
    del sys.modules[__name__]
    __import__(__name__)


if __name__ == "sitecustomize":
    _start()
