"""Each block's operator, dtype and shape, against the tensors that a real job holds."""

import pytest

import gpuviz


def described(session, tensors):
    live = {row["address"]: row for row in session.allocations().to_pylist() if row["freed_at"] is None}
    rows = [live[tensor.untyped_storage().data_ptr()] for tensor in tensors]
    return [(row["operator"], row["dtype"], row["shape"]) for row in rows]


def make_tensors(shapes):
    import torch
    from training_jobs import DEVICE

    linear = torch.nn.Linear(64, 64, device=DEVICE)
    with gpuviz.record(shapes=shapes) as session:
        x = torch.randn(2, 32, 64, device=DEVICE)
        y = linear(x)
        first, second = x.half(), torch.zeros(64, 16, 4, dtype=torch.int16, device=DEVICE)  # one line, one size
        values, indices = x.sort()
        y.sum().backward()
        return described(session, [x, y, first, second, values, indices, linear.weight.grad])


@pytest.mark.parametrize("shapes", [None, True])
def test_each_block_has_its_operator_dtype_and_shape(computing, shapes):
    found = computing.call(make_tensors, shapes)
    assert found[:4] == [
        ["aten::randn", "float32", [2, 32, 64]],
        ["aten::addmm", "float32", [2, 32, 64]],
        ["aten::_to_copy", "float16", [2, 32, 64]],
        ["aten::zeros", "int16", [64, 16, 4]],
    ]
    assert [row[1:] for row in found[4:]] == [["float32", [2, 32, 64]], ["int64", [2, 32, 64]], ["float32", [64, 64]]]


def test_shapes_can_be_turned_off(cpu):
    assert cpu.call(make_tensors, False) == [[None, None, None]] * 7


def vary_at_one_size():
    import torch

    with gpuviz.record() as session:
        kept = []
        for shape, dtype in [((4, 256), torch.int32), ((8, 128), torch.int32), ((8, 128), torch.float32)]:
            kept.append(torch.empty(shape, dtype=torch.float32))
            kept.append(torch.empty(32, 32, dtype=dtype))
        return described(session, kept)


def test_what_varies_at_one_size_is_null(cpu):
    assert cpu.call(vary_at_one_size) == [["aten::empty", "float32", None], ["aten::empty", None, [32, 32]]] * 3


def train_past_the_first_watch(shapes):
    import gpt
    import torch

    with gpuviz.record(shapes=shapes) as session:
        model = gpt.GPT(vocabulary=500, width=64, heads=2, layers=2)
        optimizer, idle = torch.optim.AdamW(model.parameters(), foreach=True), torch.zeros(1)
        for length in (16, 16, 16, 48, 48, 48):
            with torch.autocast("cpu", torch.bfloat16):
                logits = model(torch.randint(500, (4, length)))
            logits.float().logsumexp(-1).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            for _ in range(60_000 if length == 16 else 0):  # This uses up the watching that a recording begins with.
                idle.zero_()
        peak = session.report()["devices"][0]["peak_at"]
    columns = ["module", "phase", "requested", "dtype", "shape", "role"]
    weights = sum(each.weight.nbytes for each in model.modules() if isinstance(each, torch.nn.Linear))
    at_peak = session.allocations(start=peak, end=peak).select(columns).to_pylist()
    return session.allocations().select(columns).to_pylist(), at_peak, weights


def test_learnt_shapes_cover_the_peak_and_agree_with_watching_everything(cpu):
    learnt, at_peak, weights = cpu.call(train_past_the_first_watch, None)
    watched, _, _ = cpu.call(train_past_the_first_watch, True)
    assert [row["requested"] for row in learnt] == [row["requested"] for row in watched]
    pairs = [(a, b) for a, b in zip(learnt, watched, strict=True) if a["shape"] is not None]
    assert all((a["dtype"], a["shape"]) == (b["dtype"], b["shape"]) for a, b in pairs)
    known = sum(row["requested"] for row in at_peak if row["shape"] is not None and row["dtype"])
    assert known >= 0.95 * sum(row["requested"] for row in at_peak)
    casts = sum(row["requested"] for row in learnt if row["role"] == "cast weights" and row["phase"] == "forward")
    assert casts == pytest.approx(6 * weights / 2, rel=0.02)


def allocate_at_one_line():
    import torch

    idle = torch.zeros(1)
    with gpuviz.record() as session:
        for _ in range(24):
            torch.empty(256)
            for _ in range(20_000):
                idle.zero_()
    return sum(shape is not None for shape in session.allocations()["shape"].to_pylist())


def test_a_line_that_allocates_once_a_step_does_not_keep_operators_watched(cpu):
    assert 4 <= cpu.call(allocate_at_one_line) <= 12


def begin_watching_inside_a_foreach_operator():
    import torch

    idle, others = torch.zeros(1), [torch.ones(16, 16, device="cuda") for _ in range(40)]
    usual, new = torch.ones(256, device="cuda"), torch.ones(512, device="cuda")
    with gpuviz.record() as session:
        for first in (usual, usual, new):  # The new size starts a watch, at the operator's first block.
            for _ in range(120_000 if first is new else 0):  # This uses up the watching that a recording begins with.
                idle.zero_()
            torch.empty(1, device="cuda")  # Another line's block makes the operator's turns start again.
            roots = torch._foreach_sqrt([first, *others])
        return described(session, roots[1:])


def test_a_watch_that_begins_inside_a_foreach_operator_loses_nothing_that_was_learnt(cuda):
    assert cuda.call(begin_watching_inside_a_foreach_operator) == [["aten::_foreach_sqrt", "float32", [16, 16]]] * 40


def ask_for_too_much():
    import torch

    with pytest.raises(torch.OutOfMemoryError), gpuviz.record() as session:
        torch.empty(1024, 1024, 200_000, dtype=torch.bfloat16, device="cuda")
    return session.report()["findings"][0]


def test_a_refused_request_has_its_shape(cuda):
    oom = cuda.call(ask_for_too_much)
    assert (oom["operator"], oom["dtype"], oom["shape"]) == ("aten::empty", "bfloat16", [1024, 1024, 200_000])
    assert "bfloat16 [1024, 1024, 200000]" in oom["message"]


def gather_weights():
    import standin
    import torch
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    standin.join_nccl_group(collective_ms=0)
    with gpuviz.record() as session:
        model = torch.nn.Linear(64, 96, bias=False, device="cuda")
        fully_shard(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16), reshard_after_forward=True)
        for _ in range(2):
            model(torch.empty(8, 64, device="cuda")).sum().backward()
    rows = session.allocations().to_pylist()
    return [(row["dtype"], row["shape"]) for row in rows if (row["stack"] or "").endswith("alloc_storage")]


def test_fsdps_gathered_weights_have_a_form_although_no_operator_makes_them(fake_gpus, built_hooks):
    assert fake_gpus.call(gather_weights) == [["bfloat16", [64 * 96]]] * 3


def run_out_while_weights_are_gathered():
    import standin
    import torch
    from torch.distributed.fsdp import fully_shard

    class Layer(torch.nn.Linear):
        def forward(self, x):
            return torch.empty(1 << 50, device="cuda")

    standin.join_nccl_group(collective_ms=0)
    with pytest.raises(torch.OutOfMemoryError), gpuviz.record() as session:
        model = torch.nn.Sequential(*(kind(64, 96, bias=False, device="cuda") for kind in (torch.nn.Linear, Layer)))
        for part in (*model, model):
            fully_shard(part)
        model(torch.empty(8, 64, device="cuda"))
    live = [row for row in session.allocations().to_pylist() if row["free_requested_at"] is None]
    return [(row["requested"], row["shape"]) for row in live if row["role"] == "parameters" and "fsdp" in row["stack"]]


def test_fsdps_parameters_are_its_shards_even_while_they_are_gathered(fake_gpus, built_hooks):
    assert fake_gpus.call(run_out_while_weights_are_gathered) == [[4 * 48 * 64, [48, 64]]] * 2
