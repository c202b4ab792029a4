"""Runs a job as `python SCRIPT` or `python -m MODULE` would, with watcher.py in place. `gpuviz run` starts this file.

Python could run the job itself, but then nothing could learn the job's exit status.
"""

import os
import sys

machinery = sys.modules["_frozen_importlib_external"]  # This is importlib.machinery, without importing it.


def start_watcher() -> dict[str, list[SystemExit]]:
    path = os.path.join(os.path.dirname(__file__), "watcher.py")
    namespace: dict = {"__name__": "gpuviz_watcher", "__file__": path}
    exec(machinery.SourceFileLoader("watcher", path).get_code("watcher"), namespace)
    return namespace


def new_main() -> dict[str, object]:
    """A `__main__` like the one that Python starts with. pickle, multiprocessing and exit handlers all look there."""
    main = sys.modules["__main__"] = type(sys)("__main__")
    vars(main)["__builtins__"] = __builtins__
    if sys.version_info < (3, 14):
        main.__annotations__ = {}
    return vars(main)


def set_first_path(folder: str, *, always: bool = False) -> None:
    if not sys.flags.safe_path:
        sys.path[0] = folder
    elif always:
        sys.path.insert(0, folder)


def prepare(job: list[str], main: dict[str, object]) -> tuple:
    """Set everything up as Python would. Returns the function that runs the job, and its arguments."""
    sys.orig_argv = [*sys.orig_argv[: -len(job) - 1], *job]
    if job[0] == "-m":
        sys.argv = ["-m", *job[2:]]
        set_first_path(os.getcwd())
        return __import__("runpy")._run_module_as_main, job[1]
    sys.argv, path = job, os.path.join(os.getcwd(), job[0])
    if machinery.PathFinder._path_hooks(path):  # It is a folder or a zip archive.
        set_first_path(path, always=True)
        return __import__("runpy")._run_module_as_main, "__main__", False
    set_first_path(os.path.dirname(os.path.realpath(path)))
    compiled = path.endswith(".pyc")
    loader = (machinery.SourcelessFileLoader if compiled else machinery.SourceFileLoader)("__main__", path)
    main.update(__file__=path, __cached__=None, __loader__=loader)
    code = loader.get_code("__main__") if compiled else compile(loader.get_data(path), path, "exec", dont_inherit=True)
    return exec, code, main


if __name__ == "__main__":
    this_module, watcher = sys.modules["__main__"], start_watcher()
    try:
        run, *arguments = prepare(sys.argv[1:], new_main())
        run(*arguments)
    except BaseException as error:
        if isinstance(error, SystemExit):
            watcher["ending"].append(error)
        while error.__traceback__ and error.__traceback__.tb_frame.f_globals is globals():
            error.__traceback__ = error.__traceback__.tb_next
        raise  # A bare raise adds no frame, so Python prints the traceback that it would have without us.
