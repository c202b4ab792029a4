"""Real GPUs' recordings of jobs that no rule was tuned on, against torch's own figures."""

import json
import math

import pytest
from processes import ROOT

import gpuviz
from gpuviz.analysis.attribution.shapes import size_of

FOLDER = ROOT / "tests/data/held-out"
TRUTH = json.loads((FOLDER / "truth.json").read_text())


@pytest.mark.parametrize("job", TRUTH)
def test_peaks_and_roles_are_exact_and_shapes_fill_their_blocks(job):
    session, truth = gpuviz.open(FOLDER / f"{job}.gpuviz"), TRUTH[job]
    (device,) = session.report()["devices"]
    assert (device["peak_allocated"], device["peak_reserved"]) == (truth["peak_allocated"], truth["peak_reserved"])
    at_peak = session.allocations(start=device["peak_at"], end=device["peak_at"]).to_pylist()

    def requested(role):
        return sum(block["requested"] for block in at_peak if block["role"] == role)

    assert requested("optimizer state") == truth["optimizer_state"]
    assert requested("parameters") == pytest.approx(truth["parameters"], rel=1e-4)  # Buffers count as parameters.
    shaped = [block for block in at_peak if block["shape"] is not None]
    assert all(math.prod(each["shape"]) * size_of(each["dtype"], ()) == each["requested"] for each in shaped)
    assert sum(block["size"] for block in shaped) >= 0.9 * truth["peak_allocated"]


@pytest.mark.parametrize("job", TRUTH)
def test_a_healthy_job_has_no_problem_and_the_model_replays_it_to_the_byte(job):
    session, truth = gpuviz.open(FOLDER / f"{job}.gpuviz"), TRUTH[job]
    assert [finding for finding in session.report()["findings"] if finding["severity"] == "problem"] == []
    replayed = session.what_if("")
    assert (replayed["peak_allocated"], replayed["peak_reserved"]) == (truth["peak_allocated"], truth["peak_reserved"])
