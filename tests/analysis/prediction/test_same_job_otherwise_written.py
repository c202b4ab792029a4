"""The answer to an OOM does not depend on how the job names, wraps or nests its modules, or lays out its batch."""

import random

import pytest
from truth import MIB

import gpuviz

BATCH, LENGTH, WIDTH, WORDS, LAYERS = 16, 200, 256, 5003, 6
# Names that a rule might be tempted to trust.
NAMES = ["layers", "blocks", "h", "lm_head", "embed_tokens", "decoder", "encoder", "lora_A", "cache", "Net", "x", "fc"]


def build(choose):
    """The same computation each time. With no `choose`, it is written plainly."""
    import torch
    from gpt import Block
    from torch import nn

    class Chain(nn.Module):
        def __init__(self, *parts):
            super().__init__()
            names = choose.sample(NAMES, len(parts)) if choose else [f"part{n}" for n in range(len(parts))]
            for name, part in zip(names, parts, strict=True):
                self.add_module(name, part)

        def forward(self, x):
            for child in self.children():
                for part in child if isinstance(child, nn.ModuleList) else [child]:
                    x = part(x)
            return x

    def wrapped(module):
        for _ in range(choose.randrange(3) if choose else 0):
            module = choose.choice([Chain, nn.Sequential])(module)
        return module

    with torch.device("cuda"):
        table, layers = nn.Embedding(WORDS, WIDTH), [Block(WIDTH, 4) for _ in range(LAYERS)]
        stacks = [Chain(*layers), nn.Sequential(*layers), Chain(nn.ModuleList(layers))]
        stack = choose.choice(stacks) if choose else stacks[1]
        del stacks
        return wrapped(Chain(wrapped(table), wrapped(stack), wrapped(nn.Linear(WIDTH, WORDS))))


def run_out(seed, limit):
    import torch

    choose = None if seed is None else random.Random(seed)
    torch.cuda.set_per_process_memory_fraction(limit * MIB / torch.cuda.mem_get_info()[1])
    has_loader, is_time_first = (choose.random() < 0.5, choose.random() < 0.5) if choose else (True, False)
    data = torch.zeros(3 * BATCH, LENGTH, dtype=torch.long)
    with pytest.raises(torch.OutOfMemoryError), gpuviz.record() as session:
        model = build(choose)
        optimizer = torch.optim.AdamW(model.parameters())
        if is_time_first:
            model.register_forward_pre_hook(lambda _, inputs: inputs[0].T)
        for rows in torch.utils.data.DataLoader(data, BATCH) if has_loader else data.split(BATCH):
            tokens = rows.cuda()
            logits = model(tokens.T if is_time_first else tokens)
            torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten()).backward()
            optimizer.step()
            optimizer.zero_grad()
    try:
        at_four = session.what_if(batch=4)["peak_allocated"]
    except gpuviz.GpuvizError as error:
        at_four = str(error)
    return has_loader, at_four, session.report()["findings"][0]


def dividing_evenly(oom):
    """Any other batch can be advised only where the job's own is known."""
    return [fix for fix in oom["fixes"] if (1 / (fix["batch_scale"] or 1)).is_integer()][:2]


@pytest.mark.parametrize("limit", [290, pytest.param(480, marks=pytest.mark.slow)])
def test_each_way_of_writing_it_gets_the_same_answer_or_a_refusal(fake_gpus, limit):
    _, at_four, plain = fake_gpus.call(run_out, None, limit)
    assert plain["basis"] == "estimate" and plain["fixes"][0]["batch"] == BATCH * plain["fixes"][0]["batch_scale"]
    for seed in range(limit, limit + 5):
        has_loader, answer, oom = fake_gpus.call(run_out, seed, limit)
        assert oom["needs"] == pytest.approx(plain["needs"], rel=0.01), seed
        for fix, expected in zip(dividing_evenly(oom), dividing_evenly(plain), strict=True):
            assert (fix["kind"], fix["batch_scale"]) == (expected["kind"], expected["batch_scale"]), seed
            assert fix["peak_allocated"] == pytest.approx(expected["peak_allocated"], rel=0.02), seed
            assert fix["batch"] == (expected["batch"] if has_loader else None), seed
        assert (
            answer == pytest.approx(at_four, rel=0.01) if has_loader else "job's own batch size is not known" in answer
        ), seed
