"""How the files in a folder are sorted into jobs and attempts."""

import pytest
import traces
from traces import START

import gpuviz
from gpuviz.analysis.report.restarts import earlier_attempts
from gpuviz.session.file.writer import Writer
from gpuviz.session.run import Run
from gpuviz.session.tables.facts import info_rows
from gpuviz.units import SECOND


@pytest.fixture
def record(tmp_path):
    """A file's name is its job's letter and its rank. Times are in seconds."""

    def record(name, start, end, facts=(), killed=False, **header):
        header = {"rank": int(name[1:]), "world_size": 2, "job": "none", "family": name, "pid": name, **header}
        writer = Writer(tmp_path / f"{name}.gpuviz", traces.header(time=START + start * SECOND, **header))
        writer.notes(info_rows(**{"succeeded": not killed, **dict(facts)}))
        writer.close_like(START + end * SECOND, not killed, None, 0)

    return record


def found(folder):
    """The job that is shown, its earlier attempts, and the other jobs."""
    run = Run.open(folder)
    groups = [run.traces], run.earlier_attempts, [job.traces for job in run.other_jobs]
    return tuple(" ".join("".join(trace.path.stem for trace in each) for each in group) for group in groups)


def test_ranks_that_no_launcher_named_are_joined_by_their_store(tmp_path, record):
    for name, start, port in [("a0", 0, 1), ("b1", 1, 2), ("b0", 2, 2), ("a1", 3, 1)]:
        facts = {"rank": int(name[1]), "rendezvous": f"h:{port}"}
        record(name, start, 50, facts, rank=None, job=name, world_size=1)
    assert found(tmp_path) == ("b0b1", "", "a0a1")
    copy = gpuviz.open(tmp_path).export(tmp_path / "copy/job.gpuviz", redact=True)
    assert len(gpuviz.open(copy).report()["processes"]) == 2


@pytest.mark.parametrize("other", ["h:2", "g:1"])
def test_two_jobs_at_once_with_one_name_stay_apart(tmp_path, record, other):
    for name, start, where in [("a0", 0, "h:1"), ("b1", 1, other), ("b0", 2, other), ("a1", 3, "h:1")]:
        record(name, start, 50, rendezvous=where)
    assert found(tmp_path) == ("b0b1", "", "a0a1")


@pytest.mark.parametrize(
    ("second", "is_one_job"),
    [({"rendezvous": "10.0.0.1:1"}, True), ({}, True), ({"rendezvous": "head:2"}, False), ({"world_size": 4}, False)],
)
def test_hosts_may_know_the_store_by_different_names(tmp_path, record, second, is_one_job):
    record("a0", 0, 50, rendezvous="head:1")
    record("a1", 1, 50, **second)
    assert found(tmp_path) == (("a0a1", "", "") if is_one_job else ("a1", "", "a0"))


@pytest.mark.parametrize(("again", "attempt"), [(100, 0), (6, 1), (100, 1)])
def test_a_rank_that_left_no_file_is_not_taken_from_the_next_start(tmp_path, record, again, attempt):
    record("a0", 0, 5, killed=True)
    record("b1", again, 150, attempt=attempt)
    record("b0", again + 1, 150, attempt=attempt)
    assert found(tmp_path) == (("b0b1", "a0", "") if attempt else ("b0b1", "", "a0"))


@pytest.mark.parametrize("first_release", [True, False])
def test_hosts_differ_in_their_count_of_restarts(tmp_path, record, first_release):
    for start, (letter, counts) in enumerate({"a": (0, 0), "b": (0, 1), "c": (1, 1), "d": (2, 1)}.items()):
        for rank, count in enumerate(counts):
            more = {} if first_release else {"rendezvous": "h:1", "agent": f"agent{rank}"}
            record(f"{letter}{rank}", 10 * start + rank, 10 * start + 9, killed=letter != "d", attempt=count, **more)
    assert found(tmp_path) == ("d0d1", "a0a1 b0b1 c0c1", "")
    assert [each["attempt"] for each in earlier_attempts(Run.open(tmp_path))] == [0, 1, 1]


@pytest.mark.parametrize(("agent", "killed"), [("same", True), ("same", False), ("another", True)])
def test_a_restart_that_admits_a_host_is_not_counted(tmp_path, record, agent, killed):
    record("a0", 0, 9, killed=killed, world_size=1, agent="same")
    record("b0", 10, 20, agent=agent)
    record("b1", 10, 20, agent="new")
    assert found(tmp_path) == (("b0b1", "a0", "") if agent == "same" and killed else ("b0b1", "", "a0"))


def test_a_restart_does_not_hide_another_job_that_has_no_name(tmp_path, record):
    record("a0", 0, 9, killed=True, agent="mine")
    record("x0", 5, 30, agent="theirs", rendezvous="h:2")
    record("b0", 10, 20, agent="mine", attempt=1)
    assert found(tmp_path) == ("b0", "a0", "x0")


def test_a_follower_joins_ranks_once_they_have_met(tmp_path):
    headers = (traces.header(rank=None, job=name, family=name) for name in "ab")
    writers = [Writer(tmp_path / f"{header['job']}.gpuviz", header) for header in headers]
    run = Run.open(tmp_path, follow=True)
    assert (len(run.traces), len(run.other_jobs)) == (1, 1)
    for rank, writer in enumerate(writers):
        writer.notes(info_rows(rendezvous="h:1", rank=rank))
        writer.close(START + SECOND)
    assert run.refresh() and ([trace.rank for trace in run.traces], run.other_jobs) == ([0, 1], [])
