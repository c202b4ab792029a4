"""Finds GPU memory that grows from step to step in this process, but outside PyTorch's allocator."""

from __future__ import annotations

import numpy as np

from gpuviz.analysis.attribution.loops import Loop, loops, numbered_steps
from gpuviz.analysis.blocks.ledger import driver_at
from gpuviz.analysis.finding import Details, Finding
from gpuviz.session.tables.rows import DriverSample
from gpuviz.session.tables.series import Samples
from gpuviz.session.trace import Trace
from gpuviz.units import MIB, counted, format_size, format_sizes

_FEWEST_RISES = 3  # One or two rises are only a library starting up.
_JAX_SHARE, _CONTEXT_SHARE = (
    0.75,
    0.06,
)  # Shares of the GPU: what JAX preallocates, and the most that CUDA's context adds.
_LARGE_POOL = 1 / 3  # A library's pool is named if it holds this share of the memory outside PyTorch.
_MOSTLY_IDLE = 0.5  # Freeing a pool is advised if less than this share of it is in use.
_KEPT_SHARE = 0.8  # A share of all rises. If less is kept, the memory only fluctuates.
_LATE_SHARE = 0.2  # The share of the growth that must come in the later half of the rises, or it is levelling off.
_STILL_RISING = 0.6  # The last rise must come after this share of the loop.
_FREEING_A_POOL = {
    "CuPy": "cupy.get_default_memory_pool().free_all_blocks() gives the rest back.",
    "JAX": "JAX takes three quarters of a GPU when it starts; XLA_PYTHON_CLIENT_PREALLOCATE=false stops that.",
}
_SMALLEST_GROWTH = 128 * MIB  # CUDA loads kernels when they are first used, which can add tens of MiB.


def _own_account(trace: Trace, device: int, outside: int) -> str | None:
    """What the library with the largest pool reports, if that pool is much of the memory outside PyTorch."""
    pools = (pool for pool in trace.notes.info.get("library_pools", ()) if pool["device"] == device)
    if not (pool := max(pools, key=lambda pool: pool["held"], default=None)) or pool["held"] < _LARGE_POOL * outside:
        return None
    held, in_use = format_sizes(pool["held"], pool["in_use"])
    advice = _FREEING_A_POOL.get(pool["library"], "") if pool["in_use"] < _MOSTLY_IDLE * pool["held"] else ""
    return f"{pool['library']}'s pool holds {held}, of which {in_use} is in use. {advice}".rstrip()


def suspects(trace: Trace, device: int, outside: int, total: int | None = None) -> str:
    """A sentence on which library may hold those bytes, on a GPU that has `total`."""
    if account := _own_account(trace, device, outside):
        return account
    is_jax_sized = total and _JAX_SHARE <= outside / total < _JAX_SHARE + _CONTEXT_SHARE
    if is_jax_sized and "JAX" in trace.notes.info.get("gpu_libraries", ["JAX"]):
        return _FREEING_A_POOL["JAX"]
    if loaded := trace.notes.info.get("gpu_libraries"):
        return f"The process has loaded {' and '.join(loaded)}, whose memory is outside PyTorch's allocator."
    return "Look for a library with its own allocator, such as NCCL, CuPy, JAX or TensorFlow."


def _growth(samples: Samples[DriverSample], loop: Loop) -> tuple[int, int, int] | None:
    """The bytes a step, the bytes in all and the steps that they took, if growth is steady and still going on."""
    step_of = loop.step_at(samples["time"])
    inside = (step_of > 0) & (step_of <= loop.last)  # The first step sets libraries up.
    held, step_of = (samples["own"] - samples["reserved"])[inside], step_of[inside]
    changes = np.diff(held)
    if len(rises := np.flatnonzero(changes > 0) + 1) < _FEWEST_RISES:
        return None
    middle, last = rises[(len(rises) - 1) // 2], rises[-1]
    total, lately, span = held[-1] - held[0], held[last] - held[middle], step_of[last] - step_of[middle]
    if total < max(_SMALLEST_GROWTH, _KEPT_SHARE * changes.clip(0).sum()) or lately < _LATE_SHARE * total or not span:
        return None
    if step_of[last] < (loop.last + 1) * _STILL_RISING:
        return None
    return int(lately // span), int(total), int(step_of[last] - step_of[0])


def _was_given_back(trace: Trace, samples: Samples[DriverSample], end: int, grown: int) -> bool:
    """Whether a later cell has freed most of what grew in a loop that ended then."""
    if not any(span.kind == "cell" and span.start > end for span in trace.notes.ranges.values()):
        return False
    held = samples["own"] - samples["reserved"]
    return bool(held[samples["time"] <= end][-1] - held[-1] > grown / 2)


def leak(trace: Trace, device: int, until: int) -> list[Finding]:
    """The driver must report this process's own usage, since other processes' memory may be growing too."""
    if not (series := trace.notes.driver.get(device)):
        return []
    samples = series.rows[series.rows["own"] >= 0]
    if len(samples) <= _FEWEST_RISES or np.ptp(samples["own"] - samples["reserved"]) < _SMALLEST_GROWTH:
        return []
    # The driver is sampled seldom, so one loop may hold too few samples. Then all the training steps are taken as one.
    for loop in [*loops(trace, device, until), numbered_steps(trace, until)]:
        if len(moments := loop.moments) and (growth := _growth(samples, loop)):
            (rate, held, count), driver = growth, driver_at(trace, device, int(moments[-1]))
            if _was_given_back(trace, samples, int(moments[-1]), held):
                continue
            left = max(driver.total - driver.used, 0) // rate if driver.total and driver.used else None
            pace = f"{format_size(rate)} a step, {format_size(held)} after {counted(count, 'step')}"
            message = f"GPU memory outside PyTorch grows by about {pace}."
            if left is not None:
                message += f" Memory runs out in about {counted(left, 'more step')}."
            details = Details(bytes_per_step=rate, held=held, steps=count, steps_left=left)
            message, time = f"{message} {suspects(trace, device, held)}", int(moments[-1])
            return [Finding("leak", message, [trace.rank], time, "outside_torch", rate, None, device, details)]
    return []
