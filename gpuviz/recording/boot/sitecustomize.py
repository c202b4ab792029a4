"""Python runs this at start-up in every child of a recorded process, and after an exec (see children.py).

Any Python may run it, so its syntax is that of the oldest.
"""

import os
import sys

if __name__ == "sitecustomize":
    _folder, _ours = os.path.dirname(__file__), sys.modules[__name__]  # Python 2 clears a module that nothing holds.
    sys.path[:] = [entry for entry in sys.path if entry != _folder]
    # The runner starts the watcher itself.
    if sys.hexversion >= 0x030B0000 and os.path.join(_folder, "runner.py") not in sys.orig_argv:
        _path = os.path.join(_folder, "watcher.py")
        _code = sys.modules["_frozen_importlib_external"].SourceFileLoader("watcher", _path).get_code("watcher")
        exec(_code, {"__name__": "gpuviz_watcher", "__file__": _path})
    # Run the environment's own sitecustomize, which this one has hidden. If there is none, Python expects the error.
    del sys.modules[__name__]
    __import__(__name__)
