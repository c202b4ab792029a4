"""A recording says which collectives it lacks, and how to see them."""

import sys
import types

import pytest
from generated import MS, Rank
from typer.testing import CliRunner

import gpuviz
from gpuviz.capture.collectives import bypassing
from gpuviz.cli import app
from gpuviz.session.tables.communicators import BYPASSING_LIBRARIES
from gpuviz.session.tables.facts import info_rows

VLLM = ["vllm_nccl", "vllm_all_reduce"]


def job(folder, *facts):
    for number, own in enumerate(facts):
        rank = Rank(folder, number, {})
        rank.writer.notes(info_rows(**own))
        rank.close(MS)
    return gpuviz.open(folder)


def unseen(session):
    return {each["kind"]: each for each in session.report()["collectives"]["unseen"]}


def test_vllm_is_named_with_the_way_to_see_each_kind_of_call(tmp_path):
    found = unseen(session := job(tmp_path / "run", *[{"bypassing_libraries": VLLM}] * 2))
    assert "vLLM's pynccl" in found["direct"]["message"] and "gpuviz run --nccl" in found["direct"]["message"]
    assert "--disable-custom-all-reduce" in found["kernels"]["message"] and found["kernels"]["ranks"] == [0, 1]
    assert unseen(gpuviz.open(session.export(tmp_path / "shared.gpuviz", redact=True))) == found
    result = CliRunner().invoke(app, ["report", str(tmp_path / "run"), "--fail-on", "hang"])
    assert "vLLM's pynccl" in result.output and result.exit_code


@pytest.mark.parametrize(
    ("facts", "kinds"),
    [
        ([{"bypassing_libraries": VLLM, "nccl_plugin": "on"}] * 2, {"kernels"}),
        ([{"bypassing_libraries": VLLM}], set()),  # One rank has nobody to call.
        ([{"collectives_unseen": True}] * 2, {"all"}),
        ([{"bypassing_libraries": ["from a later release", 7], "unseen_graphs": 3, "nccl_plugin": []}] * 2, set()),
        ([{}] * 2, set()),
    ],
)
def test_only_what_is_missing_is_named(tmp_path, facts, kinds):
    assert unseen(job(tmp_path, *facts)).keys() == kinds


def test_a_rank_whose_plugin_did_not_load_is_named(tmp_path):
    found = unseen(job(tmp_path, *({"bypassing_libraries": VLLM[:1], "nccl_plugin": s} for s in ("on", "too_late"))))
    assert found["direct"]["ranks"] == [1] and found["direct"]["message"].startswith("On rank 1: ")
    assert "before `init_process_group`" in found["direct"]["message"]


def test_every_library_that_is_looked_for_has_a_title(monkeypatch):
    assert bypassing.loaded() == []
    for modules in bypassing._MODULES.values():
        monkeypatch.setitem(sys.modules, modules[0], types.ModuleType(modules[0]))
    assert bypassing.loaded() == list(BYPASSING_LIBRARIES)


def load_a_library():
    with gpuviz.record("a.gpuviz") as session:
        import torch.distributed as dist
        import torch.testing._internal.distributed.fake_pg  # noqa: F401 (it registers the backend)

        dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=2)
        sys.modules["deep_ep"] = types.ModuleType("deep_ep")
    return session.report()["collectives"]["unseen"]


def test_a_recording_notes_a_library_as_it_is_loaded(cpu, built_hooks):
    (found,) = cpu.call(load_a_library)
    assert found["kind"] == "kernels" and "DeepEP" in found["message"]
