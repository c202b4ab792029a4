"""Runs several planted jobs in one process, each under a recording of its own."""

import gc
import importlib
import inspect
import linecache

import gpuviz


def record_each(module, names):
    import torch

    for name in names:
        try:
            with gpuviz.record(f"{name}.gpuviz"):
                alive = getattr(importlib.import_module(module), name)()
        except torch.OutOfMemoryError:
            pass
        alive = None  # noqa: F841
        gc.collect()
        if torch.cuda.is_initialized():
            torch.cuda.set_per_process_memory_fraction(1.0)
            torch.cuda.empty_cache()
            torch._C._host_emptyCache()


def reports(python, module, prefix=""):
    """Of each public function of that module."""
    functions = inspect.getmembers(module, lambda f: inspect.isfunction(f) and f.__module__ == module.__name__)
    names = [name for name, _ in functions if name.startswith(prefix) and not name.startswith("_")]
    python.call(record_each, module.__name__, names)
    return {name: gpuviz.open(python.folder / f"{name}.gpuviz").report() for name in names}


def code_at(finding):
    return linecache.getline(finding["site"]["file"], finding["site"]["line"])
