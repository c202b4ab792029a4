import collections

import planted
import pytest
import traces
from planted import code_at
from processes import Python

import gpuviz

pytestmark = pytest.mark.xdist_group("training")
HEALTHY = [
    *("steady", "changing_shapes", "growing_shapes", "bounded_queue", "emptied_each_epoch"),
    *("accumulation_and_checkpointing", "kv_cache_by_cat", "kv_cache_released", "one_long_forward"),
]


@pytest.fixture(scope="module", params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def python(request, tmp_path_factory, built_tracker):
    return Python(tmp_path_factory.mktemp("training"), {"CUDA_VISIBLE_DEVICES": ""} if request.param == "cpu" else {})


@pytest.fixture(scope="module")
def reports(python):
    import training_jobs

    return planted.reports(python, training_jobs)


@pytest.mark.parametrize("job", HEALTHY)
def test_a_healthy_job_has_no_finding(reports, job):
    assert reports[f"healthy_{job}"]["findings"] == [] and reports[f"healthy_{job}"]["devices"][0]["events"] > 300


@pytest.mark.parametrize("job", ["outputs", "every_third_step_and_freed_at_the_end", "by_cat"])
def test_a_leak_names_its_line_and_its_rate(reports, job):
    (leak,) = reports[f"leak_{job}"]["findings"]
    assert (leak["kind"], leak["cause"]) == ("leak", None) and "the leak" in code_at(leak)
    assert leak["bytes"] == pytest.approx(102_400, rel=0.05)


def test_a_kept_graph_names_the_line_that_built_it(reports):
    (leak,) = reports["leak_graph_in_evaluation"]["findings"]
    assert leak["cause"] == "autograd_graph" and "the leak" in code_at(leak)


def test_a_gradient_that_does_not_fit(reports):
    report = reports["too_large_for_its_backward"]
    if not report["devices"]:
        pytest.skip("needs a GPU")
    assert (report["findings"][0]["cause"], "refused" in code_at(report["findings"][0])) == ("capacity", True)


def peak_in_the_optimizer():
    import torch
    from training_jobs import DEVICE

    older = torch.nn.Linear(512, 512, bias=False, device=DEVICE) if DEVICE == "cuda" else None
    with gpuviz.record() as session:
        layers = {
            "first": older or torch.nn.Linear(512, 512, bias=False),
            "second": torch.nn.Linear(512, 256, bias=False),
        }
        model = torch.nn.Sequential(collections.OrderedDict(layers)).to(DEVICE)
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.ones(4, 512, device=DEVICE)).sum().backward()
            optimizer.step()
    return session.report()["devices"][0]["peak_parts"]


def test_the_peak_by_role_and_module(python):
    parts = {part["role"]: part for part in python.call(peak_in_the_optimizer)}
    weights = [{"module": "first", "bytes": 1 << 20}, {"module": "second", "bytes": 1 << 19}]
    assert parts["parameters"]["modules"] == parts["gradients"]["modules"][-2:] == weights
    assert {each["module"]: each["bytes"] >> 10 for each in parts["optimizer state"]["modules"]} == {
        "first": 2048,
        "second": 1024,
    }
    assert parts["temporaries"]["bytes"] >= 1 << 20


def test_a_snapshots_peak_by_role(h100):
    (device,) = gpuviz.open(h100 / "train.pickle").report()["devices"]
    parts = {part["role"]: part["bytes"] for part in device["peak_parts"]}
    assert sum(parts.values()) == device["peak_allocated"] and max(parts, key=parts.get) == "activations"
    assert parts["optimizer state"] == pytest.approx(2 * parts["parameters"], rel=0.02)


@pytest.mark.parametrize("seed", range(20))
def test_blocks_that_come_and_go_at_random_are_no_leak(tmp_path, seed):
    traces.write(tmp_path / "a.gpuviz", traces.random_rows(seed, 600 * (seed + 1)))
    assert gpuviz.open(tmp_path / "a.gpuviz").report()["findings"] == []
