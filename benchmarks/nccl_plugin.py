"""Eager, replayed and direct NCCL calls under gpuviz's profiler plugin: beside torch.profiler, and what they cost.

torchrun --standalone --nproc-per-node 2 benchmarks/nccl_plugin.py
"""

import contextlib
import ctypes
import functools
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import nccl
import torch
import torch.distributed as dist
from nccl import RANK

import gpuviz

KINDS = ("eager", "replayed", "direct", "direct, replayed")
CALLS_IN_A_GRAPH = 5
Work = Callable[[], object]


class _UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


class Direct:
    """A communicator of our own, called through ctypes, as vLLM's pynccl does it."""

    _FLOAT32, _SUM, _made = 7, 0, 0

    def __init__(self) -> None:
        everything = ctypes.CDLL(None)
        self._nccl = everything if hasattr(everything, "ncclAllReduce") else ctypes.CDLL("libnccl.so.2")
        Direct._made += 1
        store, key, unique = dist.distributed_c10d._get_default_store(), f"direct {Direct._made}", _UniqueId()
        if RANK == 0:
            self._call("GetUniqueId", ctypes.byref(unique))
            store.set(key, bytes(unique))
        unique, self._handle = _UniqueId.from_buffer_copy(store.get(key)), ctypes.c_void_p()
        self._call("CommInitRank", ctypes.byref(self._handle), dist.get_world_size(), unique, RANK)

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._nccl, f"nccl{name}")(*arguments):
            raise RuntimeError(f"nccl{name} returned {status}")

    def _enqueue(self, name: str, buffers: list[torch.Tensor], *options: int) -> None:
        addresses, count = [ctypes.c_void_p(each.data_ptr()) for each in buffers], ctypes.c_size_t(buffers[0].numel())
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        self._call(name, *addresses, count, self._FLOAT32, *options, self._handle, stream)

    def all_reduce(self, tensor: torch.Tensor) -> None:
        self._enqueue("AllReduce", [tensor, tensor], self._SUM)

    def all_gather(self, whole: torch.Tensor, part: torch.Tensor) -> None:
        self._enqueue("AllGather", [part, whole])

    def exchange(self, sent: torch.Tensor, received: torch.Tensor, peer: int) -> None:
        self._call("GroupStart")
        self._enqueue("Send", [sent], peer)
        self._enqueue("Recv", [received], peer)
        self._call("GroupEnd")

    def destroy(self) -> None:
        self._call("CommDestroy", self._handle)


def captured(work: Work) -> torch.cuda.CUDAGraph:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        work()
    return graph


def all_reducer(kind: str, elements: int) -> Work:
    """Each has a communicator of its own, which has made its first calls."""
    tensor, group = torch.zeros(elements, device="cuda"), Direct() if "direct" in kind else dist.new_group()

    def call() -> object:
        return group.all_reduce(tensor) if isinstance(group, Direct) else dist.all_reduce(tensor, group=group)

    for _ in range(3):
        call()
    torch.cuda.synchronize()
    return call


def as_one_graph(call: Work) -> Work:
    return captured(lambda: [call() for _ in range(CALLS_IN_A_GRAPH)]).replay


def against_profiler(session: gpuviz.Session, kind: str) -> dict[str, object]:
    """Errors are in microseconds. Both sides see the same 40 calls."""
    work, repeats = all_reducer(kind, 1 << 18), 40
    if "replayed" in kind:
        work, repeats = as_one_graph(work), repeats // CALLS_IN_A_GRAPH
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        began = time.time_ns()
        for _ in range(repeats):
            work()
        torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(f"{folder}/trace.json")
        trace = json.loads(Path(folder, "trace.json").read_text())
    ours = [row for row in session.collectives(rank=RANK, start=began).to_pylist() if not row["captured"]]
    kernels = [event for event in trace["traceEvents"] if event.get("cat") == "kernel" and "nccl" in event["name"]]
    pairs = list(zip(ours, sorted(kernels, key=lambda kernel: kernel["ts"]), strict=False))
    starts = [abs((row["started_at"] - trace["baseTimeNanoseconds"]) / 1e3 - kernel["ts"]) for row, kernel in pairs]
    lengths = [abs((row["ended_at"] - row["started_at"]) / 1e3 - kernel["dur"]) for row, kernel in pairs]
    return {
        "gpuviz": len(ours),
        "profiler": len(kernels),
        "sources": sorted({row["source"] for row in ours}),
        "estimated": sum(row["estimated"] for row in ours),
        "median length": round(statistics.median(kernel["dur"] for kernel in kernels)),
        "median length error": round(statistics.median(lengths), 1),
        "worst length error": round(max(lengths), 1),
        "median start error": round(statistics.median(starts), 1),
    }


def _times(work: Work, repeats: int) -> tuple[float, float]:
    """In microseconds: the median time that the host takes to enqueue it, and the mean time until it is done."""
    torch.cuda.synchronize()
    enqueueing, began = [], time.perf_counter()
    for _ in range(repeats):
        before = time.perf_counter()
        work()
        enqueueing.append(time.perf_counter() - before)
    torch.cuda.synchronize()
    return statistics.median(enqueueing) * 1e6, (time.perf_counter() - began) / repeats * 1e6


def _added(times: list[float], baseline: list[float]) -> str:
    """The median of each round's difference, and its quartiles."""
    low, middle, high = statistics.quantiles([own - base for own, base in zip(times, baseline, strict=True)])
    return f"{middle:+.1f} ({low:+.1f} to {high:+.1f})"


def costs(folder: str, rounds: int = 21) -> list[str]:
    """The three settings take turns, in an order that rotates. Each has its own communicators, and captures anew."""
    settings = ["unrecorded", "default", "--nccl"]
    calls = {(kind, name): all_reducer(kind, 256) for kind in ("eager", "direct") for name in settings}
    times = {(kind, name): list[float]() for kind in KINDS for name in settings}
    for name in (settings[(turn + place) % 3] for turn in range(rounds) for place in range(3)):
        record = functools.partial(gpuviz.record, Path(folder, "cost.gpuviz"), overwrite=True, nccl=name == "--nccl")
        with contextlib.nullcontext() if name == "unrecorded" else record():
            for kind, graphed in (("eager", "replayed"), ("direct", "direct, replayed")):
                times[kind, name].append(_times(calls[kind, name], 16)[0])
                replay = as_one_graph(calls[kind, name])
                replay()  # The first launch also uploads the graph.
                times[graphed, name].append(_times(replay, 8)[0])
    lines = [f"The host's µs to enqueue a call, or a graph of {CALLS_IN_A_GRAPH}, in {rounds} rounds"]
    for kind in KINDS:
        bare, default, plugin = (times[kind, name] for name in settings)
        lines.append(
            f"{kind}: {statistics.median(bare):.1f} unrecorded; gpuviz {_added(default, bare)}; "
            f"--nccl a further {_added(plugin, default)}"
        )
    return lines


def host_callback_cost(kernels: int = 50) -> str:
    """Ranks that share a GPU talk over sockets, so their graphs hold NCCL's host callbacks with or without a plugin.

    Over NVLink only the plugin brings them. This gives a small kernel such a callback, wired as NCCL wires its own.
    """
    launch = ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc
    tensor, side, nothing = torch.zeros(256, device="cuda"), torch.cuda.Stream(), ctypes.CDLL(None).getpid

    def work(has_callbacks: bool) -> None:
        side.wait_stream(main := torch.cuda.current_stream())
        for _ in range(kernels):
            if has_callbacks:
                launch(ctypes.c_void_p(side.cuda_stream), nothing, None)
            main.wait_stream(side)
            tensor.add_(1)

    graphs = [captured(functools.partial(work, has_callbacks)) for has_callbacks in (False, True)]
    rounds = [[_times(graph.replay, 10)[1] / kernels for graph in graphs] for _ in range(15)]
    without, with_them = map(statistics.median, zip(*rounds, strict=True))
    return f"A small kernel in a graph: {without:.1f} µs, or {with_them:.1f} µs behind an empty host callback"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        # The cost comes first, since a process stays slower once torch.profiler has run in it.
        with gpuviz.record(Path(scratch, "start.gpuviz"), nccl=True):
            nccl.start()
        report = [f"{torch.cuda.get_device_name()}, torch {torch.__version__}, NCCL {torch.cuda.nccl.version()}"]
        report += costs(scratch)
        report += [host_callback_cost()] if RANK == 0 else []
        with gpuviz.record(Path(scratch, "run.gpuviz"), nccl=True) as recording:
            report += [f"{kind}: {against_profiler(recording, kind)}" for kind in KINDS]
    if RANK == 0:
        print(*report, sep="\n")
    dist.destroy_process_group()
