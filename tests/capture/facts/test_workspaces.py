"""The workspace sizes that are recorded are those that torch uses."""

from types import SimpleNamespace

import pytest
from recorded_facts import notes_of

import gpuviz
from gpuviz.capture.facts import workspaces
from gpuviz.units import KIB, MIB


def set_a_variable_late(config):
    import os

    import torch

    with gpuviz.record() as session:
        torch.empty(1, device="cuda")
        session.report()
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = config
    ask = getattr(torch.backends.cuda, "cublas_workspace_size", None)
    return notes_of(session).properties(0)["workspaces"], ask and ask()


@pytest.mark.parametrize(
    ("config", "size"), [(":4096:2:16:8", 8 * MIB + 128 * KIB), (":16:8", 128 * KIB), ("", 32 * MIB)]
)
def test_a_variable_that_the_job_sets_late_still_counts(fake_gpus, config, size):
    recorded, of_torch = fake_gpus.call(set_a_variable_late, config, TORCH_CUBLASLT_UNIFIED_WORKSPACE="0")
    assert recorded == [size, MIB]
    assert of_torch in (size, None)


def multiply():
    import torch

    if hasattr(torch.backends.cuda, "cublas_workspace_size"):
        torch.backends.cuda.cublas_workspace_size(5 * MIB)
    with gpuviz.record() as session:
        x = torch.ones(64, 64, device="cuda")
        x @ x, torch.addmm(x[0], x, x)
    sizes = {size for size in session.allocations()["requested"].to_pylist() if size > x.nbytes}
    return sorted(sizes), notes_of(session).properties(0)["workspaces"]


@pytest.mark.gpu
def test_they_are_the_blocks_that_products_take(gpu):
    taken, recorded = gpu.call(multiply)
    assert taken == sorted(set(recorded) - {0})


@pytest.mark.parametrize(
    ("version", "hip", "device", "sizes"),
    [
        ("2.11.0", None, {"major": 8}, (8 * MIB + 128 * KIB, MIB)),
        ("2.11.0", None, {"major": 10}, (8 * MIB + 128 * KIB, MIB)),
        ("2.12.0", None, {"major": 10}, (32 * MIB, MIB)),
        ("2.11.0", "7.0", {"gcnArchName": "gfx942:sramecc+:xnack-"}, (128 * MIB, 76 * MIB)),
        ("2.11.0", "7.0", {"gcnArchName": "gfx90a"}, (32 * MIB, 76 * MIB)),
    ],
)
def test_defaults_of_other_devices(version, hip, device, sizes):
    from torch.torch_version import TorchVersion

    build = SimpleNamespace(__version__=TorchVersion(version), version=SimpleNamespace(hip=hip))
    assert workspaces._derived(build, SimpleNamespace(**device)) == sizes
