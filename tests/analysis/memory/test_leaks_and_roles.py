import collections
import functools
import re

import planted
import pytest
import traces
from planted import code_at
from processes import Python

import gpuviz
from gpuviz.api import report_text
from gpuviz.units import format_size

pytestmark = pytest.mark.xdist_group("training")
HEALTHY = [
    *("steady", "changing_shapes", "growing_shapes", "bounded_queue", "emptied_each_epoch"),
    *("accumulation_and_checkpointing", "kv_cache_by_cat", "kv_cache_released", "one_long_forward"),
    "stopped_late_in_an_epoch",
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


def test_a_model_that_is_kept_for_each_fold_is_one_leak(reports):
    (leak,) = (each for each in reports["leak_a_model_for_each_fold"]["findings"] if each["severity"] == "problem")
    assert "The model built at" in leak["message"] and "every 3 steps" in leak["message"] and "GPT(" in code_at(leak)


@pytest.mark.slow
def test_a_state_dicts_copy_is_no_loop_of_its_own(cuda):
    import training_jobs

    reports = planted.reports(cuda, training_jobs, prefix="copies")
    (leak,) = reports["copies_of_every_checkpoint"]["findings"]
    assert "every 4 steps" in leak["message"] and "deepcopy" in code_at(leak)
    assert reports["copies_of_the_best_weights"]["findings"] == []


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


def by_role(table):
    sizes = collections.Counter()
    for row in table.to_pylist():
        sizes[row["role"]] += row["size"]
    return sizes


@pytest.mark.parametrize("name", ["train.pickle", "ddp-straggler/memory_0.pickle", "fsdp/memory_0.pickle"])
def test_the_role_column_agrees_with_the_report(h100, name):
    session = gpuviz.open(h100 / name)
    (device,) = session.report()["devices"]
    at_peak = session.segments(at=device["peak_at"])
    roles = by_role(at_peak.filter([state == "live" for state in at_peak["state"].to_pylist()]))
    assert {part["role"]: part["bytes"] for part in device["peak_parts"]} == roles
    assert all(row["role"] is None for row in at_peak.to_pylist() if row["state"] == "free")
    assert set(roles) <= set(session.allocations()["role"].to_pylist())
    assert roles["workspace"] == (32 + 32 + 1) << 20  # cuBLAS has one for each of two threads, and cuBLASLt one.
    assert ("communication" in by_role(session.allocations())) == (name != "train.pickle")


def train_under_ddp():
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

    class Block(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).relu()

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList(Block(512, 512) for _ in range(3))
            self.head = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Linear(512, 512))

        def forward(self, x):
            for layer in self.layers:
                x = layer(x)
            return self.head(x)

    with gpuviz.record() as session:
        model = torch.nn.parallel.DistributedDataParallel(Model())
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.ones(4, 512)).sum().backward()
            optimizer.step()
        session.report()
    copy = gpuviz.open(session.export("copy.gpuviz"))
    parts = [each.report()["devices"][0]["peak_parts"] for each in (session, copy)]
    return parts, sum(each.nbytes for each in model.parameters()), report_text(session, session.report())


def test_ddps_buckets_have_their_own_role_and_its_wrapper_is_folded_away(cpu, built_hooks):
    (parts, copied), weights, text = cpu.call(train_under_ddp)
    sizes = {part["role"]: part["bytes"] for part in parts}
    for role in ("parameters", "gradients", "communication"):
        assert sizes[role] == pytest.approx(weights, rel=0.01)
    modules = next(part["modules"] for part in parts if part["role"] == "parameters")
    assert [each["module"] for each in modules] == ["layers.*", "head.1 (Linear)"] and copied == parts
    assert re.search(r"\nlayers\.\* +6\.01 MiB +3\.01 MiB +3\.01 MiB", text)


def decode_with_a_cache():
    import torch

    class Attention(torch.nn.Module):
        def forward(self, x):
            self.k_cache = torch.cat([self.k_cache, x])
            scores = self.k_cache @ x.T
            return (scores.softmax(0).T @ self.k_cache).exp().log().exp().log()

    with gpuviz.record() as session, torch.no_grad():
        layer = Attention()
        layer.k_cache, x = torch.zeros(0, 256), torch.zeros(1, 256)
        for _ in range(20):
            x = layer(x)
    live = session.allocations().to_pylist()
    return [row["size"] for row in live if row["role"] == "kv cache" and not row["freed_at"]], layer.k_cache.nbytes


def test_a_kv_cache_has_its_own_role(cpu):
    sizes, expected = cpu.call(decode_with_a_cache)
    assert sizes == [expected]


def test_the_report_names_graph_pools(h100):
    session = gpuviz.open(h100 / "graphs-cpp-stacks.pickle")
    pooled = sum(row["size"] for row in session.segments().to_pylist() if row["pool"] != "(0, 0)")
    assert f"other tensors: {format_size(pooled)} in 2 private pools" in report_text(session, session.report())


def test_fsdps_reduce_scatter_leaves_gradients_and_the_rest_is_communication(h100):
    rows = gpuviz.open(h100 / "fsdp/memory_0.pickle").allocations()
    sizes = by_role(rows.filter(["_fsdp_collectives.py" in (stack or "") for stack in rows["stack"].to_pylist()]))
    # In each step, two ranks gather the weights twice into two buffers, and reduce one buffer to half of its size.
    assert sizes.keys() == {"gradients", "communication"}
    assert sizes["communication"] == pytest.approx(10 * sizes["gradients"], rel=0.01)


def cast_an_input_of_the_weights_size(shapes):
    import torch

    with gpuviz.record(shapes=shapes) as session:
        model = torch.nn.Sequential(torch.nn.LayerNorm(64), torch.nn.Linear(64, 256))
        for _ in range(3):
            with torch.autocast("cpu", torch.bfloat16):
                model(torch.randn(256, 64)).sum().backward()
    rows = session.allocations().to_pylist()
    return [row["requested"] for row in rows if (row["role"], row["phase"]) == ("cast weights", "forward")]


@pytest.mark.parametrize("shapes", [False, True])
def test_a_cast_input_is_no_cast_weight_even_at_the_same_size(cpu, shapes):
    assert sorted(cpu.call(cast_an_input_of_the_weights_size, shapes)) == [2 * 256] * 3 + [2 * 256 * 64] * 3


def train_weights_as_large_as_a_workspace(steps, shapes):
    import torch

    with gpuviz.record(shapes=shapes) as session:
        weights = torch.nn.ParameterList(torch.empty(512, 512, device="cuda") for _ in range(3))
        for _ in range(steps):
            weights.zero_grad()
            functools.reduce(torch.mm, weights, torch.empty(8, 512, device="cuda")).sum().backward()
    return by_role(session.segments())["gradients"]


@pytest.mark.parametrize(("steps", "shapes"), [(1, None), (3, None), (3, False)])
def test_a_gradient_with_the_size_of_a_workspace_is_a_gradient(cuda, steps, shapes):
    assert cuda.call(train_weights_as_large_as_a_workspace, steps, shapes) == 3 << 20
