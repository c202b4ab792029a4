"""The allocator model, against PyTorch's real allocator."""

import json
import random

import pytest
import standin
from processes import ROOT, Python
from truth import H100, MIB, counters, empty

import gpuviz

SETTINGS = [
    "",
    "expandable_segments:True",
    "max_split_size_mb:32",
    "roundup_power2_divisions:[2:2,16:8,>:4]",
    "garbage_collection_threshold:0.5",
    "expandable_segments:True,roundup_power2_divisions:4",
]
# The seed, a limit on the process in MiB, and whether another stream delays frees.
JOBS = [(1, None, True), (2, None, True), (3, 700, False), (4, 600, False), (5, None, False)]


def random_job(seed, delays, streams, pool, steps=2500):
    import torch

    choose, kept = random.Random(seed), []
    for _ in range(steps):
        roll = choose.random()
        if roll < 0.5 and len(kept) < 40:
            size = choose.choice(
                [choose.randrange(1, 4096), int(2 ** choose.uniform(9, 26)), choose.randrange(24) * MIB]
            )
            with torch.cuda.stream(choose.choice(streams)):
                if pool and choose.random() < 0.1:
                    with torch.cuda.use_mem_pool(pool):
                        kept.append(empty(size))
                else:
                    kept.append(empty(size))
        elif roll < 0.93 and kept:
            kept.pop(choose.randrange(len(kept)))
        elif roll > 0.998:
            empty(64 * MIB)  # an empty_cache() that finds nothing to release leaves no event
            torch.cuda.empty_cache()
        elif delays and kept:
            choose.choice(kept).record_stream(choose.choice(streams))
            standin.set_busy(choose.random() < 0.5)
    standin.set_busy(False)
    return kept


def record_a_job_both_ways():
    import torch

    torch.cuda.memory._record_memory_history(context=None)
    with gpuviz.record("job.gpuviz"):
        # With this seed, each rule for ties gives another peak.
        random_job(3, True, [torch.cuda.default_stream(), torch.cuda.Stream()], None)
    torch.cuda.memory._dump_snapshot("job.pickle")
    return counters()["cuda:0"][2:]


def run_jobs(name):
    import torch

    streams, total = [torch.cuda.default_stream(), torch.cuda.Stream()], torch.cuda.mem_get_info()[1]
    peaks = []
    for seed, limit, delays in JOBS:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.set_per_process_memory_fraction(limit * MIB / total if limit else 1.0)
        with gpuviz.record(f"{name}-{seed}.gpuviz"):
            random_job(seed, delays, streams, torch.cuda.MemPool() if seed == 5 else None)
        peaks.append(counters()["cuda:0"][2:])
    before = random_job(8, True, streams, None)
    torch.cuda.reset_peak_memory_stats()
    with gpuviz.record(f"{name}-late.gpuviz"):
        del before[::2]
        random_job(9, True, streams, None, steps=300)
    return [*peaks, counters()["cuda:0"][2:]]


@pytest.fixture(scope="module")
def on_the_real_allocator(tmp_path_factory, standin_library):
    python = Python(tmp_path_factory.mktemp("what-if"), standin.environment(standin_library))
    peaks = [python.call(run_jobs, index, settings=conf) for index, conf in enumerate(SETTINGS)]
    return python.folder, peaks


def peaks_of(prediction):
    return [prediction["peak_allocated"], prediction["peak_reserved"]]


@pytest.mark.xdist_group("what-if")
@pytest.mark.parametrize("wanted", range(len(SETTINGS)))
def test_the_model_gives_the_real_allocators_peaks(on_the_real_allocator, wanted):
    folder, peaks = on_the_real_allocator
    for recorded in (0, 1, wanted):
        sessions = [gpuviz.open(folder / f"{recorded}-{seed}.gpuviz") for seed, _, _ in JOBS]
        assert [peaks_of(session.what_if(SETTINGS[wanted])) for session in sessions] == peaks[wanted][:-1]
    assert peaks_of(gpuviz.open(folder / f"{wanted}-late.gpuviz").what_if(SETTINGS[wanted])) == peaks[wanted][-1]


def test_equal_holes_are_chosen_as_this_torch_does(tmp_path, standin_library):
    peaks = Python(tmp_path, standin.environment(standin_library)).call(record_a_job_both_ways, STANDIN_FALLING="1")
    gpuviz.open(tmp_path / "job.gpuviz").export(tmp_path / "exported.pickle")
    for name in ("job.gpuviz", "job.pickle", "exported.pickle"):
        assert peaks_of(gpuviz.open(tmp_path / name).what_if("")) == peaks, name


def test_torch_2_12_chose_them_in_a_way_of_its_own():
    session = gpuviz.open(ROOT / "tests/data/torch-2.12.gpuviz")
    assert peaks_of(session.what_if("")) == peaks_of(session.report()["devices"][0])


@pytest.mark.parametrize(
    ("name", "conf"),
    [
        ("varlen", ""),
        ("varlen-expandable", "expandable_segments:True"),
        ("varlen-pow2div4", "roundup_power2_divisions:4"),
        ("varlen-split128", "max_split_size_mb:128"),
    ],
)
def test_it_predicts_real_runs_on_a_gpu(h100, name, conf):
    prediction = gpuviz.open(h100 / "varlen.pickle").what_if(conf)
    assert peaks_of(prediction) == pytest.approx(H100[name][2:], rel=0.01)
    assert (prediction["conf"], prediction["oom"]) == (conf, False)


def test_a_smaller_or_larger_gpu(h100):
    varlen, refused = (gpuviz.open(h100 / f"{name}.pickle") for name in ("varlen", "fragmented_oom"))
    assert [varlen.what_if("expandable_segments:True", capacity=size)["oom"] for size in ("14GiB", "16GiB")] == [1, 0]
    assert [refused.what_if("", capacity=size)["oom"] for size in ("2GiB", "3GiB")] == [True, False]
    cured = refused.what_if("expandable_segments:True", capacity="2GiB")
    assert cured["peak_reserved"] == H100["fragmented_oom-expandable"][3] and "unknown" in cured["notes"][0]


def test_the_command_ranks_settings_and_prints_the_line(h100, tmp_path):
    python, command = Python(tmp_path, {}), ["-m", "gpuviz", "what-if", h100 / "varlen.pickle"]
    assert "export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True" in python.run(*command)
    rows = json.loads(python.run(*command, "--conf", "max_split_size_mb:128", "--conf", "", "--json"))
    assert [row["conf"] for row in rows] == ["max_split_size_mb:128", ""]


@pytest.mark.parametrize(
    ("conf", "options", "cause"),
    [
        ("expandable_segments:yes", {}, "True or False"),
        ("max_split_size_mb:1", {}, "at least 20"),
        ("max_split:128", {}, "not an allocator setting"),
        ("roundup_power2_divisions:3", {}, "power of two"),
        ("expandable_segments", {}, "not a list of settings"),
        ("backend:cudaMallocAsync", {}, "native"),
        (7, {}, "must be text"),
        ("large_segment_size_mb:64,max_split_size_mb:32", {}, "at least 64"),
        ("", {"capacity": "0"}, "more than 0"),
        ("", {"device": "cuda:3"}, "no memory was recorded"),
    ],
)
def test_bad_questions(h100, conf, options, cause):
    with pytest.raises(gpuviz.GpuvizError, match=cause):
        gpuviz.open(h100 / "streams.pickle").what_if(conf, **options)


def change_settings_twice():
    from allocator_settings import change

    change("expandable_segments:True,max_split_size_mb:64")
    change("garbage_collection_threshold:0.9")
    with gpuviz.record() as session:
        for mib in range(100, 400, 30):
            empty(mib * MIB)
    return session.what_if(), counters()["cuda:0"][2:]


def test_an_option_that_outlives_a_later_string_is_kept(fake_gpus):
    as_recorded, peaks = fake_gpus.call(change_settings_twice)
    assert peaks_of(as_recorded) == peaks and "max_split" not in as_recorded["conf"]
