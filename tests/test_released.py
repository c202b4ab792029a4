"""Every name, argument, flag, column and key that has been released keeps working. Add to this file; never remove."""

import dataclasses
import inspect
import re

import pytest
import traces
import typer
from processes import ROOT, Python

import gpuviz
from gpuviz import cli, hooks
from gpuviz.core import Action
from gpuviz.views.screen import VIEWS

SIGNATURES = {
    "record": "path=None, *, cpu=None, max_disk=None, overwrite=False, shapes=None, nccl=False",
    "fit": "step, *, capacity=None, most=None",
    "measure": "step, *, steps=3, capacity=None",
    "open": "path, *, follow=False",
    "mark": "name",
    "step": "",
    "show": "session, *, views=None",
    "layout": "session, doc, *, views=None",
    "serve": "session, *, host='127.0.0.1', port=0, token=None, prefix='', allow_origins=()",
    "diff": "a, b",
    "Session.report": "self, *, hang_after=8",
    "Session.allocations": "self, *, rank=None, device=None, start=None, end=None",
    "Session.segments": "self, *, at=None, rank=None, device=None",
    "Session.host": "self, *, rank=None, start=None, end=None",
    "Session.pinned": "self, *, rank=None, start=None, end=None",
    "Session.collectives": "self, *, rank=None, device=None, start=None, end=None",
    "Session.transfers": "self, *, rank=None, start=None, end=None",
    "Session.steps": "self, *, rank=None, start=None, end=None",
    "Session.metrics": "self",
    "Session.holders": "self, address",
    "Session.variables": "self",
    "Session.what_if": "self, conf=None, *, capacity=None, rank=None, device=None, batch=None, batch_scale=None, "
    "checkpoint=None, optimizer=None, also=None, sizes=None, gpus=None",
    "Session.export": "self, path, *, start=None, end=None, ranks=None, redact=False",
    "Session.stop": "self",
    "hooks.register_allocator_hook": "f, *, actions=None",
    "hooks.register_collective_start_hook": "f",
    "hooks.register_collective_end_hook": "f",
    "hooks.register_process_group_hook": "f",
    "hooks.Handle.remove": "self",
}
FLAGS = {
    "run": "-o --output -m --cpu --no-cpu --max-disk --overwrite --shapes --no-shapes --nccl --quiet",
    "fit": "--capacity --most --json --vary",
    "measure": "-o --output --steps --capacity --json",
    "report": "--json --fail-on --max-peak --hang-after --follow",
    "what-if": "--conf --capacity --rank --device --json --batch --batch-scale --checkpoint --optimizer --also "
    "--sizes --gpus",
    "view": "--host --port --token --prefix --allow-origin --browser --no-browser",
    "export": "--start --end --ranks --redact",
    "diff": "--json",
    "list": "--json",
    "doctor": "",
    "demo": "",
}
COLUMNS = {
    "allocations": "rank device address size requested stream pool thread allocated_at free_requested_at freed_at "
    "file line function module phase cell stack role operator dtype shape",
    "segments": "rank device segment segment_size expandable stream pool address size requested state file line "
    "function module role operator dtype shape",
    "transfers": "rank step kind pinned calls bytes blocked file line function",
    "steps": "rank step started_at ended_at peak_allocated between forward backward optimizer communication waiting "
    "exposed gc blocked gpu_busy",
    "host": "rank time resident children total shared shared_limit pinned free limit",
    "pinned": "rank time held in_use cached blocks pin_calls pin_ns",
    "collectives": "rank device group group_size sequence operation dtype bytes output_bytes peer stream issued_at "
    "started_at ended_at estimated captured source error file line function module phase stack",
}
KEYS = {
    "devices": "rank device name events allocated reserved peak_at peak_allocated peak_reserved dropped inexact ooms "
    "total used outside_torch other_processes limit peak_parts",
    "pinned": "rank held peak_held",
    "processes": "rank job attempt host pid start end clock_offset collectives collectives_dropped gc_pauses "
    "gc_pause_ns mode mode_notice finished failure steps marks versions allocator_settings",
}
FINDING_KEYS = "kind message cause ranks bytes site time notes severity device"
MIB = traces.MIB


def has(found, released):
    return set(released.split()) <= set(found)


@pytest.fixture(scope="module")
def session():
    return gpuviz.open(ROOT / "notebooks/gpt2-h100.gpuviz")


@pytest.mark.parametrize(("name", "released"), SIGNATURES.items())
def test_functions_keep_their_arguments_and_defaults(name, released):
    now = inspect.signature(eval(f"gpuviz.{name}")).parameters
    then = inspect.signature(eval(f"lambda {released}: None")).parameters
    for position, old in enumerate(then.values()):
        assert now[old.name].kind == old.kind and old.default in (old.empty, now[old.name].default)
        assert old.kind == old.KEYWORD_ONLY or list(now)[position] == old.name
    assert all(now[added].default is not now[added].empty for added in now.keys() - then.keys())


@pytest.mark.parametrize(("command", "released"), FLAGS.items())
def test_commands_keep_their_flags(command, released):
    parameters = typer.main.get_command(cli.app).commands[command].params
    assert has([flag for each in parameters for flag in (*each.opts, *each.secondary_opts)], released)


@pytest.mark.parametrize(("table", "released"), COLUMNS.items())
def test_tables_keep_their_columns(session, table, released):
    assert has(getattr(session, table)(rank=0).column_names, released)


def test_results_keep_their_keys(session):
    report = session.report()
    assert has(
        report, "version mode devices pinned collectives findings processes warnings earlier_attempts other_jobs"
    )
    assert all(has(report[part][0], released) for part, released in KEYS.items())
    assert has(report["collectives"], "count groups unseen") and has(
        report["devices"][0]["peak_parts"][0], "role bytes modules"
    )
    assert has(session.what_if(""), "conf peak_reserved peak_allocated oom retries capacity rank device export notes")
    assert has(session.what_if(), "low high basis change")
    assert has(gpuviz.diff(session, session).column_names, "owner file line function module phase code a b change")


def test_findings_keep_their_keys(tmp_path):
    rows = [(1, Action.SEGMENT_ALLOC, 100 * MIB, 100 * MIB, 0)]
    for step in range(12):
        rows += [(10 * step + 2, Action.ALLOC, (100 + 8 * step) * MIB, 8 * MIB, 4)]
        rows += [(10 * step + 3 + n, action, 199 * MIB, MIB, 8) for n, action in enumerate(list(Action)[:3])]
    traces.write(tmp_path / "a.gpuviz", [*rows, (200, Action.OOM, 0, 8 * MIB, 4)])
    oom, leak = gpuviz.open(tmp_path / "a.gpuviz").report()["findings"]
    assert has(
        oom, f"{FINDING_KEYS} missing limit limit_inferred conf owners survived count needs needs_is_floor fixes"
    )
    assert has(leak, f"{FINDING_KEYS} held steps steps_left") and has(leak["site"], "file line function")


def test_hooks_views_and_formats_keep_their_names(session, tmp_path):
    fields = {
        hooks.AllocatorEvent: "action time rank device address size requested stream pool thread file line function "
        "module phase cell stack",
        hooks.CollectiveEvent: f"members {COLUMNS['collectives']}",
        hooks.ProcessGroupEvent: "action time rank group members backend description",
    }
    assert all(has([field.name for field in dataclasses.fields(kind)], released) for kind, released in fields.items())
    actions = "alloc free_requested free_completed segment_alloc segment_free segment_map segment_unmap snapshot oom"
    assert has(hooks.allocator.ACTIONS, f"{actions} annotate") and has(dir(hooks.Handle), "dropped __enter__")
    assert has(VIEWS, "timeline segments owners pinned collectives steps findings code variables")
    assert has(gpuviz.api.WRITERS, ".html .gpuviz .pickle .json .parquet")
    with gpuviz.serve(session) as dashboard:
        assert has(dir(dashboard), "url stop") and has(dir(session), "path __enter__")


def test_magics_keep_their_words(cpu):
    lines = ["", "--cpu", "report", "release", "export a.gpuviz", "export b.html --redact", "stop", "open a.gpuviz"]
    cells = ["%load_ext gpuviz", "import torch", *(f"%gpuviz {line}\nx = torch.ones(9)" for line in lines)]
    cells += ["%gpuviz diff a.gpuviz a.gpuviz", "%%gpuviz --cpu\nx = torch.ones(9)", "%unload_ext gpuviz"]
    script = "import IPython\nshell = IPython.InteractiveShell.instance()\n"
    script += f"for cell in {cells}: shell.run_cell(cell).raise_error()"
    assert re.search(r"Wrote \S+b\.html.*Peak allocated", cpu.run("-c", script), re.DOTALL)


def test_importing_gpuviz_loads_next_to_nothing(tmp_path):
    loaded = Python(tmp_path, {}).run("-c", "import gpuviz, sys; print(*sys.modules)").split()
    heavy_or_ours = {name for name in loaded if name.startswith(("gpuviz", "numpy", "pyarrow"))}
    assert heavy_or_ours == {"gpuviz", "gpuviz.errors", "gpuviz.terminal"}


def test_the_version_is_the_packages_and_has_a_changelog(tmp_path):
    assert Python(tmp_path, {}).run("-m", "gpuviz", "--version") == f"gpuviz {gpuviz.__version__}\n"
    assert f"\n## {gpuviz.__version__}\n" in (ROOT / "CHANGELOG.md").read_text()
