"""A job whose inputs grow is warned before it runs out, and a job that is safe is not."""

import pytest
from varying_jobs import Job

import gpuviz


def warnings_of(session):
    return [each for each in session.report()["findings"] if each["kind"] == "near_limit"]


def grow_until_it_fails(takes_ids):
    job, length, warnings = Job(takes_ids=takes_ids), 1000, []
    with gpuviz.record("job.gpuviz") as session:
        while job.fits(length):
            warnings += [(length, each) for each in warnings_of(session)]
            length += 100
    return length, warnings


@pytest.mark.parametrize(("takes_ids", "unit"), [(True, "tokens"), (False, "along dimension 1")])
def test_the_warning_comes_first_and_names_the_true_limit(cuda, takes_ids, unit):
    failed_at, warnings = cuda.call(grow_until_it_fails, takes_ids)
    assert [length for length, _ in warnings[-2:]] == [failed_at - 200, failed_at - 100]
    assert warnings[0][0] > failed_at / 1.5
    for length, warning in warnings:
        assert warning["input_limit"] == pytest.approx(failed_at, rel=0.1)
        assert (warning["largest_input"], warning["unit"], warning["severity"]) == (length, unit, "problem")
        assert warning["message"].startswith(f"Inputs over about {warning['input_limit']:,} {unit} will not fit;")
        assert warning["site"]["function"] == "call"
        assert 0 < warning["bytes"] < warning["limit"]


LONG = 2200
SHAPES = {
    "random": [(n, 4) for n in (900, 1700, 600, LONG, 1200, 800, 1900, 700)],
    "short last batches": [(n, 4) for n in (900, 1700, 600)] + [(LONG + 100, 1), (LONG, 4), (800, 4), (700, 2)],
    "room": [(n, 4) for n in range(500, 1700, 100)],
    "steady": [(LONG, 4)] * 6 + [(LONG, 3), (LONG, 4), (LONG, 1)],
    "truncated": [(n, 4) for n in (900, LONG, 600, LONG, 1200, 800, LONG, 700)],
}


def run_each():
    found = {}
    for name, shapes in SHAPES.items():
        job = Job()
        job.torch.cuda.empty_cache()
        with gpuviz.record(f"{name}.gpuviz") as session:
            for shape in shapes:
                job.step(*shape)
        found[name] = [[each["largest_input"], each["severity"]] for each in warnings_of(session)]
    return found


def test_only_inputs_that_may_outgrow_the_room_are_warned_of(fake_gpus):
    warned = {name: [[LONG, "hint"]] for name in ("random", "short last batches")}
    assert fake_gpus.call(run_each) == {name: [] for name in SHAPES} | warned
    for name, kinds, status in [("random", "near_limit", 1), ("random", "problems", 0), ("room", "near_limit", 0)]:
        fake_gpus.run("-m", "gpuviz", "report", f"{name}.gpuviz", "--fail-on", kinds, status=status)


def train_while_nearly_full():
    job = Job()
    job.kept = job.torch.empty(900 << 20, dtype=job.torch.uint8, device="cuda")
    with gpuviz.record() as session:
        for length in range(10, 50, 4):
            job.step(length)
    return warnings_of(session)


def test_a_full_gpu_whose_peak_does_not_follow_the_input_gets_no_warning(fake_gpus):
    assert fake_gpus.call(train_while_nearly_full) == []
