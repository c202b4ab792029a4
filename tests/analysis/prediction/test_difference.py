"""After good steps, gpuviz says what was different about the one that ran out."""

import pytest
from truth import MIB, empty, next_line
from varying_jobs import Job

import gpuviz
from gpuviz.analysis.prediction.advice.difference import what_changed
from gpuviz.analysis.prediction.step.baseline import baseline_of
from gpuviz.session.run import Run


def a_long_sample(job):
    for length in [300, 350, 400] * 3 + [8000]:
        job.step(length)


def a_larger_batch(job):
    for batch in (4, 4, 4, 64):
        job.step(1500, batch)


def train_and_evaluate(job, kept_mib, length=100):
    for _ in range(3):
        job.step(2000)
    with job.torch.no_grad():
        job.model.eval()
        job.call(length)
        job.line = next_line()
        job.kept = job.torch.empty(kept_mib * MIB, dtype=job.torch.uint8, device="cuda")
    job.model.train()
    job.step(2000)


def an_evaluation_that_keeps(job):
    train_and_evaluate(job, 600)


def a_first_evaluation(job):
    train_and_evaluate(job, 0, 9000)


def left_in_eval_mode(job):
    for step in range(4):
        job.model.train(step < 3)
        job.kept = empty(600 * MIB * (step == 3))
        job.step(2000)


def a_teacher_in_every_step(job):
    teacher = Job()
    for step in range(4):
        with job.torch.no_grad():
            teacher.call(100)
        job.kept = empty(600 * MIB * (step == 3))
        job.step(2000)


def the_first_step(job):
    job.step(8000)


def run_out(name):
    job = Job()
    with pytest.raises(job.torch.OutOfMemoryError), gpuviz.record("job.gpuviz") as session:
        globals()[name](job)
    return what_changed(baseline_of(Run.open(session.path).traces[0], 0)), vars(job).get("line")


EXPECTED = {
    "a_long_sample": ["This input has 8,000 tokens, and none before had more than 400."],
    "a_larger_batch": ["This input (int64 [64, 1500]) has 64 along dimension 0, and none before had more than 4."],
    "an_evaluation_that_keeps": [
        "An evaluation had just run, and left 600 MiB, most of it allocated at test_difference.py:{line}."
    ],
    "a_first_evaluation": ["This is the first evaluation, and the training steps before it fitted."],
    "left_in_eval_mode": ["The model is in eval mode, and it was in training mode in every step before."],
    "a_teacher_in_every_step": [],
    "the_first_step": [],
}


@pytest.mark.parametrize("name", EXPECTED)
def test_what_was_different(fake_gpus, name):
    said, line = fake_gpus.call(run_out, name)
    assert said == [each.format(line=line) for each in EXPECTED[name]]
