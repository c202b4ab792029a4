"""The child's side of `Python.call`: runs one function of a test module, and stores its result."""

import gc
import importlib
import json
import os
import signal
import sys
from pathlib import Path

LONGEST_CALL_S = 200
gc.set_threshold(100_000)  # Collections would take a fifth of the time to import torch.


def call(module, name, arguments, settings=None):
    if settings is not None:
        importlib.import_module("allocator_settings").change(settings)
    result = getattr(importlib.import_module(module), name)(*arguments)
    Path("result.json").write_text(json.dumps(result))
    gc.freeze()  # or the exit would spend half a second collecting torch's modules


def fork_for_each_request():
    """Imports torch once, since that takes longer than most tests. Returns only in a child, with its call."""
    for module in ("pyarrow", "pytest", "torch"):
        importlib.import_module(module)
    # Every optimizer imports the compiler, which takes seconds. With a GPU, that import might start CUDA, which a
    # forked child cannot use.
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        importlib.import_module("torch._dynamo")
    for line in sys.stdin:
        folder, environment, wanted = json.loads(line)
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
            continue
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(environment)
        for descriptor, name in enumerate([os.devnull, ".stdout", ".stderr"]):
            os.dup2(opened := os.open(name, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600), descriptor)
            os.close(opened)
        signal.alarm(LONGEST_CALL_S)
        return wanted
    sys.exit()
