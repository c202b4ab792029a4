"""A trial's temporary folder, and the guardian process that cleans up after the trial."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import psutil

from gpuviz.environment import TRIAL_VARIABLE, login_name

from . import guardian


def _caches() -> list[str]:
    """The folders where libraries keep downloads and compiled kernels. What a trial adds there is worth keeping."""
    home = Path(os.path.expanduser("~"))  # noqa: PTH111 (Path.home would raise where there is none)

    def folder(variable: str, default: Path) -> Path:
        return Path(os.environ.get(variable) or default)

    cache = folder("XDG_CACHE_HOME", home / ".cache")
    hugging_face = folder("HF_HOME", cache / "huggingface")
    folders = [
        folder("HF_HUB_CACHE", hugging_face / "hub"),
        folder("HF_DATASETS_CACHE", hugging_face / "datasets"),
        folder("TORCH_HOME", cache / "torch") / "hub",
        folder("TRITON_CACHE_DIR", home / ".triton"),
        folder("CUDA_CACHE_PATH", home / ".nv"),
    ]
    if user := login_name():
        inductor = Path(tempfile.gettempdir(), f"torchinductor_{user}")
        folders.append(folder("TORCHINDUCTOR_CACHE_DIR", inductor))
    # A variable may name a whole project's folder, and a checkpoint there must not stay.
    return [str(each) for each in map(Path.resolve, folders) if not Path.cwd().is_relative_to(each)]


class Scratch:
    """Use it in a `with` block. The folder outlasts `end`, so that the recording in it can be read."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="gpuviz-")).resolve()
        self.recording, self.progress = self.folder / "recording", self.folder / "progress"
        for folder in (self.recording, self.progress, self.folder / "files/copies"):
            folder.mkdir(parents=True)
        self._caches = _caches()
        self._guardian: subprocess.Popen[bytes] | None = None
        self._has_ended = False

    def __enter__(self) -> Scratch:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._guardian:
            self.end()
            self._guardian.terminate()
            self._guardian.communicate()
        shutil.rmtree(self.folder, ignore_errors=True)

    def begin(self, command: Sequence[str] = (), environment: dict[str, str] | None = None) -> None:
        """With no command, the trial runs in this process."""
        trial = {"command": command, "environment": environment, "caches": self._caches}
        (self.folder / "trial.json").write_text(json.dumps(trial))
        self._guardian = subprocess.Popen(
            [sys.executable, "-P", guardian.__file__, self.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )

    def keep_new_files_in(self, folder: str) -> None:
        """Call this before `begin`."""
        self._caches.append(str(Path(folder).resolve()))

    def end(self) -> None:
        """Kill the command and all that it started, and remove the files that the trial made."""
        assert self._guardian and self._guardian.stdin and self._guardian.stdout
        if self._has_ended:
            return
        self._has_ended = True
        with contextlib.suppress(BrokenPipeError):
            self._guardian.stdin.write(b"\n")
        if not self._guardian.stdout.read(1):
            self._clean_up_alone()

    @property
    def status(self) -> int | None:
        """The command's exit status, once it has ended."""
        with contextlib.suppress(FileNotFoundError):
            return int(str((self.folder / "status").readlink()))
        return self._guardian.poll() if self._guardian else None

    def end_of_output(self, lines: int) -> list[str]:
        with contextlib.suppress(FileNotFoundError), (self.folder / "output").open("rb") as output:
            output.seek(max(output.seek(0, os.SEEK_END) - lines * 400, 0))
            text = output.read().decode(errors="replace")
            # Of a progress bar, a terminal shows only the last state.
            return [line.rstrip().rpartition("\r")[2] for line in text.split("\n") if line.strip()][-lines:]
        return []

    def _clean_up_alone(self) -> None:
        """The guardian was killed, so the trial's processes can be told only by their environment."""
        every = psutil.process_iter(["environ"])
        guardian.kill([each for each in every if (each.info["environ"] or {}).get(TRIAL_VARIABLE) == str(self.folder)])
        guardian.remove_made_files(self.folder, self._caches)
