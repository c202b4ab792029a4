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


def checkpoint_layers_with_two_results():
    import functools

    import torch
    from torch.utils.checkpoint import checkpoint

    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.edges, self.nodes = (torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.GELU()) for _ in range(2))

        def forward(self, edges, nodes):
            return edges + self.edges(edges), nodes + self.nodes(nodes)

    class Model(torch.nn.ModuleList):
        def forward(self, *state):
            for layer in self:
                state = layer(*state)
            return state[0].sum() + state[1].sum()

    for name in ("plain", "checkpointed"):
        with gpuviz.record(f"{name}.gpuviz"):
            model = Model(Layer() for _ in range(12)).cuda()
            for layer in model if name == "checkpointed" else ():
                layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
            for _ in range(2):
                model(*(torch.empty(rows, 256, device="cuda") for rows in (60_000, 10_000))).backward()


def test_a_checkpointed_layer_keeps_each_result_that_it_passes_on(fake_gpus):
    fake_gpus.call(checkpoint_layers_with_two_results)
    plain, checkpointed = (gpuviz.open(fake_gpus.folder / f"{name}.gpuviz") for name in ("plain", "checkpointed"))
    true = checkpointed.report()["devices"][0]["peak_allocated"]
    assert plain.what_if(checkpoint="*")["peak_allocated"] == pytest.approx(true, rel=0.05)


def run_out_before_a_decoder(limit):
    import contextlib

    import models
    import predictions
    import torch

    class Speech(models.Language):
        def __init__(self):
            super().__init__(128)
            self.encoder = torch.nn.Sequential(*(models.Block(128, 4) for _ in range(6)))

        def forward(self, frames, tokens):
            heard = self.encoder(frames).mean(1, keepdim=True)
            return self.head(self.blocks(self.embedding(tokens) + heard))

    with predictions.limited_to(limit), contextlib.suppress(torch.OutOfMemoryError), gpuviz.record() as session:
        optimizer = torch.optim.AdamW((model := Speech().cuda()).parameters())
        for _ in range(2):
            tokens = torch.zeros(16, 40, dtype=torch.long, device="cuda")
            logits = model(torch.empty(16, 1500, 128, device="cuda"), tokens)
            torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten()).backward()
            optimizer.step()
    return session.what_if(batch_scale=1)["peak_allocated"]


def test_a_decoder_that_has_not_run_is_sized_by_its_own_tokens(fake_gpus):
    true = fake_gpus.call(run_out_before_a_decoder, None)
    assert fake_gpus.call(run_out_before_a_decoder, true // 2) == pytest.approx(true, rel=0.1)
