"""Runs inside frames_stress.cpp, and has it check stacks of every shape that a job's thread can have."""

import argparse
import gc
import random
import sys
import threading
import types
import weakref
from pathlib import Path

import probe


class Module:
    def _call_impl(self, work):
        def inner():  # As in torch, this makes `self` a cell.
            return self and work()

        return inner()


def descend(depth, then):
    if not depth:
        return then()
    # Every seventh call goes through C, which gives the interpreter a frame of its own.
    return descend(depth - 1, then) if depth % 7 else next(map(descend, [depth - 1], [then]))


def deep_stacks():
    """They pass the 255 frames that a thread remembers, and span several of CPython's chunks of frames."""
    for depth in [*range(200, 270), 600, 3, 600, 254, 0]:
        module = Module()
        assert descend(depth, probe.check) is None
        assert module._call_impl(lambda depth=depth: descend(depth, probe.check)) is module
        assert descend(depth, lambda module=module: module._call_impl(probe.check)) is module


def wander(choices, module, fuel):
    """Goes up and down at random, so that new frames keep landing where others were."""
    while fuel and choices.random() < 0.85:
        fuel.pop()
        assert probe.check() is module
        way = choices.randrange(4)
        if way == 0:
            (inner := Module())._call_impl(lambda: wander(choices, inner, fuel))
        elif way == 1:
            descend(choices.randrange(12), lambda: wander(choices, module, fuel))
        elif way == 2:
            list(wander(choices, module, fuel) for _ in range(2))  # noqa: C400 (a generator's frame is on the heap)
        if choices.random() < 0.4:
            return


def random_stacks(seed=0):
    choices, fuel = random.Random(seed), [None] * 1500
    while fuel:
        wander(choices, None, fuel)


def generators():
    """Their frames are resumed under other callers, and are freed while the thread still remembers them."""

    def leaf():
        try:
            while True:
                yield probe.check()
        finally:
            probe.check()

    def chain(length):
        yield from chain(length - 1) if length else leaf()

    class Pause:
        def __await__(self):
            yield probe.check()

    async def coroutine():
        await Pause()

    for length in range(30):
        running, module = chain(length), Module()
        assert next(running) is None and descend(length, running.__next__) is None
        assert module._call_impl(running.__next__) is module
        if length % 2:
            try:
                running.throw(KeyError)
            except KeyError:
                probe.check()
        del running
        assert coroutine().send(None) is None


def odd_first_arguments():
    def deleted(self):
        del self
        probe.check()

    def unbound_cell(self):
        del self
        return probe.check(), lambda: self  # noqa: F821

    def not_an_argument():
        self = object()
        return probe.check(), self

    def not_ascii(sélf):
        probe.check()

    deleted(object()), unbound_cell(object()), not_an_argument(), not_ascii(object())


def dying_code():
    """A new code object often gets the address of one that has died, with other lines."""
    before = probe.counts()[1]
    for number in range(200):
        exec(compile("\n" * number + "(lambda: probe.check())()", "generated", "exec"), {"probe": probe})
    assert probe.counts()[1] - before >= 400


def interruptions():
    """Collections and finalisers run while a frame is being set up or torn down, and tracing rewrites code."""

    def with_cells(a, b):
        yield lambda: (a, b)

    def dropping():
        thing = Module()
        return weakref.ref(thing, probe.check)

    def trace(frame, event, argument):
        probe.check()
        return trace

    threshold = gc.get_threshold()
    gc.callbacks.append(probe.check)
    gc.set_threshold(1)
    kept = [(list(with_cells(1, 2)), dropping(), Module()._call_impl(list)) for _ in range(200)]
    gc.set_threshold(*threshold)
    gc.callbacks.remove(probe.check)
    sys.settrace(trace)
    generators()
    sys.settrace(None)
    assert kept


def threads():
    """Each reads its frames with the GIL released, while the others run."""
    finished = []

    def work(seed):
        random_stacks(seed)
        generators()
        finished.append(seed)

    running = [threading.Thread(target=work, args=[seed]) for seed in range(4)]
    for thread in running:
        thread.start()
    for thread in running:
        thread.join()
    assert len(finished) == 4


def line_tables():
    def compare(code):
        for start, end, line in code.co_lines():
            assert line is None or probe.line_at(code, start // 2) == probe.line_at(code, end // 2 - 1) == line
        for constant in code.co_consts:
            if isinstance(constant, types.CodeType):
                compare(constant)

    far_apart = "for x in f(" + "\n" * 70_000 + "y):" + "\n" * 5000 + " g(" + " " * 300 + "x)"
    for source in (far_apart, *(Path(module.__file__).read_text() for module in (argparse, threading))):
        compare(code := compile(source, "lines", "exec"))
    # A tool that rewrites code may leave a table empty, or cut it anywhere.
    for length in range(300):
        probe.line_at(code.replace(co_linetable=code.co_linetable[:length]), 10_000)


sys.setrecursionlimit(5000)
probe.start(Module._call_impl.__code__)
for case in (deep_stacks, random_stacks, generators, odd_first_arguments, dying_code, interruptions, threads):
    checks = probe.counts()[0]
    case()
    assert probe.counts()[0] > checks
line_tables()
exec(last := compile("probe.check()", "generated", "exec"))
deaths = probe.counts()[1]
assert probe.stop() and not probe.stop()
del last
assert probe.counts()[1] == deaths
print("sound")
