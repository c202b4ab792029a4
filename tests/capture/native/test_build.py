import shutil

import gpuviz

SCRIPT = """
import gpuviz, torch
with gpuviz.record() as session:
    torch.ones(3)
print(len(session.allocations()))
"""


def record_one_tensor(rank=0):
    import torch

    with gpuviz.record() as session:
        torch.ones(3)
    assert len(session.allocations()) == 1


def start_eight_ranks():
    import torch

    torch.multiprocessing.start_processes(record_one_tensor, nprocs=8, start_method="fork")


def test_eight_ranks_starting_together_build_once(cpu, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUVIZ_CACHE", str(tmp_path / "cache"))
    cpu.call(start_eight_ranks)
    assert cpu.stderr.count("building the tracker") == 1
    monkeypatch.setenv("CXX", "false")
    cpu.call(record_one_tensor)
    assert not cpu.notices


def test_a_damaged_library_is_never_loaded(cpu, built_tracker, tmp_path):
    (cache := tmp_path / "cache").mkdir()
    shutil.copy(built_tracker.with_suffix(".sha256"), cache)
    (cache / built_tracker.name).write_bytes(built_tracker.read_bytes()[:20_000])
    assert cpu.run("-c", SCRIPT, GPUVIZ_CACHE=str(cache), CXX="false") == "0\n"
    assert "did not compile" in cpu.notices[-1]


def test_the_job_goes_on_with_no_compiler(cpu, tmp_path):
    (tmp_path / "job.py").write_text("import torch; print(torch.ones(2).sum().item())")
    output = cpu.run("-m", "gpuviz", "run", "job.py", GPUVIZ_CACHE=str(tmp_path / "cache"), CXX="no-such-compiler")
    assert output == "2.0\n" and "install g++" in cpu.notices[-1]
