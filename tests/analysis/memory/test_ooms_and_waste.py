import json

import planted
import pytest
import standin
import traces
from planted import code_at
from processes import Python
from truth import MIB, empty

import gpuviz
from gpuviz.core import Action

pytestmark = pytest.mark.xdist_group("planted")


@pytest.fixture(scope="module")
def python(tmp_path_factory, standin_library):
    return Python(tmp_path_factory.mktemp("planted"), standin.environment(standin_library))


@pytest.fixture(scope="module")
def reports(python):
    import allocator_jobs

    return planted.reports(python, allocator_jobs)


@pytest.mark.parametrize("cause", ["capacity", "fragmentation", "other_stream", "graph_pool", "outside_torch"])
def test_each_cause_of_an_oom(reports, cause):
    (finding,) = reports[f"oom_{cause}"]["findings"]
    assert (finding["kind"], finding["cause"], finding["survived"]) == ("oom", cause, False)
    assert "# refused" in code_at(finding) and 0 < finding["missing"] <= finding["bytes"]


def test_an_oom_while_frees_are_pending(tmp_path):
    rows = [(1, Action.SEGMENT_ALLOC, 2 * MIB, 900 * MIB, 1), (2, Action.ALLOC, 2 * MIB, 900 * MIB, 1)]
    rows += [(3, Action.FREE_REQUESTED, 2 * MIB, 0, 0), (4, Action.OOM, 100 * MIB, 500 * MIB, 2)]
    traces.write(tmp_path / "a.gpuviz", rows)
    (finding,) = gpuviz.open(tmp_path / "a.gpuviz").report()["findings"]
    assert finding["cause"] == "pending_free" and "900 MiB has been freed" in finding["message"]


def free_during_a_capture():
    """Only then does the allocator refuse without first waiting for other streams."""
    import torch

    torch.cuda.set_per_process_memory_fraction(2048 * MIB / torch.cuda.mem_get_info()[1])
    with gpuviz.record() as session, pytest.raises(torch.OutOfMemoryError), torch.cuda.graph(torch.cuda.CUDAGraph()):
        empty(1800 * MIB).record_stream(torch.cuda.default_stream())
        empty(512 * MIB)
    return session.report()["findings"]


@pytest.mark.gpu
def test_an_oom_while_a_graph_is_captured(gpu):
    assert [finding["cause"] for finding in gpu.call(free_during_a_capture)] == ["pending_free"]


def test_the_advice_is_checked(reports):
    (fragmented,), (full,), (pooled,) = (
        reports[f"oom_{n}"]["findings"] for n in ("fragmentation", "capacity", "graph_pool")
    )
    assert "1.31 GiB is free, but fragmented: the largest free block is 192 MiB" in fragmented["message"]
    assert fragmented["conf"] == "expandable_segments:True" and not fragmented["limit_inferred"]
    assert full["missing"] == pytest.approx(76 * MIB, abs=2) and full["conf"] is pooled["conf"] is None
    assert full["owners"][0]["bytes"] == 700 * MIB


def scatter_over_pages():
    import torch

    torch.cuda.set_per_process_memory_fraction(1024 * MIB / torch.cuda.mem_get_info()[1])
    with gpuviz.record() as session:
        kept = [empty(10 * MIB) for _ in range(96)][::2]
        with pytest.raises(torch.OutOfMemoryError):
            kept.append(empty(200 * MIB))
    return session.report()["findings"]


def test_it_never_advises_a_setting_that_is_on(fake_gpus):
    (finding,) = fake_gpus.call(scatter_over_pages, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
    assert finding["cause"] == "fragmentation" and "expandable" not in json.dumps(finding)


def test_a_search_is_one_finding_and_fails_no_ci(python, reports):
    (finding,) = reports["batch_size_search"]["findings"]
    assert (finding["count"], finding["survived"]) == (3, True)
    report = ["-m", "gpuviz", "report", "--fail-on", "leak,oom"]
    python.run(*report, "batch_size_search.gpuviz", "--max-peak", "800MiB")
    python.run(*report, "batch_size_search.gpuviz", "--max-peak", "799MiB", status=1)
    assert "over 799 MiB" in python.stderr
    assert json.loads(python.run(*report, "oom_capacity.gpuviz", "--json", status=1))["findings"]
    python.run(*report, "oom_capacity.gpuviz", "--fail-on", "leek", status=2)


def test_a_leak_counts_the_steps_left_and_is_blamed_for_the_oom(reports):
    (leak,) = reports["leak_under_a_limit"]["findings"]
    assert leak["bytes"] == 20 * MIB and leak["steps_left"] == pytest.approx(29, abs=1)
    oom, leak = reports["leak_until_oom"]["findings"]
    assert "A leak at" in oom["message"] and (leak["kind"], leak["steps_left"]) == ("leak", 0)


@pytest.mark.parametrize(
    ("job", "kind", "cause"),
    [
        ("fragmentation", "fragmentation", "fragmentation"),
        ("other_stream", "fragmentation", "other_stream"),
        ("graph_pool", "fragmentation", "graph_pool"),
        ("pending_free", "pending_free", "pending_free"),
        ("empty_cache", "churn", "empty_cache"),
        ("retries", "churn", "retries"),
        ("pinned_rounding", "pinned_waste", "rounding"),
    ],
)
def test_each_kind_of_waste(reports, job, kind, cause):
    (finding,) = reports[f"waste_{job}"]["findings"]
    assert (finding["kind"], finding["cause"]) == (kind, cause) and finding["bytes"] > 200 * MIB and finding["site"]


def leave_pinned_memory_idle():
    empty(MIB), empty(512 * MIB, "cpu", pin_memory=True)
    with gpuviz.record() as session:
        empty(MIB, "cpu", pin_memory=True)
    return session.report()["findings"]


def test_idle_pinned_memory(fake_gpus):
    import torch

    if torch.__version__ < "2.14":
        pytest.skip("this torch miscounts what is in use")
    assert [(finding["cause"], finding["bytes"]) for finding in fake_gpus.call(leave_pinned_memory_idle)] == [
        ("idle", 512 * MIB)
    ]


def test_the_verdict_reaches_the_log_and_the_file_is_kept(fake_gpus):
    (fake_gpus.folder / "job.py").write_text("import allocator_jobs\nallocator_jobs.oom_fragmentation()")
    fake_gpus.run("-m", "gpuviz", "run", "job.py", status=1)
    after_the_traceback = fake_gpus.stderr.partition("OutOfMemoryError")[2]
    assert (
        after_the_traceback.count("With expandable_segments:True this allocation succeeds") == 1
        and "kept" in fake_gpus.notices[-1]
    )
    assert gpuviz.open("last").report()["findings"][0]["cause"] == "fragmentation"
    (listed,) = json.loads(fake_gpus.run("-m", "gpuviz", "list", "--json"))
    assert (listed["state"], listed["program"]) == ("out of memory", "job.py")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("train", [("peak", "logits", None)]),
        ("graphs-cpp-stacks", []),
        ("fragmented_oom-expandable", []),
        ("leak", [("leak", None, 51)]),
        ("varlen", [("fragmentation", "fragmentation", None)]),
        ("streams", [("pending_free", "pending_free", 68)]),
        ("fragmented_oom", [("oom", "fragmentation", 62)]),
    ],
)
def test_snapshots_from_a_real_gpu(h100, name, expected):
    findings = gpuviz.open(h100 / f"{name}.pickle").report()["findings"]
    assert [(finding["kind"], finding["cause"]) for finding in findings] == [each[:2] for each in expected]
    for finding, (kind, _, line) in zip(findings, expected, strict=True):
        assert line is None or finding["site"]["line"] == line
        assert kind != "oom" or (finding["limit_inferred"] and "inferred" in finding["notes"][-1])
