"""Predictions from recordings that the first release made on real GPUs, against PyTorch's counters in real runs."""

import pytest
from processes import ROOT

import gpuviz

GIB = 1 << 30
# Peak allocated and reserved bytes.
TRUTH = {
    ("llama", "5x"): (7159051264, 7853834240),
    ("llama", "checkpointed"): (2196255232, 2860515328),
    ("llama", "sgd"): (1803926528, 2092957696),
    ("llama", "fused"): (2647648768, 2782920704),
    ("resnet", "5x"): (9067350528, 10856955904),
    ("resnet", "checkpointed"): (1212231680, 1400897536),
    ("resnet", "sgd"): (1980286976, 2357198848),
    ("resnet", "fused"): (2177001984, 2394947584),
}
LAYERS = {"llama": "model.layers.*", "resnet": "layer*.*"}


def recording(name):
    return gpuviz.open(ROOT / f"tests/data/trained/{name}.gpuviz")


@pytest.mark.parametrize(("model", "change"), TRUTH)
def test_each_change_from_one_recording(model, change):
    options = {"5x": {"batch_scale": 5}, "checkpointed": {"checkpoint": LAYERS[model]}}.get(
        change, {"optimizer": change}
    )
    predicted, (allocated, reserved) = recording(f"{model}-x1").what_if(**options), TRUTH[model, change]
    assert (
        predicted["peak_allocated"] == pytest.approx(allocated, rel=0.01)
        and predicted["low"] <= allocated <= predicted["high"]
    )
    assert predicted["peak_reserved"] == pytest.approx(reserved, rel=0.05)


def test_five_times_the_batch_from_two_recordings():
    predicted = recording("llama-x1").what_if(batch_scale=5, also=recording("llama-x2"))
    assert [predicted["peak_allocated"], predicted["peak_reserved"]] == pytest.approx(TRUTH["llama", "5x"], rel=0.01)
    assert predicted["high"] - predicted["low"] < 0.04 * predicted["peak_allocated"]


@pytest.mark.parametrize("model", LAYERS)
def test_a_first_forward_pass_that_fails_gives_a_floor_and_a_batch_that_fits(model):
    (oom,), (needed, _) = recording(f"{model}-x5-oom").report()["findings"], TRUTH[model, "5x"]
    assert oom["needs_is_floor"] and 0.8 * needed <= oom["needs"] <= needed and oom["conf"] is None
    (one,), fix = recording(f"{model}-x1").report()["devices"], oom["fixes"][0]
    between = one["peak_allocated"] + (needed - one["peak_allocated"]) * (5 * fix["batch_scale"] - 1) / 4
    assert fix["low"] <= between <= fix["high"] <= oom["limit"]


def test_a_setting_that_serves_the_request_does_not_fit_the_step():
    session = recording("trainer-batch8-checkpointed-oom")
    (oom,) = session.report()["findings"]
    assert (oom["cause"], oom["conf"], oom["needs_is_floor"]) == ("capacity", None, False)
    assert oom["needs"] == pytest.approx(27.26 * GIB, rel=0.01) and session.what_if("expandable_segments:True")["oom"]
    with pytest.raises(gpuviz.GpuvizError, match="already checkpoints"):
        session.what_if(checkpoint="model.layers.*")


def test_an_evaluation_without_no_grad():
    (hint,) = recording("eval-with-grad").report()["findings"]
    assert hint["cause"] == "unused_graph" and hint["saving"] == pytest.approx((4.07 - 1.27) * GIB, rel=0.03)
