"""Host findings on written recordings, where the samples are exactly known."""

import random

import pytest
import traces
from traces import START

import gpuviz
from gpuviz.analysis.host.shortage import why_memory_is_short
from gpuviz.analysis.report.gate import Gate
from gpuviz.session.file.writer import Writer
from gpuviz.session.tables.facts import info_rows
from gpuviz.session.tables.host_rows import ChildSample, HostError, HostFailure, HostSample
from gpuviz.session.tables.rows import PinnedSample, Range
from gpuviz.session.tables.step_rows import Step
from gpuviz.units import GIB, MIB, SECOND

STEPS, LIMIT = 100, 8 * GIB


def sample(step, heap=0, *, mapped=0, shared=None, free=None, kills=0, children=0, shared_limit=4 * GIB):
    resident, shared = GIB + heap, mapped if shared is None else shared
    free = LIMIT - resident - children if free is None else free
    figures = resident, resident, children, resident + children, bool(children), shared, shared_limit, mapped
    return HostSample(START + round(step * SECOND), *map(int, figures), int(free), LIMIT, 64 * GIB, kills)


@pytest.fixture
def written(tmp_path):
    def write(*notes, steps=STEPS, succeeded=True):
        """With `succeeded=None`, the process was killed."""
        writer = Writer(tmp_path / "a.gpuviz", traces.header(), overwrite=True)
        writer.notes([*traces.names(), *(Step(START + n * SECOND, START + n * SECOND - 9) for n in range(steps + 1))])
        writer.notes([*notes, *info_rows(succeeded=succeeded) * (succeeded is not None)])
        writer.beat(end := START + (steps + 1) * SECOND)
        writer.abandon() if succeeded is None else writer.close(end)
        return gpuviz.open(writer.path)

    return write


def found(session):
    return [each for each in session.report()["findings"] if each["kind"] in ("leak", "host_oom")]


def on_change(samples):
    return [
        each for before, each in zip([None, *samples], samples, strict=False) if not before or before[1:] != each[1:]
    ]


HEALTHY = {
    "a cache that fills early": lambda step: min(step, 40) * 20,
    "a cache that fills late": lambda step: min(step, 88) * 20,
    "a warm-up": lambda step: 2000 * (1 - 0.95**step),
    "a list that each epoch empties": lambda step: step % 34 * 30,
    "two jumps": lambda step: 900 * (step > 30) + 900 * (step > 80),
    "too little": lambda step: step,
}


@pytest.mark.parametrize("name", HEALTHY)
def test_growth_that_is_no_leak(written, name):
    assert found(written(*on_change([sample(step, HEALTHY[name](step) * MIB) for step in range(STEPS + 1)]))) == []


def test_noise_is_no_leak_and_hides_none(written):
    choose = random.Random(0)
    for every in [1, 5, 10, 20] * 10:
        assert found(written(*(sample(n, choose.randrange(2 * GIB)) for n in range(0, STEPS + 1, every)))) == []
    (leak,) = found(written(*(sample(n / 4, n * 4 * MIB + choose.randrange(200 * MIB)) for n in range(4 * STEPS))))
    assert leak["bytes_per_step"] == pytest.approx(16 * MIB, rel=0.1)


@pytest.mark.parametrize("since", [0, 45])
def test_a_leak_has_its_rate_and_the_steps_left(written, since):
    session = written(*(sample(step, max(step - since, 0) * 16 * MIB) for step in range(STEPS + 1)))
    (leak,) = found(session)
    assert (leak["cause"], leak["process"], leak["bytes_per_step"]) == ("host", "main", 16 * MIB)
    assert leak["steps_left"] == 7 * 64 - (STEPS - since)
    assert "found leak" in Gate(["problems"], None).objections(session._run, 60)


@pytest.mark.parametrize(
    ("rate", "free", "words"), [(16, 15, None), (16, 1, "Look for"), (48, 45, "malloc cannot reuse")]
)
def test_a_fragmented_heap_counts_only_near_the_limit(written, rate, free, words):
    samples = (sample(step, step * rate * MIB)._replace(malloc_free=step * free * MIB) for step in range(STEPS + 1))
    assert [words in each["message"] for each in found(written(*samples))] == [True] * bool(words)


def test_a_leak_that_a_later_cell_freed_is_a_hint(written):
    cells = (
        Range(1, "cell", 1, START, START + 100 * SECOND),
        Range(2, "cell", 2, START + 102 * SECOND, START + 104 * SECOND),
    )
    (leak,) = found(written(*cells, *(sample(step, step * 16 * MIB) for step in range(STEPS + 1)), sample(103)))
    assert leak["severity"] == "hint"


def test_shared_memory_leaks_only_if_this_process_maps_it(written):
    assert found(written(*(sample(step, shared=step * 16 * MIB) for step in range(STEPS + 1)))) == []
    (leak,) = found(written(*(sample(step, mapped=step * 16 * MIB) for step in range(STEPS + 1))))
    assert (leak["cause"], leak["steps_left"]) == ("shared", 256 - STEPS) and "/dev/shm is full in" in leak["message"]


def test_a_dev_shm_with_no_size_limit_never_fills(written):
    samples = (sample(step, mapped=step * 16 * MIB) for step in range(STEPS + 1))
    (leak,) = found(written(*(each._replace(shared=None, shared_limit=None) for each in samples)))
    assert (leak["cause"], leak["steps_left"]) == ("shared", 7 * 64) and "Host memory runs out" in leak["message"]


def workers(group, steps, *, copied=0, gained=0):
    sizes = ((step, (step - steps[0]) * (copied + gained), 8 * GIB + (step - steps[0]) * gained) for step in steps)
    return [ChildSample(START + step * SECOND, group, 3, 2, group, private, heap) for step, private, heap in sizes]


def test_workers_that_copy_the_dataset_leak_unless_they_restart(written):
    (leak,) = found(written(sample(0), *workers(7, range(0, 100, 5), copied=16 * MIB)))
    assert (leak["process"], leak["copy_on_write"], leak["bytes"], leak["site"]["line"]) == (
        "workers",
        True,
        16 * MIB,
        3,
    )
    epochs = *workers(7, range(0, 50, 5), copied=16 * MIB), *workers(9, range(50, 100, 5), copied=16 * MIB)
    assert found(written(sample(0), *epochs)) == []


@pytest.mark.parametrize(
    ("steps", "batch", "severities"), [(100, 8 * MIB, []), (100, MIB, ["hint"]), (500, 8 * MIB, ["problem"])]
)
def test_a_workers_heap_may_warm_up(written, steps, batch, severities):
    session = written(sample(0, mapped=batch), *workers(7, range(0, steps, 5), gained=8 * MIB), steps=steps)
    assert [each["severity"] for each in found(session)] == severities


@pytest.mark.parametrize(("pinned", "severities"), [(0, ["hint"]), (MIB, ["hint"]), (8 * MIB, [])])
def test_other_jobs_shared_memory_is_not_taken_for_a_batch(written, pinned, severities):
    held = PinnedSample(START, pinned, pinned, 1, 1, 0, pinned)
    session = written(sample(0), sample(50, shared=GIB), held, *workers(7, range(0, STEPS, 5), gained=8 * MIB))
    assert [each["severity"] for each in found(session)] == severities


@pytest.mark.parametrize(
    ("free", "ended_by", "words"),
    [
        (100 * MIB, None, "The job was probably killed because"),
        (4 * GIB, (9, 1), "The job was killed because"),
        (4 * GIB, None, None),
        (100 * MIB, (9, 0), None),
        (100 * MIB, (15, None), None),
    ],
)
def test_a_kill_is_blamed_on_memory_only_with_evidence(written, free, ended_by, words):
    noted = info_rows(ended_by=ended_by) if ended_by else []
    kills = found(written(sample(0, free=free), sample(STEPS, free=free), *noted, succeeded=None))
    assert [each["message"][: len(words or "")] for each in kills] == ([words] if words else [])


@pytest.mark.parametrize(("kills", "causes"), [(1, ["worker_killed"]), (0, [])])
def test_a_killed_worker_needs_the_count_to_rise(written, kills, causes):
    error = HostError(START + STEPS * SECOND, HostFailure.WORKER_KILLED.value, 7)
    session = written(sample(0), sample(99, children=6 * GIB), sample(100, kills=kills), error, succeeded=False)
    assert [each["cause"] for each in found(session)] == causes
    assert all("Lower num_workers" in each["message"] for each in found(session))


@pytest.mark.parametrize(("kills", "jump", "rates"), [(1, 0, [16 * MIB]), (1, 4 * GIB, []), (0, 0, [])])
def test_even_growth_over_a_long_gap_is_a_leak_if_memory_ran_out(written, kills, jump, rates):
    first, *later = workers(7, [20, 70, 85, 99], gained=16 * MIB)
    later = (each._replace(private=each.private + jump, anonymous=each.anonymous + jump) for each in later)
    error = HostError(START + STEPS * SECOND, HostFailure.WORKER_KILLED.value, 7)
    session = written(sample(0), first, *later, sample(100, kills=kills), error, succeeded=False)
    assert [each["bytes_per_step"] for each in found(session) if each["kind"] == "leak"] == rates


@pytest.mark.parametrize(("then", "now", "pid"), [(1, 1, 7), (2, 2, None), (2, 1, None), (1, 2, None)])
def test_a_worker_killed_with_no_error_is_named_only_if_it_was_alone(written, then, now, pid):
    measured = ChildSample(START + 98 * SECOND, 7, 3, then, 7, 6 * GIB, 6 * GIB)
    samples = (sample(step, children=6 * GIB)._replace(processes=count) for step, count in [(97, then), (99, now)])
    (kill,) = found(written(*samples, measured, sample(100, kills=1), succeeded=False))
    assert (kill["cause"], kill["pid"]) == ("worker_killed", pid)
    assert kill["message"].startswith("A worker (pid 7) of the DataLoader at " if pid else "A child process was killed")


@pytest.mark.parametrize(("pid", "line"), [(7, 3), (8, 3), (21, 4)])
def test_a_killed_worker_has_its_own_loaders_line(written, pid, line):
    loaders = (ChildSample(START + 99 * SECOND, group, owner, 2, group, GIB, GIB) for group, owner in [(7, 3), (20, 4)])
    error = HostError(START + STEPS * SECOND, HostFailure.WORKER_KILLED.value, pid)
    (kill,) = found(written(sample(0), *loaders, sample(100, kills=1), error, succeeded=False))
    assert f":{line} was killed" in kill["message"]


@pytest.mark.parametrize(("succeeded", "causes"), [(False, ["shared_full"]), (True, [])])
def test_a_full_dev_shm_with_no_error(written, succeeded, causes):
    session = written(sample(0, shared=64 * MIB, shared_limit=64 * MIB, children=GIB), succeeded=succeeded)
    assert [each["cause"] for each in found(session)] == causes


@pytest.mark.parametrize(
    ("figures", "words"),
    [
        ({"children": GIB}, None),
        ({"children": 4 * GIB}, "host memory is short (only 3 GiB of 8 GiB was free)"),
        ({"free": GIB}, "host memory is short (only 1 GiB of 8 GiB was free)"),
        ({"shared": 3 * GIB}, "/dev/shm is short (75% of its 4 GiB was in use)"),
    ],
)
def test_whether_more_workers_would_fit(written, figures, words):
    assert why_memory_is_short(written(sample(0, **figures))._run.traces[0]) == words


def test_the_table_the_report_and_a_file_with_no_samples(written):
    session = written(sample(0), sample(1, GIB, children=GIB, mapped=GIB), sample(2, kills=2))
    assert session.host(start=START + SECOND, end=START + SECOND).to_pylist() == [
        {"rank": 0, "time": START + SECOND, "resident": 2 * GIB, "children": GIB, "total": 3 * GIB, "shared": GIB}
        | {"shared_limit": 4 * GIB, "pinned": 0, "free": 5 * GIB, "limit": LIMIT}
    ]
    (entry,) = session.report()["host"]
    assert [entry[key] for key in ("peak_total", "least_free", "oom_kills", "limit_source")] == [
        3 * GIB,
        5 * GIB,
        2,
        "cgroup",
    ]
    old = written()
    assert (old.report()["host"], len(old.host()), "host_resident" in old.metrics()) == ([], 0, False)
