"""Each call of a model from outside any other is one row, with its inputs and its caller's modes."""

import contextlib

import pytest
from recorded_facts import calls_of, notes_of

import gpuviz
from gpuviz.session.tables.rows import Oom
from gpuviz.session.tables.step_rows import Call


def call_in_loops(device):
    import torch

    class Detector(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 4)

        def forward(self, images, extra, *, mask, name):
            return [self.layer(image * 2) for image in images]

    model, loss = Detector().to(device), torch.nn.MSELoss()
    images = [torch.ones(3, 4, device=device), torch.ones(5, 4, device=device)]
    extra, mask = {"ids": torch.ones(2, dtype=torch.int64), "n": 3}, torch.tensor(True)
    with gpuviz.record() as session:
        for _ in range(3):
            torch.empty(12345, dtype=torch.uint8, device=device)
            outputs = model(images, extra, mask=mask, name="x")
        torch.nn.Identity()(images[0])
        loss(outputs[0], images[0]).backward()
    blocks = session.allocations()
    times = blocks["allocated_at"].cast("int64").fill_null(0).to_pylist()
    return calls_of(session), sorted(zip(times, blocks["requested"].to_pylist(), strict=True))


def test_calls_from_one_line_are_apart_and_a_loop_inside_one_is_not(computing):
    calls, blocks = computing.call(call_in_loops, computing.device)
    calls = [Call(*call) for call in calls]
    assert [call.module for call in calls] == ["Detector"] * 3 + ["MSELoss"]
    assert calls[0].inputs == [["float32", [3, 4]], ["float32", [5, 4]], ["int64", [2]], ["bool", []]]
    assert [call.elements for call in calls] == [35, 35, 35, 24]
    before = [index for index, (_, size) in enumerate(blocks) if size == 12345]
    for call, index in zip(calls[:3], before, strict=True):
        assert blocks[index][0] < call.time <= blocks[index + 1][0]


def call_in_each_mode(device):
    import torch
    from torch.utils.checkpoint import checkpoint

    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x * 2

        @staticmethod
        def backward(context, gradient):
            return gradient * 2

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.casts = torch.nn.Linear(4, 4), False

        def forward(self, x):
            x = Doubled.apply(x)
            with torch.autocast(device, torch.bfloat16) if self.casts else contextlib.nullcontext():
                return checkpoint(self.layer, x, use_reentrant=True)

    model, x = Net().to(device), torch.ones(2, 4, device=device, requires_grad=True)
    with gpuviz.record() as session:
        model(x).sum().backward()
        with torch.no_grad():
            model(x)
        with torch.inference_mode():
            model.eval()(x)
        with torch.autocast(device, torch.bfloat16):
            model.train()(x)
        checkpoint(model, x, use_reentrant=True).sum().backward()
        model.casts = True
        model(x)
    return [(call.grad, call.autocast, call.training) for call in calls_of(session)]


def test_modes_are_the_callers(computing):
    modes = computing.call(call_in_each_mode, computing.device)
    assert modes == [[1, 0, 1], [0, 0, 1], [0, 0, 0], [1, 16, 1], [None, 0, 1], [1, 16, 1]]


def call_compiled():
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU())
    compiled, x = torch.compile(model, backend="aot_eager", fullgraph=True), torch.ones(2, 4)
    with gpuviz.record() as session:
        for _ in range(2):
            compiled(x).sum().backward()
        with torch.no_grad():
            compiled.eval()(x)
        torch.compile(lambda: model(x), backend="eager")()  # The model is inlined, so it is never called.
    return [call[1:] for call in calls_of(session)]


@pytest.mark.slow
def test_a_compiled_model(cpu):
    form = "OptimizedModule", [["float32", [2, 4]]], 8
    assert cpu.call(call_compiled) == [[*form, 1, 0, 1], [*form, 1, 0, 1], [*form, 0, 0, 0]]


def run_out_at_once():
    import torch

    class Greedy(torch.nn.Module):
        def forward(self, x):
            return torch.empty(1 << 40, dtype=torch.uint8, device="cuda")

    x = torch.empty(7, 3, device="cuda")
    with contextlib.suppress(torch.OutOfMemoryError), gpuviz.record() as session:
        Greedy()(x)
    return calls_of(session), notes_of(session).ooms


def test_a_call_whose_first_allocation_is_refused(cuda):
    (call,), (oom,) = cuda.call(run_out_at_once)
    assert call[1:] == ["Greedy", [["float32", [7, 3]]], 21, 1, 0, 1]
    assert Call(*call).time <= Oom(*oom).time


def call_with_subclass():
    import torch

    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    class Ignores(torch.nn.Module):
        def forward(self, *inputs):
            return torch.ones(3)

    model, x = Ignores(), torch.ones(2, 5).as_subclass(Watched)
    nested = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])
    with gpuviz.record() as session:
        model(x, nested)
        model("text")
    return len(seen), [(call.inputs, call.elements) for call in calls_of(session)]


def test_reading_inputs_runs_none_of_their_code(cpu):
    assert cpu.call(call_with_subclass) == [0, [[[["float32", [2, 5]]], 10], [None, None]]]


def flood():
    import torch

    from gpuviz.capture.native import ring_rows

    ring_rows._MOST_SAVED_UP, ring_rows._ROWS_A_SECOND, ring_rows._NEWEST_KEPT_IF_WANTED = 100, 0, 100
    model, x = torch.nn.ReLU(), torch.ones(6000)
    with gpuviz.record() as session:
        for size in [*range(5000, 0, -1), 6000, 4999, 7]:
            model(x[:size])
    notes = notes_of(session)
    return calls_of(session), notes.removed("calls"), len(notes.inputs)


def test_a_flood_of_calls_keeps_the_newest_and_the_largest(cpu):
    calls, removed, forms = cpu.call(flood)
    calls = [Call(*call) for call in calls]
    assert removed > 0
    assert len(calls) + removed == 5003
    assert forms == 2049
    assert calls[0].elements == 5000
    last = [(call.inputs, call.elements) for call in calls[-3:]]
    assert last == [([["float32", [6000]]], 6000), ([["float32", [4999]]], 4999), (None, 7)]


def accumulate():
    import torch
    from torch.utils.checkpoint import checkpoint

    model = torch.nn.Linear(4, 4)
    optimizer, x = torch.optim.SGD(model.parameters()), torch.ones(4, requires_grad=True)
    with gpuviz.record() as session:
        for passes in (3, 1, 0):
            for _ in range(passes):
                torch.autograd.grad(model(x).sum(), x)
                checkpoint(model, x, use_reentrant=True).sum().backward()
            optimizer.step()
    return notes_of(session).steps.rows["passes"].tolist()


def test_a_step_counts_its_backward_passes(cpu):
    assert cpu.call(accumulate) == [3, 1, 0]


def fetch_from_loaders():
    import time

    import torch
    from torch.utils.data import BatchSampler, DataLoader

    class Buckets(BatchSampler):
        def __iter__(self):
            yield from ([0], [1, 2])

    def slowly(samples):
        time.sleep(0.01)
        return samples

    data = list(torch.ones(6, 2))
    with gpuviz.record() as session:
        for loader in (
            DataLoader(data, 4),
            DataLoader(data, batch_sampler=BatchSampler(range(6), 3, False), collate_fn=slowly),
            DataLoader(data, batch_sampler=Buckets(range(6), 5, False)),
            DataLoader(data[:1], None),
            DataLoader(data, 6, num_workers=1, persistent_workers=True),
        ):
            list(loader)
    notes = notes_of(session)
    return [
        (notes.loaders[each.loader][1:], each.time - each.start) for each in notes.fetches.typed(notes.fetches.rows)
    ]


def test_each_wait_for_a_batch_has_its_loader(cpu):
    loaders, waits = zip(*cpu.call(fetch_from_loaders), strict=True)
    assert list(loaders) == [
        *[[4, 0, False, False, False]] * 2,
        *[[3, 0, True, False, False]] * 2,
        *[[None, 0, False, False, False]] * 3,
        [6, 1, False, False, True],
    ]
    assert min(waits[2:4]) >= 10_000_000
