"""What a snapshot does not say is not made up."""

import pickle

import pytest
from screen import frame_of
from truth import MIB

import gpuviz
from gpuviz.views.screen import Screen


def save(path, mib, trace=()):
    blocks = [{"size": mib * MIB, "state": "active_allocated"}]
    segment = {"device": 0, "address": 1 << 40, "total_size": mib * MIB, "blocks": blocks}
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(pickle.dumps({"segments": [segment], "device_traces": [list(trace)]}))
    return path


@pytest.mark.parametrize(
    ("names", "ranks", "warning"),
    [
        (["iter_100.pickle", "iter_200.pickle"], [2], "iter_100.pickle: left out"),
        (["step9.pickle", "step10.pickle"], [2], "step9.pickle: left out"),
        (["epoch_0/memory", "epoch_1/memory"], [2], "epoch_0/memory: left out"),
        (["it1/gpu0", "it1/gpu1", "it2/gpu0", "it2/gpu1"], [3, 4], "it1/gpu0: left out"),
        (["after.pickle", "before.pickle"], [1, 2], "nothing says which ranks wrote"),
        (["memory_1759252840", "memory_1759252999"], [1, 2], "nothing says which ranks wrote"),
        (["split_0.pickle", "split_1.pickle"], [1, 2], None),
        (["rank0_step5", "rank1_step5"], [1, 2], None),
    ],
)
def test_one_job_at_two_times_is_not_two_ranks(tmp_path, names, ranks, warning):
    for mib, name in enumerate(names, 1):
        save(tmp_path / name, mib)
    report = gpuviz.open(tmp_path).report()
    assert [(each["rank"], each["allocated"] // MIB) for each in report["devices"]] == list(enumerate(ranks))
    assert warning in report["warnings"][0] if warning else not report["warnings"]


def test_more_allocated_than_reserved_is_warned_of(tmp_path):
    trace = [{"action": action, "addr": 1 << 41, "size": 64 * MIB} for action in ("alloc", "free_completed")]
    (warning,) = gpuviz.open(save(tmp_path / "a", 2, trace)).report()["warnings"]
    assert "64 MiB more is allocated than its segments hold" in warning


def test_an_empty_tab_says_that_the_file_does_not_tell(tmp_path):
    screen = Screen(gpuviz.open(save(tmp_path / "rank0", 2))._run)
    screen.draw(everything=True)
    reasons = [frame_of(screen, tab)["empty"] for tab in ("collectives", "steps", "pinned")]
    assert reasons == ["snapshot", "not_in_file", "pinned_unknown"]
    save(tmp_path / "rank1", 2)
    screen = Screen(gpuviz.open(tmp_path)._run)
    screen.draw(everything=True)
    assert frame_of(screen, "collectives")["why_none"] == "snapshot"
