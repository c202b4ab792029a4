"""Makes a recording safe to share. Only what the allow-lists below name is kept.

A table, a fact or a header key that is not listed is dropped. In a listed table, numbers are kept, and each field that
holds text is blanked unless it is listed with a rule. So anything new is left out until someone adds it here.
"""

from __future__ import annotations

from typing import Any, cast

from gpuviz.session.copies import COPIED_AFTER_A_KILL, COPIED_WHILE_RUNNING
from gpuviz.session.file.header import Header
from gpuviz.session.tables import facts, group_rows, host_rows, model_rows, rows, step_rows
from gpuviz.session.tables.communicators import BYPASSING_LIBRARIES, PLUGIN_PROBLEMS
from gpuviz.session.tables.rows import Note
from gpuviz.session.tables.transfers import Transfer, Utilisation
from gpuviz.session.trace import Trace

from . import redaction_rules as rule
from .redaction_rules import Names, Rule

KEPT_TABLES: dict[type[Note], dict[str, Rule]] = {
    rows.FrameRow: {"file": rule.file, "function": rule.code_name},
    rows.CellFileRow: {"file": rule.file},
    rows.ModuleRow: {"name": rule.code_name},
    model_rows.TensorRow: {"role": rule.role, "module": rule.code_name, "dtype": rule.dtype},
    rows.ShapeRow: {"operator": rule.matching(r"aten::\w+"), "dtype": rule.dtype},
    rows.CompiledRow: {"module": rule.optional(rule.code_name), "stack": rule.stack_without_text},
    model_rows.ModelRow: {"name": rule.code_name, "modules": rule.paths_and_classes},
    model_rows.OptimizerRow: {"name": rule.code_name, "package": rule.code_name, "options": rule.optimizer_options},
    model_rows.ModuleFacts: {
        "kind": rule.code_name,
        "builtin": rule.optional(rule.code_name),
        "parameters": rule.parameters,
        "checkpoint_method": rule.matching(r"(activation|gradient)_checkpointing_enable|enable_gradient_checkpointing"),
        "attention": rule.matching(r"eager|sdpa|flex_attention|flash_attention_\d"),
    },
    model_rows.InputsRow: {"tensors": rule.dtypes_and_shapes},
    rows.DeviceRow: {"properties": rule.device_properties},
    group_rows.LabelRow: {"text": rule.label},
    group_rows.GroupRow: {
        "name": rule.group,
        "packed_members": rule.members,
        "backend": rule.matching(r"(cpu:|cuda:|nccl|gloo|mpi|ucc|xccl|undefined|,)+"),
        "description": rule.matching(r"default_pg|undefined|mesh_(dp|tp|pp|cp|ep|shard|replicate|dim|default|\d|_)+"),
    },
    rows.CommunicatorRow: {"name": rule.group, "description": rule.replaced_by("")},
    group_rows.DestroyedRow: {"group": rule.group},
    group_rows.ProgressRow: {"group": rule.group},
    group_rows.RegisteredRow: {"pool": rule.matching(r"all|private|\(\d+, \d+\)", "")},
    rows.Range: {"kind": rule.matching("cell|mark", "mark"), "name": rule.numbered("mark ")},
    rows.Loss: {"message": rule.replaced_by("a part of the recording is lost")},
    rows.Thinned: {"table": rule.matching("marks|steps|calls|fetches|pauses|ooms", "")},
    rows.SettingsRow: {"text": rule.allocator_settings},
    # These hold only numbers.
    **{kind: {} for kind in (host_rows.HostSample, host_rows.ChildSample, host_rows.HostError)},
    **{kind: {} for kind in (Transfer, Utilisation)},
    **{kind: {} for kind in (rows.StackRow, rows.OwnerRow, rows.Origin, rows.FatalRow, rows.Oom, rows.Gap)},
    **{
        kind: {}
        for kind in (step_rows.Step, step_rows.DeviceStep, step_rows.Pause, rows.Retries, group_rows.DroppedCalls)
    },
    rows.LineSample: {},
    **{
        kind: {}
        for kind in (
            rows.PinnedSample,
            rows.DriverSample,
            step_rows.Call,
            step_rows.Fetch,
            model_rows.LoaderRow,
            model_rows.Census,
        )
    },
}

KEPT_FACTS: dict[str, Rule] = {
    **dict.fromkeys(("rank", "cpu", "succeeded", "saw_every_pin", "untimed", "kernel", "wsl"), rule.numbers),
    **dict.fromkeys((COPIED_WHILE_RUNNING, COPIED_AFTER_A_KILL), rule.numbers),
    "where_since": rule.numbers,
    "ended_by": rule.numbers,
    "mode": rule.fallback_mode,
    "left_out": rule.switches,
    "collectives_unseen": rule.numbers,
    "nccl_plugin": rule.matching("|".join(["on", *PLUGIN_PROBLEMS])),
    "bypassing_libraries": rule.those_among(BYPASSING_LIBRARIES),
    "unseen_graphs": rule.those_among(("older", "foreign")),
    "error": rule.error_type,
    "command_error": rule.replaced_by("the command failed"),
    "rendezvous": rule.numbered("rendezvous"),
    "versions": rule.versions,
    "driver": rule.version,
    "folders": rule.replaced_by(rule.FOLDERS),
    "settings_variable": rule.matching(r"PYTORCH_(CUDA_|HIP_)?ALLOC_CONF"),
    "vllm": rule.matching("loaded|sleeps"),
    "gpu_libraries": rule.gpu_libraries,
    "where": rule.timed_stack,
    "trainer": rule.trainer,
    "measured": rule.measurement,
    "stays": rule.timed_stacks,
    "raised": rule.timed_error,
    "ties": rule.matching("LOWEST_ADDRESS|OLDEST_BLOCK|OLDEST_SEGMENT"),
}

KEPT_IN_HEADER: dict[str, Rule] = {
    **dict.fromkeys(("time", "descendant", "attempt", "rank", "world_size", "imported", "upload_lag"), rule.numbers),
    "mode": rule.matching("native|history|counters|snapshot|profiler|flight_recorder|imported", "imported"),
    "job": rule.numbered("job"),
    "family": rule.numbered("family"),
    "host": rule.numbered("host"),
    "rendezvous": rule.numbered("rendezvous"),
    "agent": rule.numbered("agent"),
    "pid": rule.replaced_by(None),
    "program": rule.file,
}


class Redaction:
    """Use one for a whole run, so that a host or a group gets the same new name on every rank."""

    def __init__(self, traces: list[Trace]) -> None:
        self._names = Names(traces)

    def header(self, header: Header) -> Header:
        kept = {key: KEPT_IN_HEADER[key](self._names, value) for key, value in header.items() if key in KEPT_IN_HEADER}
        return cast(Header, kept)

    def failure(self, cause: str | None) -> str | None:
        return cause and rule.LEFT_OUT

    def notes(self, trace: Trace, notes: list[Note]) -> list[Note]:
        self._names.folders = trace.notes.info.get("folders", {})
        without_segments = {facts.no_segments(device) for device in trace.devices if not trace.has_segments(device)}
        return [*filter(None, map(self._note, notes)), *without_segments]

    def _note(self, note: Note) -> Note | None:
        if isinstance(note, facts.InfoRow):
            keep = KEPT_FACTS.get(note.name)
            return keep and note._replace(value=keep(self._names, note.value))
        if (rules := KEPT_TABLES.get(type(note))) is None:
            return None
        fields: list[Any] = [rules.get(name, rule.numbers)(self._names, getattr(note, name)) for name in note._fields]
        return type(note)(*fields)
