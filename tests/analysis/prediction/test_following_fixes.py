"""Real models run out of memory on PyTorch's own GPU allocator, and then run again with the first fix."""

from importlib.metadata import version

import pytest
from packaging.version import Version
from truth import MIB

import gpuviz
from gpuviz.analysis.attribution import roles
from gpuviz.analysis.prediction.step.baseline import baseline_of
from gpuviz.api import run_of


def follow(job, share, width=256):
    import predictions

    return predictions.follow_the_first_fix(predictions.Runs(".", job, width), share)


# The job, and the share of its need that it is given.
REFUSALS = {
    "before a head that is tied to the embeddings": ("translation", 0.8),
    "before a decoder whose input is shorter": ("translation", 0.35),
    "in the model's second call": ("two views", 0.75),
    "in a student, after its larger teacher": ("distillation", 0.6),
}


@pytest.mark.parametrize("where", REFUSALS)
def test_a_first_step_has_a_floor_and_a_fix_that_holds(fake_gpus, where):
    truth, oom, again = fake_gpus.call(follow, *REFUSALS[where])
    # A decoder that has not begun is left out of the floor, since its input may be short. It is a third of this job.
    assert oom["needs_is_floor"] and (0.65 if "decoder" in where else 0.92) * truth <= oom["needs"] <= 1.02 * truth
    fix = oom["fixes"][0]
    assert not again["ooms"] and fix["low"] <= again["peak_allocated"] <= fix["high"] and "no_grad" not in fix["change"]


def test_a_student_that_has_not_run_is_counted_in_its_teachers_pass(fake_gpus):
    _, oom, again = fake_gpus.call(follow, "distillation", 0.45)
    assert (oom["basis"], oom["fixes"][0]["verdict"], again["ooms"]) == ("estimate", "should fit", 0)
    assert any("gpuviz measure -- python" in note for note in oom["notes"])


def test_a_smaller_batch_is_predicted_closely_from_a_refusal_in_the_losss_backward_pass(fake_gpus):
    _, oom, again = fake_gpus.call(follow, "language", 0.98)
    fix = oom["fixes"][0]
    assert (fix["batch_scale"], fix["accumulate"], oom["basis"], fix["verdict"]) == (0.5, 2, "earlier_step", "fits")
    assert fix["peak_allocated"] == pytest.approx(again["peak_allocated"], rel=0.02)
    assert fix["high"] < 1.05 * fix["peak_allocated"]


@pytest.mark.release
def test_a_fused_optimizer_and_a_smaller_batch_come_before_an_8_bit_one(fake_gpus):
    _, oom, again = fake_gpus.call(follow, "encoder", 0.56, 512)
    assert "a fused optimizer" in oom["fixes"][0]["change"] and not again["ooms"]


def workspaces_in(workload):
    """Those that stay. From torch 2.15 there are none."""
    blocks = workload.blocks[workload.live_at(len(workload.blocks))]
    return blocks["requested"][blocks["role"] == roles.WORKSPACE].sum()


def test_a_first_step_is_finished_with_the_backward_passes_own_workspace(cuda):
    assert not cuda.call(follow, "language", 0.6, 128)[2]["ooms"]
    whole, refused = (gpuviz.open(cuda.folder / f"language-{number}.gpuviz") for number in range(2))
    true, drafted = (workspaces_in(baseline_of(run_of(each).traces[0], 0).likely) for each in (whole, refused))
    assert (true > 32 * MIB) == (Version(version("torch")) < Version("2.15"))
    assert drafted == pytest.approx(true, abs=MIB)
