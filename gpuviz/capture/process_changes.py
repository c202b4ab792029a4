"""The one table of what gpuviz does to a process that it records. GPUVIZ_OFF=NAME,NAME leaves rows out.

Code that makes a change asks `is_off` first, and then calls `applied` and `undone`, which GPUVIZ_DEBUG=1 shows.
docs/reference/process.md and `gpuviz doctor` print the table.
"""

from __future__ import annotations

import functools
import os
from typing import NamedTuple

from gpuviz.diagnostics import log
from gpuviz.terminal import say

VARIABLE = "GPUVIZ_OFF"


class ProcessChange(NamedTuple):
    name: str
    what: str
    lost: str  # What a recording lacks without it.
    remains: str | None = None  # What is left of it once recording stops. None means that it is undone.

    @property
    def at_stop(self) -> str:
        return self.remains or "Reverted."


CHANGES = (
    # Memory.
    ProcessChange(
        "allocator_tracker",
        "Adds a callback to the GPU's caching allocator.",
        "Single GPU allocations. Only totals are sampled.",
        "The callback stays and returns at once, since torch cannot remove one.",
    ),
    ProcessChange(
        "memory_history",
        "Turns on PyTorch's memory history, in history mode only.",
        "Single GPU allocations in that mode. Only totals are sampled.",
    ),
    ProcessChange(
        "cpu_allocator",
        "Wraps the CPU allocator, if CPU tensors are recorded.",
        "CPU tensors.",
        "The allocator is restored. Tensors that were made meanwhile keep a deleter that only forwards.",
    ),
    ProcessChange(
        "pinned_allocator",
        "Wraps the allocator of pinned memory.",
        "Pinned blocks. Their totals remain.",
        "The allocator is restored. Tensors that were pinned meanwhile keep a deleter that only forwards.",
    ),
    ProcessChange(
        "operator_callbacks",
        "Adds RecordFunction callbacks to each thread that allocates.",
        "Operators, shapes, the optimizer's steps, their times, DataLoaders, and the forward line of a backward block.",
        "Each callback removes itself when its thread next calls it.",
    ),
    ProcessChange(
        "import_tables",
        "Redirects the functions that create or reshape a tensor, run a backward pass, open a profiler range, "
        "tell a module whether it is traced, capture or replay a CUDA graph, and return the CPU allocator, "
        "in the import tables of torch's libraries.",
        "Some shapes, bare CPU storages, models' calls, each step's passes and GPU time, "
        "and all of `cuda_waits` and `transfers`.",
    ),
    ProcessChange(
        "cuda_waits",
        "Redirects the four CUDA functions that wait, in the same tables, once collectives overlap compute.",
        "The time that those collectives leave exposed.",
    ),
    ProcessChange(
        "transfers",
        "Redirects the runtime's functions that copy and synchronise, in the same tables, and asks whether a copy's "
        "host memory is pinned.",
        "Copies between host and GPU, waits, the time blocked in them, and the `waits` and `pageable` hints.",
    ),
    ProcessChange(
        "cuda_events",
        "Records CUDA events at each change of phase and around collectives, and polls them from native threads.",
        "The GPU's time for each step, and measured times of collectives.",
        "No more are recorded. The events and one idle stream on each GPU are kept for reuse.",
    ),
    ProcessChange(
        "line_samples",
        "Reads the main thread's stack ten times a second, while that thread takes steps.",
        "The line of a slow input that is not a DataLoader.",
    ),
    ProcessChange(
        "code_dealloc",
        "Watches for the death of Python code objects. On Python 3.11 it wraps their type's `tp_dealloc`.",
        "Python stacks, and shapes unless `shapes=True`.",
    ),
    ProcessChange(
        "module_references",
        "Holds a weak reference to each module that it knows of. It takes most in a pending call on the main thread.",
        "The modules of blocks, the facts of models, and the names of parameters.",
    ),
    ProcessChange(
        "driver_queries",
        "Starts NVML or AMD SMI, and asks it for each GPU's memory and utilisation.",
        "Memory outside PyTorch, that of other processes, utilisation, and the `waits` and `pageable` hints.",
        "NVML is shut down. AMD SMI stays, since torch uses it too.",
    ),
    ProcessChange(
        "host_sampler",
        "Starts a thread that reads `/proc`, `/dev/shm`'s size, the cgroup's files and `mallinfo2`.",
        "Host and shared memory, their leaks, and the cause of a kill.",
    ),
    ProcessChange(
        "loader_workers",
        "Wraps the constructor of a DataLoader's iterator, to see its workers and its pinning thread.",
        "The loader's line for pinned batches and for workers, and which children are workers.",
    ),
    # Collectives.
    ProcessChange(
        "collective_kernels",
        "Adds a kernel to each `c10d::` operator, once there is a process group.",
        "All collectives, and so hangs and stragglers.",
        "The kernels stay and only forward, since removing one is unsafe while other threads run.",
    ),
    ProcessChange(
        "symm_mem_kernels",
        "Adds such a kernel to the collectives among the `symm_mem::` operators, with an import hook for later ones.",
        "The collectives of symmetric memory.",
        "The kernels stay and only forward. The import hook may stay, and does nothing.",
    ),
    ProcessChange(
        "nccl_plugin",
        "With `--nccl` only: sets `NCCL_PROFILER_PLUGIN`, so that NCCL reports each call and kernel to gpuviz.",
        "Calls made straight to NCCL, and measured times of collectives in CUDA graphs.",
        "The variable is removed, and NCCL reports no new call. A graph that was captured keeps NCCL's host callbacks.",
    ),
    ProcessChange(
        "nccl_timing",
        "Turns on NCCL's timing in each group that makes asynchronous calls.",
        "Measured times of those calls. They are estimated.",
        "It stays on, since the job may have asked for it too.",
    ),
    ProcessChange(
        "nccl_internals",
        "Reads private members of torch's NCCL backend: a call's events, stream and error.",
        "Measured times of asynchronous calls, and NCCL's name for an error.",
    ),
    ProcessChange(
        "work_wrapper",
        "Wraps the `Work` of a call that has no future, such as gloo's `send` and `recv`.",
        "When those calls end, and hangs in them.",
    ),
    ProcessChange(
        "group_functions",
        "Wraps the functions that create, abort and destroy process groups, and `register_mem_pool`.",
        "A group's first calls and its end, registered pools, and workers that use only gloo.",
    ),
    ProcessChange(
        "coalescing",
        "Wraps the methods of `ProcessGroup` that start and end coalescing.",
        "Measured times of coalesced calls, such as those of `batch_isend_irecv`.",
    ),
    ProcessChange(
        "graph_capture",
        "Wraps `CUDAGraph.capture_begin` and `capture_end`, to leave CUDA events alone in between.",
        "Measured times of all collectives on a GPU, which are estimated, and all of `graph_replays`.",
    ),
    ProcessChange(
        "graph_replays",
        "Wraps `CUDAGraph.replay`, and records a CUDA event before and after each graph that holds a collective.",
        "The collectives in CUDA graphs, and hangs in them.",
    ),
    ProcessChange(
        "stack_samples",
        "Reads the main thread's stack once a second, while there is a process group.",
        "What an absent rank was doing.",
    ),
    ProcessChange(
        "terminate_handler",
        "Sets a `std::terminate` handler that writes what is queued, and then calls the earlier handler.",
        "The last moments of a rank that gloo or NCCL aborts.",
    ),
    # Python.
    ProcessChange(
        "compile_functions",
        "Wraps the methods by which `torch.compile` sets up a backend and hands it a graph.",
        "The modules and lines behind Inductor's code.",
        "The methods are restored. An import hook may stay, and does nothing.",
    ),
    ProcessChange("exec_functions", "Wraps `os.execv` and `os.execve`.", "The last half second before an exec."),
    ProcessChange("gc_callback", "Adds a function to `gc.callbacks`.", "Garbage-collection pauses."),
    ProcessChange(
        "heap_scans",
        "Scans Python's heap now and then, holding the GIL, for optimizers and modules.",
        "Optimizers' options and state, models that have not run, and the names of modules that run on other threads.",
        "Nothing is left after a scan.",
    ),
    ProcessChange(
        "holder_search",
        "Walks the job's objects with the garbage collector paused: at an OOM, at the end, when asked, "
        "and at the start if the GPU holds tensors.",
        "Which variable holds a tensor, and the roles of older blocks.",
        "Nothing is left after a search.",
    ),
    ProcessChange(
        "ipython_events",
        "Adds IPython callbacks before and after each cell, as `%load_ext gpuviz` does, and registers `%gpuviz`.",
        "Cells, and the card under a cell that runs out of memory.",
        "The callbacks are removed. `%gpuviz` stays, since findings advise it.",
    ),
    ProcessChange(
        "import_hook",
        "Adds an import hook for torch, if `gpuviz.record` comes before that import.",
        "Up to half a second after the import.",
        "The hook stays and does nothing.",
    ),
    ProcessChange(
        "child_processes",
        "Sets `PYTHON_GPUVIZ_PARENT` and puts a `sitecustomize` on `PYTHONPATH`, when recording to a folder.",
        "Child processes, such as those of `mp.spawn`.",
    ),
    ProcessChange(
        "fork_wait",
        "Delays a fork by up to a second, until gpuviz's thread holds no lock.",
        "Nothing, but a forked child may inherit a held lock of Arrow's or torch's.",
    ),
    ProcessChange(
        "exit_alarm",
        "Borrows `SIGALRM` at exit, to limit the search for problems and the summary to 1.5 s each.",
        "Nothing, but exit may take longer.",
    ),
    ProcessChange(
        "heartbeat",
        "Runs a native thread that writes to the recording while Python is stuck.",
        "What happens while another thread holds the GIL.",
    ),
)
_NAMES = [change.name for change in CHANGES]


def _asked(value: str) -> list[str]:
    return value.lower().replace(",", " ").split()


def turned_off() -> list[str]:
    """The rows that GPUVIZ_OFF names now, in the table's order."""
    asked = _asked(os.environ.get(VARIABLE, ""))
    return [name for name in _NAMES if name in asked]


def left_out() -> dict[str, str]:
    """What is lost with each row that is off, for the recording to say."""
    return {change.name: change.lost for change in CHANGES if is_off(change.name)}


def complaint() -> str | None:
    """What is wrong with GPUVIZ_OFF, if anything."""
    unknown = [name for name in _asked(os.environ.get(VARIABLE, "")) if name not in _NAMES]
    if not unknown:
        return None
    return f"{VARIABLE} has no {' or '.join(map(repr, unknown))} to turn off. Its names are {', '.join(_NAMES)}."


@functools.cache
def _say_once(text: str) -> None:
    say(text)


@functools.cache
def _log_left_out(name: str) -> None:
    log.debug("left out %s, as %s asks", name, VARIABLE)


def _checked(name: str) -> str:
    if name not in _NAMES:
        raise KeyError(f"{name} is not in the table of changes")
    return name


def is_off(name: str) -> bool:
    if text := complaint():
        _say_once(text)
    if _checked(name) not in turned_off():
        return False
    _log_left_out(name)
    return True


def why_missing(name: str) -> str:
    """The cause to give for whatever depends on a row that is off."""
    return f"{VARIABLE} leaves out {_checked(name)}"


def applied(name: str) -> None:
    log.debug("applied %s", _checked(name))


def undone(name: str) -> None:
    remains = CHANGES[_NAMES.index(name)].remains
    log.debug(f"stopped using {name}. {remains}" if remains else f"undid {name}")
