"""Real models run out of memory on PyTorch's own GPU allocator, and then run again with the first fix."""

from importlib.metadata import version

import pytest
from packaging.version import Version
from truth import MIB

import gpuviz
from gpuviz.analysis.attribution import roles
from gpuviz.analysis.prediction.predicting import baseline_of
from gpuviz.analysis.prediction.recorded.parameters import LayerSize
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


def test_a_teachers_pass_promises_nothing_about_the_student(fake_gpus):
    oom = fake_gpus.call(follow, "distillation", 0.25)[1]
    assert not oom["fixes"] and any("another model has not run yet" in note for note in oom["notes"])


def test_a_smaller_batch_is_predicted_closely_from_a_refusal_in_the_losss_backward_pass(fake_gpus):
    _, oom, again = fake_gpus.call(follow, "language", 0.98)
    fix = oom["fixes"][0]
    assert (fix["batch"], fix["accumulate"], oom["needs_is_floor"]) == (12, 2, False)
    assert fix["peak_allocated"] == pytest.approx(again["peak_allocated"], rel=0.02)
    assert fix["high"] < 1.05 * fix["peak_allocated"]


@pytest.mark.release
def test_a_fused_optimizer_and_a_smaller_batch_come_before_an_8_bit_one(fake_gpus):
    _, oom, again = fake_gpus.call(follow, "encoder", 0.56, 512)
    assert "a fused optimizer" in oom["fixes"][0]["change"] and not again["ooms"]


def saved_by_stages(width, depth, stride):
    """The sizes of a stage of convolutions and of the one before it, and the bytes that each saves for backward."""
    import torch

    def stage(inputs, width, depth, stride):
        first = torch.nn.Conv2d(inputs, width, 3, stride, 1)
        layers = [first, *(torch.nn.Conv2d(width, width, 3, 1, 1) for _ in range(depth - 1))]
        return torch.nn.Sequential(*(each for layer in layers for each in (layer, torch.nn.ReLU())))

    x, found = torch.ones(1, 32, 32, 32), []
    for layers in (stage(32, 32, 4, 1), stage(32, width, depth, stride)):
        outputs = []
        for layer in layers[1::2]:
            layer.register_forward_hook(lambda _, __, output, outputs=outputs: outputs.append(output.nbytes))
        x, parameters = layers(x), list(layers.parameters())
        found.append(((sum(each.nbytes for each in parameters), len(parameters), x.shape[1]), sum(outputs)))
    return found


@pytest.mark.parametrize(("width", "depth", "stride"), [(32, 12, 1), (64, 4, 2), (16, 4, 1)])
def test_a_later_stages_real_activations_are_in_the_range_for_its_depth_and_width(cpu, width, depth, stride):
    (earlier, saved_earlier), (later, saved_later) = cpu.call(saved_by_stages, width, depth, stride)
    least, most = LayerSize(*later).activations_over(LayerSize(*earlier))
    assert least <= saved_later / saved_earlier <= most


def workspaces_in(workload):
    """Those that stay. From torch 2.15 there are none."""
    blocks = workload.blocks[workload.live_at(workload.last_position + 1)]
    return blocks["requested"][blocks["role"] == roles.WORKSPACE].sum()


def test_a_first_step_is_finished_with_the_backward_passes_own_workspace(cuda):
    assert not cuda.call(follow, "language", 0.6, 128)[2]["ooms"]
    whole, refused = (gpuviz.open(cuda.folder / f"language-{number}.gpuviz") for number in range(2))
    true, drafted = (workspaces_in(baseline_of(run_of(each).traces[0], 0).workload) for each in (whole, refused))
    assert (true > 32 * MIB) == (Version(version("torch")) < Version("2.15"))
    assert drafted == pytest.approx(true, abs=MIB)
    assert any("longer inputs" in note for note in refused.report()["findings"][0]["notes"])
