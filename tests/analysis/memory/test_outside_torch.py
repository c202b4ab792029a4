"""Memory that another library takes, in the same process."""

import ctypes
import importlib.util
import sys
import types

import numpy as np
import pytest
import traces
from traces import MIB, START

import gpuviz
from gpuviz import api
from gpuviz.session.file.writer import Writer
from gpuviz.session.tables.facts import info_rows
from gpuviz.session.tables.rows import DriverSample, Range
from gpuviz.session.tables.step_rows import Step
from gpuviz.units import SECOND

# The MiB outside PyTorch that this process and the others hold, by step.
HEALTHY = {
    "level": lambda step: (500, 0),
    "a library starts once": lambda step: (500 + 4000 * (step > 20), 0),
    "a pool fills early": lambda step: (500 + 200 * min(step, 12), 0),
    "a pool is emptied now and then": lambda step: (500 + 200 * (step % 15), 0),
    "kernels load": lambda step: (500 + 2 * step, 0),
    "a neighbour grows": lambda step: (500, 200 * step),
}


def findings_of(path, held, pools=(), later=()):
    writer, events = Writer(path, traces.header()), traces.as_events(traces.random_rows(0, 10))
    writer.checkpoint(0, events[:0], START)
    writer.events(events)
    writer.notes(info_rows(library_pools=list(pools)))
    for step in range(40):
        time, (own, others) = START + (step + 1) * SECOND, (size * MIB for size in held(step))
        writer.notes([Step(time, time - 1)])
        if step % 3 == 0:
            writer.notes([DriverSample(0, time + 1, 80_000 * MIB, own + others, 64 * MIB, own, others)])
    writer.notes(later)
    writer.close(time + 9)
    return gpuviz.open(path).report()["findings"]


@pytest.mark.parametrize("case", HEALTHY)
def test_what_is_not_a_leak(tmp_path, case):
    assert findings_of(tmp_path / "a.gpuviz", HEALTHY[case]) == []


def test_steady_growth_is_a_leak_at_its_rate(tmp_path):
    (leak,) = findings_of(tmp_path / "a.gpuviz", lambda step: (500 + 1000 * (step > 2) + 50 * step, 77 * (step % 7)))
    assert (leak["kind"], leak["cause"], leak["bytes"]) == ("leak", "outside_torch", 50 * MIB)


@pytest.mark.parametrize(("left", "kinds"), [(2400, ["leak"]), (500, [])])
def test_it_is_no_leak_once_a_later_cell_has_freed_it(tmp_path, left, kinds):
    end = START + 40 * SECOND
    later = [
        Range(1, "cell", 1, end + 3, end + 4),
        DriverSample(0, end + 5, 80_000 * MIB, left * MIB, 64 * MIB, left * MIB, 0),
    ]
    assert [
        each["kind"] for each in findings_of(tmp_path / "a.gpuviz", lambda step: (500 + 50 * step, 0), later=later)
    ] == kinds


@pytest.mark.parametrize(
    ("device", "held", "in_use", "words"),
    [
        (0, 2048, 2048, "CuPy's pool holds 2 GiB, of which 2 GiB is in use."),
        (0, 2048, 1, "free_all_blocks() gives the rest back."),
        (0, 2, 2, "JAX or TensorFlow."),
        (1, 2048, 2048, "JAX or TensorFlow."),
    ],
)
def test_a_library_is_blamed_only_if_its_own_pool_explains_the_growth(tmp_path, device, held, in_use, words):
    pool = {"library": "CuPy", "device": device, "held": held * MIB, "in_use": in_use * MIB}
    (leak,) = findings_of(tmp_path / "a.gpuviz", lambda step: (500 + 50 * step, 0), [pool])
    assert leak["message"].endswith(words)


def keep_cupy_arrays():
    import cupy
    import torch

    with gpuviz.record() as session:
        kept = [torch.empty(9, device="cuda"), cupy.empty(64 * MIB, "uint8")]
        session.pinned()
        return session._run.traces[0].notes.info["library_pools"], len(kept)


@pytest.mark.gpu
def test_cupy_says_what_it_holds(gpu):
    if not importlib.util.find_spec("cupy"):
        pytest.skip("needs CuPy")
    assert gpu.call(keep_cupy_arrays)[0] == [{"library": "CuPy", "device": 0, "held": 64 * MIB, "in_use": 64 * MIB}]


def keep_a_jax_array():
    """Returns whether JAX had started before the job used it, and then the pools."""
    import jax
    import torch

    with gpuviz.record() as session:
        kept = [torch.empty(9, device="cuda")]
        session.pinned()
        had_started = bool(jax._src.xla_bridge._backends)
        kept.append(jax.device_put(np.zeros(64 * MIB, "uint8")).block_until_ready())
        session.pinned()
        return had_started, session._run.traces[0].notes.info["library_pools"]


@pytest.mark.gpu
def test_jax_says_what_it_has_preallocated_and_is_not_started_by_the_question(gpu):
    if not importlib.util.find_spec("jax"):
        pytest.skip("needs JAX")
    gpu.environment["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.05"  # Other tests share the GPU.
    had_started, (pool,) = gpu.call(keep_a_jax_array)
    assert not had_started and (pool["library"], pool["in_use"]) == ("JAX", 64 * MIB) and pool["held"] > 256 * MIB


def leak_through_the_runtime():
    import torch

    sys.modules["cupy"] = types.ModuleType("cupy")
    with gpuviz.record() as session:
        for step in range(10):
            with gpuviz.mark(f"step {step}"):
                torch.empty(9, device="cuda")
                ctypes.CDLL(None).cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(128 * MIB))
                session.pinned()  # Reading takes a sample, which is otherwise done once a second.
    return api.report_text(session, session.report())


def test_a_live_job_names_the_library_that_it_has_loaded(fake_gpus):
    text = fake_gpus.call(leak_through_the_runtime)
    assert "outside PyTorch grows by about 128 MiB a step" in text and "has loaded CuPy" in text
    assert "Outside PyTorch: 1.54 GiB in this process, 100 MiB in others" in text
