"""A job cannot tell `gpuviz run` from `python`, and its recording survives what the job does to it."""

import json
import os
import py_compile
import signal
import zipfile

import pytest
import traces
from processes import Python

import gpuviz
from gpuviz.recording import retention

RUN = ("-m", "gpuviz", "run", "--quiet", "-o", "out")
AWKWARD = {
    "modules": "import sys; print(sorted(sys.modules), sys.path, sys.argv, sys.orig_argv[1:], sys.flags)",
    "globals": "import sys; print(sorted(globals()), __file__, __spec__, type(__loader__), sys.excepthook)",
    "threads": "import os; print(len(os.listdir('/proc/self/task')), sorted(os.listdir('/proc/self/fd')))",
    "handlers": "import signal; print([signal.getsignal(n) for n in range(1, 32)], signal.pthread_sigmask(0, []))",
    "error": "import atexit, sys; atexit.register(lambda: print(repr(sys.last_value)))\ndef f(): 1 / 0\nf()",
    "chained error": "try:\n    {}['a']\nexcept KeyError as error:\n    raise ValueError('b') from error",
    "syntax error": "print('never')\nif True print(1)",
    "own hook": "import sys, traceback; sys.excepthook = lambda *e: print(len(traceback.extract_tb(e[2]))); 1 / 0",
    "exit with text": "raise SystemExit('no data')",
    "hard exit": "import os; print('a', flush=True); os._exit(7)",
    "ctrl-c": "import os, time; os.kill(os.getpid(), 2); time.sleep(9)",
    "killed": "import os; os.kill(os.getpid(), 15)",
    "closed streams": "import sys; print('a'); sys.stdout.close(); sys.stderr.close()",
    "late thread": "import threading; threading.Timer(0.2, print, ['late']).start()",
    "own secrets.py": "import secrets; print(secrets.KEY)",
    "latin-1": "# coding: latin-1\nprint(ascii('é'))",
    "spawn": "import multiprocessing as m\nif __name__ == '__main__':\n"
    "    with m.get_context('spawn').Pool(1) as pool: print(pool.map(abs, [-1]))",
    "with torch": """
import os, signal, sys, time
os.environ["OMP_NUM_THREADS"] = "1"
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
import torch, secrets
print(torch.get_num_threads(), torch.__loader__.__class__, secrets.KEY, len(sys.meta_path), sys.path)
os.kill(os.getpid(), signal.SIGTERM)
time.sleep(0.3)
print("saved", signal.sigwait({signal.SIGTERM}), torch.ones(2).sum(), flush=True)
os.kill(os.getpid(), signal.SIGINT)
time.sleep(9)
""",
}


def outcome(python, *arguments):
    with python.start(*arguments) as process:
        return *process.communicate(timeout=200), process.returncode


@pytest.mark.parametrize("name", AWKWARD)
def test_output_status_signals_traceback_and_modules_are_pythons(cpu, name):
    (cpu.folder / "job").mkdir()
    (cpu.folder / "job/train.py").write_text(AWKWARD[name], encoding="latin-1")
    (cpu.folder / "job/secrets.py").write_text("from hmac import *\nKEY = 1")
    del cpu.environment["OMP_NUM_THREADS"]
    expected = outcome(cpu, "job/train.py", "a b")
    assert outcome(cpu, *RUN, "job/train.py", "a b") == expected and any(expected)


@pytest.mark.parametrize("target", [["job.pyc"], ["package"], ["job.zip"], ["link/job.py"], ["-m", "package"]])
def test_every_kind_of_target(tmp_path, target):
    text = "import sys; print(__name__, __package__, __file__, sys.argv, sys.path[0]); 1 / 0"
    (tmp_path / "package").mkdir()
    for name in ("job.py", "package/__main__.py"):
        (tmp_path / name).write_text(text)
    (tmp_path / "link").symlink_to(tmp_path)
    py_compile.compile(tmp_path / "job.py", tmp_path / "job.pyc")
    with zipfile.ZipFile(tmp_path / "job.zip", "w") as archive:
        archive.writestr("__main__.py", text)
    python = Python(tmp_path, {})
    expected = outcome(python, *target)
    assert outcome(python, *RUN, *target) == expected and "ZeroDivisionError" in expected[1]


def test_pythons_own_flags_reach_the_job(tmp_path):
    (tmp_path / "job.py").write_text("import sys; print(sys.flags.optimize, sys.warnoptions)")
    assert Python(tmp_path, {}).run("-O", "-W", "ignore", *RUN, "job.py") == "1 ['ignore']\n"


def test_ctrl_c_ends_a_script_that_records_itself_by_sigint(cpu):
    script = "import gpuviz, os, time; gpuviz.record(); os.kill(os.getpid(), 2); time.sleep(9)"
    assert outcome(cpu, "-c", script)[2] == -signal.SIGINT


REPLACES_ITSELF = """
import os, sys
if "AGAIN" in os.environ or sys.argv[1:]:
    import torch
    kept = torch.empty(2000 if "AGAIN" in os.environ else 3000, dtype=torch.uint8)
if "AGAIN" not in os.environ:
    os.environ["AGAIN"] = "1"
    os.execv(sys.executable, [sys.executable, *sys.argv])
"""


@pytest.mark.parametrize("allocates_first", [False, True])
def test_recording_goes_on_after_exec(cpu, allocates_first):
    (cpu.folder / "job.py").write_text(REPLACES_ITSELF)
    cpu.run(*RUN, "job.py", *(["yes"] if allocates_first else []))
    assert len(cpu.notices) == allocates_first
    peaks = [gpuviz.open(file).report()["devices"][0]["peak_allocated"] for file in (cpu.folder / "out").iterdir()]
    assert sorted(peaks) == ([2000, 3000] if allocates_first else [2000])
    cpu.run("-m", "gpuviz", "report", "out", "--max-peak", "2500", status=int(allocates_first))


TEARS_A_RECORD = """
import os, pathlib, sys, torch
from gpuviz.session.file import records

kept = torch.empty(3000, dtype=torch.uint8)
pathlib.Path("torn").write_bytes(records.frame(records.NOTES, bytes(5000))[:24])
os.execvp("sh", ["sh", "-c", 'cat torn >> "$(ls out/*.gpuviz)"; exec "$0" -c "import torch"', sys.executable])
"""


def test_a_record_that_exec_tore_does_not_damage_the_earlier_file(cpu, capfd):
    (cpu.folder / "job.py").write_text(TEARS_A_RECORD)
    cpu.run(*RUN, "job.py")
    (file,) = (cpu.folder / "out").glob("*.before-exec-*")
    earlier = gpuviz.open(file)
    assert earlier.report()["devices"][0]["peak_allocated"] == 3000
    assert earlier._run.traces[0].finished
    assert "damaged" not in cpu.stderr + capfd.readouterr().err


def test_exec_of_another_program_is_announced_once(cpu):
    script = "import gpuviz, os; gpuviz.record('a.gpuviz'); os.execvp('echo', ['echo', 'hello'])"
    assert cpu.run("-c", script) == "hello\n"
    (notice,) = cpu.notices
    assert "recording ends here" in notice


@pytest.mark.parametrize(
    "job",
    [
        "shutil.rmtree('out'); os.mkdir('out'); import torch; kept = torch.ones(9)",
        "import torch; kept = torch.ones(9); shutil.rmtree('out'); time.sleep(1); os.mkdir('out')",
    ],
    ids=["before torch", "while recording"],
)
def test_a_deleted_folder_loses_nothing(cpu, job):
    (cpu.folder / "job.py").write_text(f"import os, shutil, time; {job}")
    cpu.run("-m", "gpuviz", "run", "--quiet", "-o", "out/memory", "job.py")
    (notice,) = cpu.notices
    assert "was deleted" in notice
    assert gpuviz.open(cpu.folder / "out/memory").allocations()["requested"].to_pylist() == [36]


def test_with_no_usable_home_the_recording_goes_to_a_private_folder(tmp_path, monkeypatch):
    for name in ("GPUVIZ_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "job.py").write_text("print('ran'); raise SystemExit(3)")
    python = Python(tmp_path, {"TMPDIR": str(tmp_path)})
    no_account = "import pwd; pwd.getpwuid = {}.__getitem__; import gpuviz.cli; gpuviz.cli.main()"
    (tmp_path / "no_account.py").write_text(no_account)
    assert python.run("no_account.py", "run", "job.py", status=3) == "ran\n"
    assert python.run("-m", "gpuviz", "run", "job.py", status=3, HOME=os.devnull) == "ran\n"
    assert len(json.loads(python.run("-m", "gpuviz", "list", "--json", HOME=os.devnull))) == 2
    assert (tmp_path / f"gpuviz-{os.getuid()}").stat().st_mode & 0o777 == 0o700

    (tmp_path / f"gpuviz-{os.getuid()}").chmod(0o777)
    assert python.run("-m", "gpuviz", "run", "job.py", status=3, HOME=os.devnull) == "ran\n"
    (notice,) = python.notices
    assert "not recorded" in notice


def test_a_job_that_is_killed_has_already_pruned(tmp_path):
    for number in range(25):
        (folder := tmp_path / f"recordings/20200101-0000{number:02}-abcdef").mkdir(parents=True)
        traces.write(file := folder / "rank0-h-1.gpuviz", traces.random_rows(0, 5))
        os.utime(file, (1e9 + number,) * 2)
    (tmp_path / "job.py").write_text("import os; os.kill(os.getpid(), 15)")
    Python(tmp_path, {}).run("-m", "gpuviz", "run", "job.py", status=-signal.SIGTERM)
    assert len(retention.folders()) == retention.MOST_KEPT + 1


def test_the_environments_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("MINE = 1")
    (tmp_path / "job.py").write_text("import sys; print(sys.modules['sitecustomize'].MINE)")
    python = Python(tmp_path, {})
    assert python.run(*RUN, "job.py", PYTHONPATH=f"{tmp_path / 'site'}:{python.environment['PYTHONPATH']}") == "1\n"
