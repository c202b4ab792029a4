"""Waits for the job to import torch, and only then loads gpuviz. runner.py and sitecustomize.py both run this file.

Until then the job must see nothing that plain Python would not have loaded, so this imports only what Python already
has. That is why it has a small import hook of its own: wrapt, which the rest of gpuviz uses, loads a hundred modules.
"""

import os
import sys

PACKAGE_PARENT = os.path.normpath(f"{__file__}/../../../..")
_DEPENDENCIES = {"filelock", "numpy", "psutil", "pyarrow", "pynvml", "wrapt"}
ending: list[SystemExit] = []  # runner.py puts the job's SystemExit here.


def _is_launched() -> bool:
    return os.environ.get("GPUVIZ_RUN", "").startswith(f"{os.getpid()}:")


def _shadowing_modules(folder: str) -> set[str]:
    """The job's own modules that are named like ones that gpuviz needs, such as a `secrets.py` beside the script."""
    try:
        entries = os.listdir(folder or ".")
    except OSError:
        return set()
    names = {each.removesuffix(".py") for each in entries if each.endswith(".py")}
    names |= {each for each in entries if os.path.exists(os.path.join(folder, each, "__init__.py"))}
    return names & (sys.stdlib_module_names | _DEPENDENCIES)


def _load(name: str) -> object:
    """Import a gpuviz module so that neither gpuviz nor the job gets the other's module of the same name."""
    job_folder = sys.path[0]
    shadowing = set() if job_folder == PACKAGE_PARENT else _shadowing_modules(job_folder)

    def clashing() -> dict[str, object]:
        return {key: module for key, module in sys.modules.copy().items() if key.partition(".")[0] in shadowing}

    before, path = clashing(), sys.path
    for key, module in before.items():
        if str(getattr(module, "__file__", "")).startswith(os.path.abspath(job_folder) + os.sep):
            del sys.modules[key]
    # `python -m gpuviz` in a checkout found gpuviz through a folder that is not on the job's path.
    sys.path = [*(path[1:] if shadowing else path), *([PACKAGE_PARENT] if _is_launched() else [])]
    try:
        __import__(name)
        return sys.modules[name]
    finally:
        sys.path = path
        for key in clashing():
            del sys.modules[key]
        sys.modules.update(before)  # type: ignore[arg-type]


def _call(module: str, function: str, *arguments: object) -> None:
    try:
        loaded = _load(f"gpuviz.{module}")
    except Exception as error:
        if "GPUVIZ_TRIAL" in os.environ:  # Nothing would stop this job after a few steps.
            sys.exit(f"gpuviz: {sys.executable} cannot import gpuviz, so it cannot run a trial: {error!r}")
        if _is_launched():  # A child process may well be a Python that has no gpuviz.
            print(f"gpuviz: the job is not recorded: {error!r}", file=sys.stderr)
    else:
        getattr(loaded, function)(*arguments)


class _Finder:
    """Finds torch as Python would, and has its loader call us once torch has been imported."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name != "torch":
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        if getattr(self, "searching", False):  # Another import hook has asked the whole list again.
            return None
        self.searching = True
        try:
            spec = next(filter(None, (finder.find_spec(name, None) for finder in others)), None)
        finally:
            self.searching = False
        if spec and spec.loader:
            spec.loader = _Loader(spec, self)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, spec: object, finder: _Finder) -> None:
        self._loader, self._finder = spec.loader, finder  # type: ignore[attr-defined]

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, torch: object) -> None:
        torch.__loader__ = torch.__spec__.loader = self._loader  # type: ignore[attr-defined]
        self._loader.exec_module(torch)
        # Python clears this only when we return, and gpuviz does not touch a torch that is still being imported.
        torch.__spec__._initializing = False  # type: ignore[attr-defined]
        if self._finder in sys.meta_path:
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self._finder]
            if _is_launched():
                _call("recording.launch.in_the_job", "begin")
            if "GPUVIZ_TRIAL" in os.environ or ("PYTHON_GPUVIZ_PARENT" in os.environ and not _is_launched()):
                _call("recording.lifecycle", "in_new_process", torch)
            if "GPUVIZ_TRIAL" in os.environ:
                _call("trials.inside", "begin", torch)


def _at_exit() -> None:
    if _is_launched():
        _call("recording.launch.in_the_job", "finish", ending[0] if ending else None)


sys.meta_path.insert(0, _Finder())  # type: ignore[arg-type]
if _is_launched():
    was_imported = "atexit" in sys.modules
    __import__("atexit").register(_at_exit)  # Being first, it runs after the job's own exit handlers.
    if not was_imported:
        del sys.modules["atexit"]
