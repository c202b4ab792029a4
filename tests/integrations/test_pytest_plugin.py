"""The markers, in a real pytest of their own."""

import re

import pytest

SUITE = """
import pytest, torch
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
before, cache = torch.empty(8 << 20, device=DEVICE), {}

@pytest.mark.limit_gpu_memory("5MiB")
@pytest.mark.no_gpu_leak
def test_passes():
    cycle = [torch.empty(1 << 20, device=DEVICE)]
    cycle.append(cycle)

@pytest.mark.limit_gpu_memory("5MiB")
def test_too_high():
    logits = torch.empty(2, 1 << 20, device=DEVICE)

@pytest.mark.no_gpu_leak
def test_leaks():
    cache["kept"] = torch.empty(1 << 18, device=DEVICE)

@pytest.mark.no_gpu_leak
def test_fails_for_its_own_reason():
    assert 1 == 2

@pytest.mark.limit_gpu_memory("lots")
def test_bad_size():
    pass
"""
WORKSPACE = """
import pytest, torch

@pytest.mark.no_gpu_leak
def test_multiplies():
    torch.nn.Linear(64, 64).cuda()(torch.ones(8, 64, device="cuda")).sum().backward()
"""
COPIES = """
import copy, pytest, torch
model, kept = torch.nn.Linear(1024, 1024, bias=False), []

@pytest.mark.limit_gpu_memory("1MiB")
def test_too_high():
    copy.deepcopy(model.state_dict())

@pytest.mark.no_gpu_leak
def test_leaks():
    kept.append(copy.deepcopy(model.state_dict()))
"""
PYTEST = ("-m", "pytest", "-q", "--strict-markers", "-p", "no:cacheprovider")


@pytest.mark.parametrize(
    ("python", "options"),
    [("fake_gpus", []), pytest.param("cpu", ["-n", "2"], marks=pytest.mark.release),
     pytest.param("gpu", [], marks=pytest.mark.gpu)],
)  # fmt: skip
def test_each_outcome_and_what_it_says(python, options, request):
    python = request.getfixturevalue(python)
    (python.folder / "test_mine.py").write_text(SUITE)
    output = python.run(*PYTEST, *options, status=1)
    assert "3 failed, 1 passed, " in output and " 1 error in" in output and "assert 1 == 2" in output
    assert re.search(
        r"peaked at 8 MiB on \S+, over its limit of 5 MiB:\n8 MiB  test_mine.py:14 .* \[2, 1048576\]", output
    )
    assert re.search(r"left 1 MiB of tensors on \S+:\n1 MiB  test_mine.py:18 .*\n  held by .*cache\['kept'\]", output)
    assert "limit_gpu_memory: 'lots' is not a size" in output


def test_a_deepcopy_on_the_cpu_is_seen(cpu):
    (cpu.folder / "test_mine.py").write_text(COPIES)
    output = cpu.run(*PYTEST, status=1)
    assert re.search(r"peaked at 4 MiB on cpu, over its limit of 1 MiB:\n4 MiB  test_mine.py:7 ", output)
    assert re.search(r"left 4 MiB of tensors on cpu:\n4 MiB  test_mine.py:11 .*\n  held by .*kept", output)


@pytest.mark.gpu
def test_a_workspace_is_no_leak(gpu):
    (gpu.folder / "test_mine.py").write_text(WORKSPACE)
    assert "1 passed" in gpu.run(*PYTEST)


def test_a_project_that_does_not_use_it_imports_nothing_heavy(cpu):
    check = "assert not {'torch', 'numpy', 'pyarrow'} & set(sys.modules) and 'gpuviz.units' in sys.modules"
    (cpu.folder / "test_mine.py").write_text(f"import sys\ndef test_light(): {check}")
    assert "1 passed" in cpu.run(*PYTEST, "-p", "no:hypothesispytest")
