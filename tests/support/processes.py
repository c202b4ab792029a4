"""Runs a test's job in a process of its own: a tracker, once attached, stays for good."""

import atexit
import contextlib
import functools
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

_TEST_FOLDERS = sorted({ROOT / "tests/support", *(file.parent for file in ROOT.glob("tests/**/test_*.py"))})
_CALL = "import calling, json, sys; calling.call(*json.loads(sys.argv[1]))"
_FORK = "import calling; calling.call(*calling.fork_for_each_request())"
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


def read_for_each_thread(name):
    """Maps each live thread's ID to its file in /proc. A joined thread can be listed and then be gone when read."""
    texts = {}
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            texts[int(task.name)] = (task / name).read_text().strip()
    assert os.getpid() in texts
    return texts


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@functools.cache
def has_gpu():
    import torch

    return torch.cuda.device_count() > 0


@functools.cache
def _forker(environment):
    options = {"env": os.environ | dict(environment), "stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = subprocess.Popen([sys.executable, "-c", _FORK], **options)
    atexit.register(process.kill)
    return process


class Python:
    def __init__(self, folder, environment, device="cpu"):
        self.folder, self.device = folder, device
        paths = [*_TEST_FOLDERS, ROOT / "benchmarks", os.environ.get("PYTHONPATH")]
        self.environment = {"PYTHONPATH": os.pathsep.join(str(path) for path in paths if path), **environment}
        self.environment.setdefault("OMP_NUM_THREADS", "1")
        self.stderr = ""

    def start(self, *arguments, **environment):
        return subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=self.folder,
            env=os.environ | self.environment | environment,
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

    def call(self, function, *arguments, torch_imported=True, settings=None, **environment):
        """Returns the function's result. Its failed assertions fail the test. `settings` are the allocator's."""
        wanted = [function.__module__, function.__name__, arguments, settings]
        if torch_imported and not environment:  # torch reads some variables as it is imported
            self._call_in_a_fork(wanted)
        else:
            self.run("-c", _CALL, json.dumps(wanted), **environment)
        return json.loads((self.folder / "result.json").read_text())

    def _call_in_a_fork(self, wanted):
        forker = _forker(frozenset(self.environment.items()))
        print(json.dumps([str(self.folder), os.environ | self.environment, wanted]), file=forker.stdin, flush=True)
        status = forker.stdout.readline()
        output, self.stderr = ((self.folder / name).read_text(errors="replace") for name in (".stdout", ".stderr"))
        assert status == "0\n", output + self.stderr

    def report_without_torch(self, path):
        return json.loads(self.run("-c", _REPORT, path))

    @property
    def notices(self):
        """Whether there is time at exit to judge a recording depends on the machine, so that notice is left out."""
        lines = self.stderr.splitlines()
        return [line for line in lines if line.startswith("gpuviz:") and "no time to look for problems" not in line]
