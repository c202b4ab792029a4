"""A loop inside one pass is no leak, and a loop of passes leaks at its exact rate. Both also hold in a snapshot."""

import contextlib
import functools

import pytest
from truth import MIB

import gpuviz


def block(torch):
    return torch.empty(2 * MIB, dtype=torch.uint8, device="cuda")


def looping_model(torch, *, begins_with_the_loop=False, ending=lambda: None):
    class Part(torch.nn.Module):
        def forward(self):
            scratch = block(torch)  # noqa: F841
            return block(torch)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.part = Part()

        def forward(self):
            results = [] if begins_with_the_loop else [block(torch)]
            for _ in range(12):
                results.append(self.part())  # noqa: PERF401
            ending()
            return results

    return Model()


def run_out(torch):
    torch.empty(1 << 40, dtype=torch.uint8, device="cuda")


def images(torch):
    looping_model(torch, ending=lambda: run_out(torch))()


def time_steps(torch):
    looping_model(torch, begins_with_the_loop=True, ending=lambda: run_out(torch))()


def images_of_a_few_batches(torch):
    batches = iter(range(3))
    model = looping_model(torch, ending=lambda: next(batches) == 2 and run_out(torch))
    for _ in range(3):
        batch = block(torch)  # noqa: F841
        model()


def layers(torch):
    pairs = ((torch.nn.Linear(64, 64, bias=False, device="cuda"), torch.nn.ReLU()) for _ in range(12))
    model = torch.nn.Sequential(*(layer for pair in pairs for layer in pair))
    output = model(torch.empty(8192, 64, device="cuda"))  # noqa: F841
    run_out(torch)


def time_steps_of_the_first_pass(torch):
    time_steps_of_a_later_pass(torch, failing_step=0)


def time_steps_of_a_later_pass(torch, failing_step=1):
    cell = torch.nn.Linear(64, 64, bias=False, device="cuda")
    optimizer = torch.optim.SGD(cell.parameters(), 0.1)
    for step in range(2):
        state = torch.empty(8192, 64, device="cuda")
        for _ in range(12):
            state = cell(state)
            state = state.tanh()
        if step == failing_step:
            run_out(torch)
        state.sum().backward()
        optimizer.step()


def keep_in_training(torch):
    weight, kept = torch.empty(8, device="cuda", requires_grad=True), []
    optimizer = torch.optim.SGD([weight], 0.1)
    for _ in range(25):
        (weight * 2).sum().backward()
        kept.append(block(torch))
        optimizer.step()
    return kept


def keep_beside_a_block_that_is_replaced(torch):
    kept = []
    for _ in range(25):
        kept, latest = [*kept, block(torch)], block(torch)
        gpuviz.step()
    return kept, latest


def keep_one_result_of_each_call(torch):
    model, kept = looping_model(torch), []
    for _ in range(25):
        batch = block(torch)  # noqa: F841
        kept.append(model()[-1])
    return kept


def keep_by_concatenation(torch):
    kept = block(torch)
    for _ in range(7):
        gpuviz.step()
        kept = torch.cat([kept, block(torch)])
    gpuviz.step()
    return kept


def leaks_of(names, kind):
    import torch

    found = {}
    for name in names:
        with contextlib.ExitStack() as stack:
            stack.enter_context(contextlib.suppress(torch.OutOfMemoryError))
            if kind == "snapshot":
                torch.cuda.memory._record_memory_history(stacks="python", clear_history=True)
                stack.callback(functools.partial(torch.cuda.memory._dump_snapshot, name))
            else:
                stack.enter_context(gpuviz.record(name))
            kept = globals()[name](torch)
        findings, kept = gpuviz.open(name).report()["findings"], None  # noqa: F841
        found[name] = [finding["message"] if finding["kind"] == "leak" else finding["kind"] for finding in findings]
    return found


@pytest.mark.parametrize("kind", ["recording", "snapshot"])
def test_a_loop_inside_a_pass_that_ran_out_is_no_leak(fake_gpus, kind):
    names = ["images", "time_steps", "images_of_a_few_batches", "layers", "time_steps_of_a_later_pass"]
    names += ["time_steps_of_the_first_pass"] if kind == "recording" else []  # A snapshot shows no optimizer yet.
    assert fake_gpus.call(leaks_of, names, kind) == {name: ["oom"] for name in names}


@pytest.mark.parametrize("kind", ["recording", "snapshot"])
def test_a_leak_has_its_exact_rate_and_as_many_steps_as_blocks(fake_gpus, kind):
    paces = {"keep_in_training": "a step, 50 MiB after 25 steps", "keep_one_result_of_each_call": "a step"}
    if kind == "recording":
        paces["keep_beside_a_block_that_is_replaced"] = "a step, 52 MiB after 25 steps"
        paces["keep_by_concatenation"] = "a step, 16 MiB after 8 steps"
    for name, (message,) in fake_gpus.call(leaks_of, list(paces), kind).items():
        assert f"leaks 2 MiB {paces[name]}" in message, name
