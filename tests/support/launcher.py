"""Starts real ranks with torchrun."""

import contextlib
import subprocess
import sys

import gpuviz

WATCHED = ("-m", "gpuviz", "run", "-o", "run/")


class Torchrun:
    def __init__(self, python, script):
        self.python, self.folder, self._script = python, python.folder / "run", script
        self.log, self.status = "", None

    @contextlib.contextmanager
    def running(self, ranks, *job, restarts=0, prefix=WATCHED, around=()):
        """Yields a session that follows the job, and then waits for the job to end."""
        options = ["--standalone", "--local-addr=127.0.0.1", f"--max-restarts={restarts}", f"--nproc-per-node={ranks}"]
        command = [*around, "-m", "torch.distributed.run", *options, *prefix, self._script, *job]
        with self.python.start(*command, GLOO_SOCKET_IFNAME="lo") as process:
            try:
                yield gpuviz.open(self.folder, follow=True)
                self.log = process.communicate(timeout=150)[1]
                self.status = process.returncode
            finally:
                process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(40)

    def run_unwatched(self, ranks, *job):
        with self.running(ranks, *job, prefix=()):
            pass
        return self.status

    def run_as_a_command(self, ranks, *job):
        """Under `gpuviz run -- torchrun`, where the other methods run `torchrun -m gpuviz run`."""
        with self.running(ranks, *job, prefix=(), around=(*WATCHED, "--", sys.executable)):
            pass
        assert not self.status, self.log
        return gpuviz.open(self.folder)

    def run(self, ranks, *job, may_fail=False, restarts=0):
        with self.running(ranks, *job, restarts=restarts):
            pass
        assert may_fail or not self.status, self.log
        return gpuviz.open(self.folder)
