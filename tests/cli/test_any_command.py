"""`gpuviz run -- COMMAND`, and the summary at the end of a job."""

import os
import pty
import signal
import subprocess
import sys
import time

import pytest
from processes import Python

import gpuviz
from gpuviz.session.status import State, job_status, process_statuses

RUN = ("-m", "gpuviz", "run", "-o", "out dir", "--")
LEAKS = """
import gpuviz, torch
kept = []
for _ in range(8):
    kept.append(torch.ones(1 << 18))
    gpuviz.step()
raise ValueError("bad sample")
"""
COUNTS_SIGNALS = """
import signal, time
got = []
signal.signal(signal.SIGTERM, lambda *_: got.append(1))
print("ready", flush=True)
while not got:
    time.sleep(0.05)
time.sleep(0.6)
print(len(got))
"""


@pytest.fixture
def python(tmp_path):
    return Python(tmp_path, {})


def test_a_shell_script_gives_one_recording_and_one_summary(cpu):
    (cpu.folder / "job.py").write_text(LEAKS)
    lines = ["#!/bin/sh", """$1 -c 'import sys; print("gpuviz" in sys.modules)'""", "$1 job.py", "exit 7"]
    (script := cpu.folder / "go.sh").write_text("\n".join(lines))
    script.chmod(0o755)
    assert cpu.run(*RUN, "./go.sh", sys.executable, status=7) == "False\n"
    summary = cpu.stderr[cpu.stderr.index("gpuviz: Peak of 8 MiB on cpu: 8 MiB data") :].splitlines()
    assert [line.split()[0] for line in summary[1:]] == ["A", "leak:", "See"] and "job.py:5" in summary[2]
    assert summary[-1].endswith(f"gpuviz view '{cpu.folder}/out dir'")
    (trace,) = gpuviz.open(cpu.folder / "out dir")._run.traces
    assert trace.notes.info["error"] == "ValueError: bad sample" and not trace.header["descendant"]


@pytest.mark.parametrize(("script", "status"), [("exit 3", 3), ("kill -TERM $$", -15), ("kill -KILL $$", -9)])
def test_the_status_passes_through(python, script, status):
    python.run(*RUN, "sh", "-c", script, status=status)
    assert "nothing was recorded" in python.stderr


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_reaches_the_command_once(tmp_path, send):
    command = [sys.executable, *RUN, sys.executable, "-c", COUNTS_SIGNALS]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, start_new_session=True) as process:
        process.stdout.readline()
        send(process.pid, signal.SIGTERM)
        assert (process.communicate(timeout=30)[0], process.returncode) == (b"1\n", 0)


def test_the_command_dies_with_a_killed_parent(python):
    with python.start(*RUN, "sh", "-c", "echo ready; exec sleep 100") as process:
        process.stdout.readline()
        process.kill()
        assert process.communicate(timeout=20)[0] == ""


def test_the_command_has_the_terminal_and_ctrl_c(tmp_path):
    script = "test -t 0 && echo ready; read line; echo got $line; exec sleep 100"
    pid, terminal = pty.fork()
    if not pid:
        os.chdir(tmp_path)
        os.execv(sys.executable, [sys.executable, *RUN, "sh", "-c", script])
    seen = b""
    for expected, typed in ((b"ready", b"this\n"), (b"got this", b"\x03")):
        while expected not in seen:
            seen += os.read(terminal, 1000)
        time.sleep(0.1)
        os.write(terminal, typed)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGINT
    os.close(terminal)


def test_a_script_after_two_dashes_is_still_a_script_and_bad_input_gets_one_line(python):
    (python.folder / "job.py").write_text("print('ran')")
    assert python.run(*RUN, "job.py") == "ran\n" and not python.stderr
    python.run(*RUN, "no-such-program", status=2)
    assert python.stderr == "gpuviz: no-such-program: no such script or command\n"
    python.run("-m", "gpuviz", "run", "-o", "a.gpuviz", "--", "true", status=2)
    assert "give a folder" in python.stderr


@pytest.mark.parametrize("script", ["exec $1 -c 'import sys, torch; sys.exit(3)'", "$1 -c 'import torch'; exit 3"])
def test_a_script_with_no_first_line_runs_and_its_status_fails_the_job(cpu, script):
    (file := cpu.folder / "go.sh").write_text(script)
    file.chmod(0o755)
    cpu.run(*RUN, "./go.sh", sys.executable, status=3)
    run = gpuviz.open(cpu.folder / "out dir")._run
    assert job_status(run, process_statuses(run)) == (State.FAILED, "the command exited with status 3")
    assert run.traces[0].notes.info["succeeded"] == (not script.startswith("exec")) and not run.warnings
