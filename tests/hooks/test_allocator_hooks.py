import dataclasses
import threading

import pytest
from truth import MIB, empty, next_line

import gpuviz
from gpuviz.hooks import register_allocator_hook


def listen():
    import torch

    events, threads, allocations = [], set(), []

    def hook(event):
        events.append(event)
        threads.add(threading.current_thread())

    with register_allocator_hook(hook), register_allocator_hook(allocations.append, actions=["alloc"]):
        line = next_line()
        torch.empty(19 * MIB + 5, dtype=torch.uint8, device="cuda")
        torch.cuda.empty_cache()
    empty(1)
    assert threading.current_thread() not in threads and len(threads) == 1
    (allocation,) = allocations
    assert (allocation.file, allocation.line, allocation.thread) == (__file__, line, threading.get_native_id())
    assert (allocation.device, allocation.stream, allocation.pool) == ("cuda:0", 0, "(0, 0)")
    with pytest.raises(dataclasses.FrozenInstanceError):
        allocation.size = 0
    return [(event.action, event.size) for event in events]


def test_a_hook_needs_no_recording(cuda):
    actions = ["segment_alloc", "alloc", "free_requested", "free_completed", "segment_free"]
    assert cuda.call(listen) == [[action, 20 * MIB] for action in actions]


def misbehave():
    from gpuviz.hooks import delivery

    delivery.MAX_QUEUED_EVENTS = 100
    calls, go_on = [], threading.Event()

    def hook(event):
        calls.append(event)
        go_on.wait()
        raise ValueError("mine")

    with gpuviz.record() as session, register_allocator_hook(hook, actions="alloc") as handle:
        for _ in range(5):
            for _ in range(40):
                empty(100)
            session.report()
        go_on.set()
    return len(session.allocations()), len(calls), handle.dropped


def test_a_slow_or_raising_hook_harms_nothing(fake_gpus):
    recorded, delivered, dropped = fake_gpus.call(misbehave)
    assert recorded == delivered + dropped == 200 and dropped > 0
    assert len(fake_gpus.notices) == 2


@pytest.mark.parametrize("arguments", [{"f": print, "actions": ["allocate"]}, {"f": 3}])
def test_bad_hooks_are_refused(arguments):
    with pytest.raises(gpuviz.GpuvizError, match="allocate|callable"):
        register_allocator_hook(**arguments)
