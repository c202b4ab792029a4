"""Shapes and dtypes that change while sizes in bytes stay equal, after the tracker has stopped watching operators."""

import pytest

import gpuviz

USUAL, OTHER = (8, 8), (4, 16)


def stop_watching():
    """Uses up the watching that a recording begins with, and that new kinds of block have asked for."""
    import torch

    idle = torch.empty(0)
    for _ in range(101_000):
        idle.zero_()


def recorded_and_true(makers, plan):
    """For each maker, what the recording says of each of its tensors, and what is true. The last step is unwatched."""
    kept = {name: [] for name in makers}
    with gpuviz.record() as session:
        for number, arguments in enumerate(plan, 1):
            if number == len(plan):
                stop_watching()
            for name, make in makers.items():
                kept[name].append(make(*arguments))
    live = {row["address"]: row for row in session.allocations().to_pylist() if row["freed_at"] is None}

    def pair(tensor):
        row = live[tensor.untyped_storage().data_ptr()]
        return [row["dtype"], row["shape"]], [str(tensor.dtype).removeprefix("torch."), list(tensor.shape)]

    return {name: [pair(tensor) for tensor in tensors] for name, tensors in kept.items()}


def run_operators(last_shape, last_dtype):
    """The inputs are views of older tensors, so no allocation of theirs gives the change away."""
    import torch
    from torch.nn import functional
    from training_jobs import DEVICE

    data = {name: torch.ones(512, dtype=getattr(torch, name), device=DEVICE) for name in ("float16", "bfloat16")}
    ids = torch.zeros(64, dtype=torch.long, device=DEVICE)

    def given(make):
        return lambda shape, dtype: make(data[dtype].view(*shape, 8), data[dtype][:64].view(8, 8))

    makers = {
        "empty": lambda x, w: torch.empty(x.shape, dtype=x.dtype, device=DEVICE),
        "elementwise": lambda x, w: x + 1,
        "strided": lambda x, w: x.clone(),
        "resized": lambda x, w: torch.neg(x, out=x.new_empty(0)),
        "linear": lambda x, w: functional.linear(x, w, w[0]),
        "matmul": lambda x, w: x @ w,
        "einsum": lambda x, w: torch.einsum("btd,de->bte", x, w),
        "embedding": lambda x, w: functional.embedding(ids.view(x.shape[:-1]), w),
        "layer norm": lambda x, w: functional.layer_norm(x, (8,)),
        "copying reshape": lambda x, w: w.view(2, 32).t().reshape(x.shape[:-1]),
    }
    plan = [(USUAL, "float16")] * 4 + [(last_shape, last_dtype)]
    return recorded_and_true({name: given(make) for name, make in makers.items()}, plan)


def test_a_steady_job_keeps_every_shape(computing):
    for name, pairs in computing.call(run_operators, USUAL, "float16").items():
        assert all(said == true for said, true in pairs), name


def test_a_shape_that_changes_for_one_step_is_right_or_null(computing):
    for name, pairs in computing.call(run_operators, OTHER, "float16").items():
        assert all(said in (true, [true[0], None]) for said, true in pairs), name


def test_a_dtype_that_changes_for_one_step_is_right_or_null(computing):
    for name, pairs in computing.call(run_operators, USUAL, "bfloat16").items():
        assert all(said in (true, [None, true[1]]) for said, true in pairs), name


def change_the_number_of_dimensions(first, last):
    import torch
    from training_jobs import DEVICE

    x, weight = torch.ones(512, device=DEVICE), torch.ones(8, 8, device=DEVICE)

    def after_another_line(shape):
        torch.empty(1, device=DEVICE)  # This makes the product's turns start again.
        return x.view(shape) @ weight

    return recorded_and_true({"matmul": after_another_line}, [(first,)] * 4 + [(last,)])["matmul"]


@pytest.mark.parametrize(("first", "last"), [((8, 8, 8), (64, 8)), ((64, 8), (8, 8, 8))])
def test_the_very_last_block_is_checked_when_its_operator_starts_or_stops_reshaping(computing, first, last):
    pairs = computing.call(change_the_number_of_dimensions, first, last)
    assert all(said in (true, [true[0], None]) for said, true in pairs)


def view_results_in_changing_ways():
    import torch

    def make(shape):
        torch.empty(1)  # This makes the next line's turns start again.
        made = torch.empty(64)
        made.view(shape)
        return made

    return recorded_and_true({"viewed": make}, [(USUAL,)] * 4 + [(OTHER,)])["viewed"]


def test_the_jobs_own_views_of_a_tensor_do_not_cost_it_its_shape(cpu):
    assert [said for said, _ in cpu.call(view_results_in_changing_ways)] == [["float32", [64]]] * 5


def allocate_on_a_gpu(last_shape):
    import torch

    makers = {
        "empty": lambda shape: torch.empty(shape, device="cuda"),
        "strided": lambda shape: torch.empty_strided(shape, (shape[1], 1), device="cuda"),
        "resized": lambda shape: torch.empty(0, device="cuda").resize_(shape),
    }
    return recorded_and_true(makers, [(USUAL,)] * 4 + [(last_shape,)])


@pytest.mark.parametrize(("last_shape", "expected"), [(USUAL, list(USUAL)), (OTHER, None)])
def test_each_way_to_allocate_on_a_gpu_is_checked(cuda, last_shape, expected):
    found = cuda.call(allocate_on_a_gpu, last_shape)
    assert [pairs[-1][0] for pairs in found.values()] == [["float32", expected]] * 3
