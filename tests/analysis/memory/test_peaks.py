"""The common causes of a high peak. Each job is run again with its fix, and must save what was promised."""

import contextlib
import types

import pytest
import traces
from truth import MIB

import gpuviz
from gpuviz.core import Action


def foreach(torch, fixed):
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(6)))
    optimizer = torch.optim.Adam(model.parameters(), **{"fused" if fixed else "foreach": True})
    for _ in range(3):
        model(torch.randn(4, 1024)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def unused_graph(torch, fixed):
    model = torch.nn.Sequential(*(torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()) for _ in range(10)))
    model(torch.randn(8, 64)).sum().backward()
    with torch.no_grad() if fixed else contextlib.nullcontext():
        for _ in range(3):
            model(torch.randn(8192, 64)).sum().item()


def logits(torch, fixed):
    from torch.utils.checkpoint import checkpoint

    head = torch.nn.Linear(8, 10_000)

    def loss(hidden):
        return torch.nn.functional.cross_entropy(head(hidden), torch.zeros(len(hidden), dtype=torch.long))

    for _ in range(2):
        hidden = torch.randn(512, 8)
        (
            sum(checkpoint(loss, part, use_reentrant=False) for part in hidden.chunk(8)) if fixed else loss(hidden)
        ).backward()


def logits_by_hand(torch, fixed):
    from torch.utils.checkpoint import checkpoint

    head = torch.nn.Linear(8, 10_000)

    def likelihood(hidden):
        scores = head(hidden)
        scores = scores.log_softmax(-1)
        return scores.gather(1, torch.zeros(len(hidden), 1, dtype=torch.long)).sum()

    for _ in range(2):
        parts = torch.randn(512, 8).chunk(8 if fixed else 1)
        losses = (checkpoint(likelihood, x, use_reentrant=False) if fixed else likelihood(x) for x in parts)
        sum(losses).backward()


def attention(torch, fixed):
    projections, x = [torch.nn.Linear(32, 96) for _ in range(3)], torch.randn(1, 4, 768, 32)
    for _ in range(2):
        hidden = x
        for projection in projections:
            q, k, v = projection(hidden).chunk(3, -1)
            if fixed:
                hidden = torch.nn.functional.scaled_dot_product_attention(q, k, v)
            else:
                hidden = (q @ k.mT / 32**0.5).softmax(-1) @ v
        hidden.sum().backward()


def attention_of_torch(torch, fixed):
    layer, x = torch.nn.MultiheadAttention(32, 8), torch.randn(1024, 1, 32)
    for _ in range(2):
        layer(x, x, x, need_weights=not fixed)[0].sum().backward()


def garbage(torch, fixed):
    import gc

    model = torch.nn.Linear(64, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    gc.disable()  # The collector runs when this job says, so that the test is the same each time.
    for step in range(70):
        context = types.SimpleNamespace(batch=torch.randn(4096, 64))
        context.parent = None if fixed else context
        model(context.batch).sum().backward()
        optimizer.step()
        if step % 30 == 29:
            del context
            gc.collect(0)


def kv_cache(torch, fixed):
    class Layer(torch.nn.Module):
        def forward(self, x):
            self.k_cache = torch.cat([self.k_cache, x])
            return x.sin().cos().sin().cos().sin()

    model, width = torch.nn.Sequential(*(Layer() for _ in range(16))), 16_384 if fixed else 32_768
    for layer in model:
        layer.k_cache = torch.zeros(0, width)
    for _ in range(20):
        model(torch.zeros(1, width))
    return model


def with_and_without_the_fix(name):
    import torch

    reports = []
    for fixed in (False, True):
        with gpuviz.record() as session:
            kept = globals()[name](torch, fixed)  # noqa: F841
        reports.append(session.report())
    return reports


@pytest.mark.parametrize(
    "job",
    ["foreach", "unused_graph", "logits", "logits_by_hand", "attention", "attention_of_torch", "garbage", "kv_cache"],
)
def test_the_fix_saves_what_the_hint_says(cpu, job):
    (before, after), cause = (
        cpu.call(with_and_without_the_fix, job),
        job.removesuffix("_by_hand").removesuffix("_of_torch"),
    )
    (hint,) = before["findings"]
    assert (hint["kind"], hint["cause"], hint["severity"], hint["device"]) == ("peak", cause, "hint", "cpu")
    saved = before["devices"][0]["peak_allocated"] - after["devices"][0]["peak_allocated"]
    assert hint["saving"] == pytest.approx(saved, rel=0.12) and hint["site"]["file"] == __file__
    assert cause == "kv_cache" and "2 MiB a token" in hint["message"] or after["findings"] == []


def softmax_that_fusing_cannot_remove():
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    head, q = torch.nn.Linear(8, 2048), torch.randn(1, 4, 1024, 8, requires_grad=True)
    with gpuviz.record() as classes:
        head(torch.randn(2, 2048, 8)).softmax(-1).sum().backward()
    with gpuviz.record() as fallback, sdpa_kernel(SDPBackend.MATH):
        torch.nn.functional.scaled_dot_product_attention(q, q, q).sum().backward()
    return [session.report()["findings"] for session in (classes, fallback)]


def test_not_every_softmax_is_attention_that_could_be_fused(cpu):
    assert cpu.call(softmax_that_fusing_cannot_remove) == [[], []]


def collect_results_under_no_grad():
    import gc

    import torch

    model = torch.nn.Linear(64, 512)
    gc.disable()
    with gpuviz.record() as session, torch.no_grad():
        for step in range(100):
            request = types.SimpleNamespace(result=model(torch.zeros(512, 64)))
            request.parent = request
            if step % 30 == 29:
                gc.collect(0)
    return [finding["cause"] for finding in session.report()["findings"]]


def test_no_grad_is_not_advised_where_it_is_on(cpu):
    assert cpu.call(collect_results_under_no_grad) == ["garbage"]


def test_only_a_problem_trips_fail_on_problems(cpu, h100):
    for name, kinds, status in [("streams", "problems", 0), ("streams", "any", 1), ("leak", "problems", 1)]:
        cpu.run("-m", "gpuviz", "report", h100 / f"{name}.pickle", "--fail-on", kinds, status=status)


@pytest.mark.parametrize(("devices", "guilty"), [([[0], [1, 0], [2]], [1]), ([[0], [0]], []), ([[0, 1], [2, 3]], [])])
def test_a_rank_that_allocates_on_anothers_gpu(tmp_path, devices, guilty):
    for rank, used in enumerate(devices):
        events = traces.as_events(
            [
                (n + 1, action, 2 * MIB, 64 * MIB, 1)
                for n, action in enumerate([Action.SEGMENT_ALLOC, Action.ALLOC] * len(used))
            ]
        )
        events["device"] = [device for device in used for _ in range(2)]
        writer = traces.Writer(tmp_path / f"{rank}.gpuviz", traces.header(rank=rank, pid=rank + 1))
        writer.notes(traces.names())
        for device in used:
            writer.checkpoint(device, events[:0], traces.START)
        writer.stream(events)
        writer.close(traces.START + 10**6)
    found = gpuviz.open(tmp_path).report()["findings"]
    expected = [("wrong_device", "problem", guilty, "cuda:0", 64 * MIB)] if guilty else []
    assert [(f["kind"], f["severity"], f["ranks"], f["device"], f["bytes"]) for f in found] == expected


def dump_without_history():
    import torch

    kept = torch.empty(64 * MIB, device="cuda")  # noqa: F841
    torch.cuda.memory._dump_snapshot("bare.pickle")


def test_a_snapshot_without_history_says_so(fake_gpus):
    fake_gpus.call(dump_without_history)
    assert "torch.cuda.memory._record_memory_history()" in fake_gpus.run("-m", "gpuviz", "report", "bare.pickle")
