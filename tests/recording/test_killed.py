"""What a dead or stuck process leaves behind."""

import ctypes
import time

import pytest
from processes import wait_until
from truth import MIB, empty

import gpuviz
from gpuviz.capture.outcome import ending_with


def allocate_and_stall(holding_the_gil):
    session = gpuviz.record("job.gpuviz")
    kept = [empty(MIB)]
    session.report()
    print("ready", flush=True)
    kept.append(empty(19 * MIB + 1))
    (ctypes.PyDLL if holding_the_gil else ctypes.CDLL)(None).sleep(100)


@pytest.mark.parametrize("holding_the_gil", [False, True])
def test_a_stuck_then_killed_process_has_reported(fake_gpus, holding_the_gil):
    with fake_gpus.start_call(allocate_and_stall, holding_the_gil) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            follower = gpuviz.open(fake_gpus.folder / "job.gpuviz", follow=True)
            wait_until(lambda: len(follower.allocations()) == 2)
            seen = follower.report()["processes"][0]["end"]
            wait_until(lambda: follower.report()["processes"][0]["end"] > seen)  # a heartbeat
        finally:
            process.kill()
    session = gpuviz.open(fake_gpus.folder / "job.gpuviz")
    last = session.allocations().to_pylist()[-1]
    assert last["size"] == 20 * MIB and "in allocate_and_stall" in last["stack"]
    assert not session.report()["processes"][0]["finished"]


def stall_and_recover():
    from truth import assert_exact

    with gpuviz.record("job.gpuviz") as session:
        kept = [empty(MIB)]
        follower = gpuviz.open("job.gpuviz", follow=True)
        session.report()
        kept.append(empty(2 * MIB))
        ctypes.PyDLL(None).sleep(2)
        follower.report()
        kept.append(empty(3 * MIB))
    assert b"PEND" in session.path.read_bytes()
    assert_exact(follower.report())
    return [len(reader.allocations()) for reader in (session, follower, gpuviz.open("job.gpuviz"))]


def test_spilled_events_are_not_counted_twice(fake_gpus):
    assert fake_gpus.call(stall_and_recover) == [3, 3, 3]


def get_stuck_while_catching_up(method):
    """Python recovers from a stall, calls that method of the writer once, and is then stuck for good."""
    from gpuviz.capture import controller
    from gpuviz.session.file import writer

    def stick(*arguments):
        original(*arguments)
        print("stuck", flush=True)
        time.sleep(100)

    writer.CHUNK_EVENTS, original = 300, getattr(writer.Writer, method)
    session = gpuviz.record("job.gpuviz")
    kept = [empty(512)]
    session.report()
    with controller._current.working:
        kept += [empty(512) for _ in range(999)]
        wait_until(lambda: len(gpuviz.open("job.gpuviz").allocations()) == len(kept))
        setattr(writer.Writer, method, stick)
    time.sleep(100)


@pytest.mark.parametrize("method", ["events", "end_chunk_if_full"])
def test_a_partly_written_backlog_keeps_the_rest_of_its_spill(fake_gpus, method):
    with fake_gpus.start_call(get_stuck_while_catching_up, method) as process:
        try:
            assert process.stdout.readline() == "stuck\n"
            wait_until(lambda: len(gpuviz.open(fake_gpus.folder / "job.gpuviz").allocations()) == 1000)
        finally:
            process.kill()
    blocks = gpuviz.open(fake_gpus.folder / "job.gpuviz").allocations()
    assert len(set(blocks["address"].to_pylist())) == len(blocks) == 1000


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (None, (True, None)),
        (SystemExit(0), (True, None)),
        (SystemExit(3), (False, "SystemExit: 3")),
        (ValueError("bad sample\nat row 7"), (False, "ValueError: bad sample")),
        (SyntaxError("no colon", ("a.py", 1, 1, "if x")), (False, "SyntaxError: no colon")),
    ],
)
def test_the_ending_names_the_error(error, expected):
    assert ending_with(error) == expected
