"""The supervisor's note reaches the file of a command that was killed in the middle of a record."""

import signal
import sys

import pytest

import gpuviz
from gpuviz.session.file import records

JOB = """
import os, pathlib, signal, sys, time, torch
from gpuviz.session.file import records

kept = torch.ones(1000)
while not any(b"NOTE" in file.read_bytes() for file in pathlib.Path("run").glob("*.gpuviz")):
    time.sleep(0.1)
time.sleep(1.5)  # The first host sample names the counter of kills.
if not os.fork():  # The job is stopped first, so that the torn record is its last.
    os.kill(job := os.getppid(), signal.SIGSTOP)
    time.sleep(0.3)
    (file,) = pathlib.Path("run").glob(f"*-{job}.gpuviz")
    with file.open("ab") as stream:
        stream.write(records.frame(records.NOTES, bytes(int(sys.argv[1])))[:24])
    os.kill(job, signal.SIGKILL)
    os._exit(0)
time.sleep(60)
"""


@pytest.mark.slow
@pytest.mark.parametrize("length", [20, 5000], ids=["shorter than the note", "longer than the note"])
def test_a_torn_last_record_does_not_hide_how_the_job_ended(cpu, capfd, length):
    (cpu.folder / "job.py").write_text(JOB)
    command = "run", "--quiet", "-o", "run", "--", sys.executable, "job.py", length
    cpu.run("-m", "gpuviz", *command, status=-signal.SIGKILL)
    (trace,) = gpuviz.open(cpu.folder / "run")._run.traces
    assert "damaged" not in cpu.stderr + capfd.readouterr().err
    if trace.notes.info.get("kill_counter"):
        assert trace.notes.info["ended_by"][0] == signal.SIGKILL


def test_damage_that_looks_like_a_torn_record_is_not_cut(tmp_path):
    whole = records.frame(records.NOTES, b"kept")
    wrong_length = records.FRAME.pack(records.NOTES, 1 << 20, 0)
    before = records.PREAMBLE.pack(records.MAGIC, records.VERSION, 0) + wrong_length + whole
    (file := tmp_path / "a.gpuviz").write_bytes(before)
    records.append(file, records.NOTES, b"kept")
    assert file.read_bytes() == before + whole
