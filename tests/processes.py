"""Runs a test's job in a process of its own: a tracker, once attached, stays for good."""

import functools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

_CALL = """
import gc, importlib, json, pathlib, sys
gc.set_threshold(100_000)  # collections take a fifth of importing torch
module, name, arguments = json.loads(sys.argv[1])
result = getattr(importlib.import_module(module), name)(*arguments)
pathlib.Path("result.json").write_text(json.dumps(result))
"""
_REPORT = """
import json, sys, gpuviz
session = gpuviz.open(sys.argv[1])
session.allocations(), session.segments(), session.pinned()
print(json.dumps(session.report()))
assert "torch" not in sys.modules and "bokeh" not in sys.modules
"""


def missing(what):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return result


@functools.cache
def has_gpu():
    import torch

    return torch.cuda.device_count() > 0


class Python:
    def __init__(self, folder, environment, device="cpu"):
        self.folder, self.device = folder, device
        paths = [ROOT / "tests", *(ROOT / "tests").glob("[a-z]*/"), ROOT / "benchmarks", os.environ.get("PYTHONPATH")]
        self.environment = {"PYTHONPATH": os.pathsep.join(str(path) for path in paths if path), **environment}
        self.stderr = ""

    def start(self, *arguments, **environment):
        return subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=self.folder,
            env={**os.environ, "OMP_NUM_THREADS": "1", **self.environment, **environment},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, *arguments, status=0, **environment):
        """Returns what it printed."""
        with self.start(*arguments, **environment) as process:
            try:
                output, self.stderr = process.communicate(timeout=240)
            finally:
                process.kill()
        assert process.returncode == status, output + self.stderr
        return output

    def start_call(self, function, *arguments, **environment):
        return self.start("-c", _CALL, json.dumps([function.__module__, function.__name__, arguments]), **environment)

    def call(self, function, *arguments, **environment):
        """Returns the function's result. Its failed assertions fail the test."""
        self.run("-c", _CALL, json.dumps([function.__module__, function.__name__, arguments]), **environment)
        return json.loads((self.folder / "result.json").read_text())

    def report_without_torch(self, path):
        return json.loads(self.run("-c", _REPORT, path))

    @property
    def notices(self):
        return [line for line in self.stderr.splitlines() if line.startswith("gpuviz:")]
