"""Memory that another library takes, in the same process."""

import ctypes
import sys
import types

import pytest
import traces
from traces import MIB, START

import gpuviz
from gpuviz import api
from gpuviz.session.rows import DriverSample, Step
from gpuviz.session.writer import Writer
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


def findings_of(path, held):
    writer, events = Writer(path, traces.header()), traces.as_events(traces.random_rows(0, 10))
    writer.checkpoint(0, events[:0], START)
    writer.events(events)
    for step in range(40):
        time, (own, others) = START + (step + 1) * SECOND, (size * MIB for size in held(step))
        writer.notes([Step(time, time - 1)])
        if step % 3 == 0:
            writer.notes([DriverSample(0, time + 1, 80_000 * MIB, own + others, 64 * MIB, own, others)])
    writer.close(time + 2)
    return gpuviz.open(path).report()["findings"]


@pytest.mark.parametrize("case", HEALTHY)
def test_what_is_not_a_leak(tmp_path, case):
    assert findings_of(tmp_path / "a.gpuviz", HEALTHY[case]) == []


def test_steady_growth_is_a_leak_at_its_rate(tmp_path):
    (leak,) = findings_of(tmp_path / "a.gpuviz", lambda step: (500 + 1000 * (step > 2) + 50 * step, 77 * (step % 7)))
    assert (leak["kind"], leak["cause"], leak["bytes"]) == ("leak", "outside_torch", 50 * MIB)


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
