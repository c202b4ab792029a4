import json

import pytest
from processes import Python

SCRIPT = """
import atexit, pickle, sys, threading, time
import neighbour
class Mine: pass
pickle.dumps(Mine())
print(__name__, sys.argv[1:], "torch" in sys.modules)
import torch
def late():
    time.sleep(0.3)
    global kept
    kept = torch.empty(250)
threading.Thread(target=late).start()
sys.exit(3)
"""


@pytest.mark.parametrize("target", [["job/train.py"], pytest.param(["-m", "train"], marks=pytest.mark.release)])
def test_run_behaves_as_python_does(cpu, target):
    (folder := cpu.folder / "job").mkdir()
    (folder / "train.py").write_text(SCRIPT)
    (folder / "neighbour.py").touch()
    arguments = [*target, "-o", "--help", "a b", "$HOME"]
    environment = {"PYTHONPATH": f"{folder}:{cpu.environment['PYTHONPATH']}"} if "-m" in target else {}
    expected = cpu.run(*arguments, status=3, **environment)
    assert cpu.run("-m", "gpuviz", "run", "-o", "a.gpuviz", *arguments, status=3, **environment) == expected
    assert json.loads(cpu.run("-m", "gpuviz", "report", "a.gpuviz", "--json"))["devices"][0]["allocated"] == 1000
    assert "train.py:11" in cpu.run("-m", "gpuviz", "report", "a.gpuviz")


def test_a_failing_script_keeps_its_traceback_and_its_recording(cpu):
    (cpu.folder / "job.py").write_text("raise KeyError('mine')")
    cpu.run("job.py", status=1)
    expected = cpu.stderr
    cpu.run("-m", "gpuviz", "run", "job.py", status=1)
    assert expected in cpu.stderr
    assert "No tensor was allocated" in cpu.run("-m", "gpuviz", "report", "last")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["report", "missing.gpuviz"], "missing.gpuviz: No such file"),
        (["report", "."], "taken.gpuviz: not a"),
        (["report", "last"], "no recording"),
        (["run", "missing.py"], "missing.py: no such script"),
        (["run", "-m", "missing"], "missing: no such module"),
        (["run", "-o", "taken.gpuviz", "job.py"], "taken.gpuviz: already exists"),
        (["run", "-o", "job.py", "job.py"], "job.py: is a file"),
        (["run", "--max-disk", "lots", "job.py"], "'lots' is not a size"),
    ],
)
def test_bad_input_is_one_line_and_status_2(tmp_path, arguments, cause):
    (tmp_path / "job.py").write_text("print('ran')")
    (tmp_path / "taken.gpuviz").write_text("precious")
    python = Python(tmp_path, {})
    assert python.run("-m", "gpuviz", *arguments, status=2) == ""
    (line,) = python.stderr.splitlines()
    assert cause in line and (tmp_path / "taken.gpuviz").read_text() == "precious"
