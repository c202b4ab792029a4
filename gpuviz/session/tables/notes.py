"""One process's notes, gathered into typed tables that can be looked up. rows.py defines each table's row."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, cast

from gpuviz.core.array_types import Numbers
from gpuviz.terminal import as_unicode

from . import facts, group_rows, host_rows, model_rows, rows, step_rows, variable_rows
from .rows import Frame, KeyedNote, Note
from .series import Series
from .step_numbers import step_numbers
from .transfers import Transfer, Utilisation
from .versions import TABLE_OF_NOTES, Table, Versions, table_of_fact

MOST_TENSORS = 1 << 18
_EVICTION_BATCH = 1000
_VERSIONED_AS = {kind: TABLE_OF_NOTES[name] for name, kind in rows.ROW_TYPES.items()}


class Notes:
    def __init__(self, most_marks: int | None = None) -> None:
        """Inside the job, pass `most_marks`. Only about that many finished marks, the newest, are then kept."""
        self._most_marks, self._evict_at = most_marks, (most_marks or 0) + _EVICTION_BATCH
        self.versions = Versions()
        self.count = 0  # Notes applied so far.
        self.renames = 0  # Rises when a module or a cell is renamed, so that cached names can be dropped.

        self.frames: dict[int, rows.FrameRow] = {}
        self.source: dict[int, rows.SourceRow] = {}
        self.excerpts: dict[int, rows.ExcerptRow] = {}
        self.stacks: dict[int, rows.StackRow] = {}
        self.modules: dict[int, rows.ModuleRow] = {}
        self.module_classes: dict[int, rows.ModuleRow] = {}  # Each module's first row, which names it by its class.
        self.owners: dict[int, rows.OwnerRow] = {}
        self.origins: dict[int, rows.Origin] = {}
        self.shapes: dict[int, rows.ShapeRow] = {}
        self.shape_numbers: dict[tuple[int, int, int], int] = {}  # By owner, turn and size.
        self.compiled: dict[int, rows.CompiledRow] = {}
        self.models: dict[str, model_rows.ModelRow] = {}
        self.optimizers: dict[str, model_rows.OptimizerRow] = {}
        self.module_facts: dict[int, model_rows.ModuleFacts] = {}
        self.censuses: dict[int, model_rows.Census] = {}
        self.inputs: dict[int, model_rows.InputsRow] = {}
        self.loaders: dict[int, model_rows.LoaderRow] = {}
        self.cell_files: dict[str, rows.CellFileRow] = {}
        self.cells: dict[int, rows.CellRow] = {}
        self.devices: dict[int, rows.DeviceRow] = {}
        self.labels: dict[int, group_rows.LabelRow] = {}
        self.groups: dict[str, group_rows.GroupRow] = {}
        self.communicators: dict[str, rows.CommunicatorRow] = {}
        self.destroyed: dict[str, group_rows.DestroyedRow] = {}
        self.registered: dict[str, group_rows.RegisteredRow] = {}
        self.progress: dict[str, group_rows.ProgressRow] = {}
        self.tensors: dict[int, model_rows.TensorRow] = {}
        self.fatal: dict[int, rows.FatalRow] = {}
        self.holders: dict[int, variable_rows.HoldersRow] = {}
        self.variables: dict[str, variable_rows.VariablesRow] = {}
        self.unused: dict[int, variable_rows.UnusedRow] = {}
        self.ranges: dict[int, rows.Range] = {}
        self._info: dict[str, Any] = {}

        self.ooms: list[rows.Oom] = []
        self.gaps: list[rows.Gap] = []
        self.losses: list[rows.Loss] = []
        self.thinned: list[rows.Thinned] = []
        self.settings: list[rows.SettingsRow] = []
        self.steps = Series(step_rows.Step)
        self.calls = Series(step_rows.Call)
        self.fetches = Series(step_rows.Fetch)
        self.device_steps = Series(step_rows.DeviceStep)
        self.transfers = Series(Transfer)
        self.utilisation = Series(Utilisation)
        self.line_samples = Series(rows.LineSample)
        self.pauses = Series(step_rows.Pause)
        self.retries = Series(rows.Retries)
        self.dropped = Series(group_rows.DroppedCalls)
        self.pinned = Series(rows.PinnedSample)
        self.host = Series(host_rows.HostSample)
        self.children = Series(host_rows.ChildSample)
        self.host_errors = Series(host_rows.HostError)
        self.driver: dict[int, Series[rows.DriverSample]] = defaultdict(lambda: Series(rows.DriverSample))

        # Each table is the attribute that has its name in the file.
        self._tables: dict[type[Note], Any] = {kind: getattr(self, name) for name, kind in rows.ROW_TYPES.items()}

    @property
    def info(self) -> facts.Info:
        return cast(facts.Info, self._info)

    def apply(self, notes: Iterable[Note]) -> None:
        for note in notes:
            self.count += 1
            table = self._tables[type(note)]
            if isinstance(note, facts.InfoRow):
                self._apply_fact(note)
            elif isinstance(table, dict) and not isinstance(note, rows.DriverSample):
                self._apply_keyed(table, note)
            elif isinstance(note, step_rows.Call) and self.calls.replace(note):
                self.versions.touch(Table.STEPS)
            else:
                (table[note.device] if isinstance(note, rows.DriverSample) else table).append(note)
                self.versions.touch(_VERSIONED_AS[type(note)])
        if self._most_marks is None:
            return
        if len(self.ranges) > self._evict_at:
            self._evict_marks(self._most_marks)
        for address in list(itertools.islice(self.tensors, max(len(self.tensors) - MOST_TENSORS, 0))):
            del self.tensors[address]
            self.versions.touch(Table.TENSORS)

    def _apply_fact(self, fact: facts.InfoRow) -> None:
        if fact.name not in self._info or self._info[fact.name] != fact.value:
            self._info[fact.name] = fact.value
            self.versions.touch(table_of_fact(fact.name))

    def _apply_keyed(self, table: dict[Any, Note], note: Note) -> None:
        key = rows.key_of(note)
        if (earlier := table.get(key)) == note:
            return
        table[key] = note
        if isinstance(note, rows.ModuleRow):
            self.module_classes.setdefault(note.number, note)
        elif isinstance(note, rows.ShapeRow):
            self.shape_numbers[note.owner, note.turn, note.requested] = note.number
        if (versioned := _VERSIONED_AS[type(note)]) is not Table.NAMES:
            self.versions.touch(versioned)
        elif earlier or isinstance(note, rows.CompiledRow):  # That describes a frame which may be in use already.
            self.renames += 1
            self.versions.touch(versioned)

    def _evict_marks(self, most: int) -> None:
        finished = [span for span in self.ranges.values() if span.kind == "mark" and span.end is not None]
        evicted = finished[: max(len(finished) - most, 0)]
        for span in evicted:
            del self.ranges[span.number]
        if evicted:
            self.versions.touch(Table.RANGES)
            self.versions.touch(Table.THINNED)
            others = [row for row in self.thinned if row.table != "marks"]
            self.thinned = self._tables[rows.Thinned] = [
                *others,
                rows.Thinned(evicted[-1].end or 0, "marks", self.removed("marks") + len(evicted)),
            ]
        self._evict_at = max(len(self.ranges), most) * 11 // 10 + _EVICTION_BATCH

    def removed(self, table: str, device: int | None = None) -> int:
        """How many `marks`, `steps` or `pauses` were left out, or how many of a device's `ooms`."""
        return sum(row.removed for row in self.thinned if (row.table, row.device) == (table, device))

    def thinned_until(self, table: str) -> int:
        """The time after which that table has all its rows."""
        return max((row.time for row in self.thinned if row.table == table), default=0)

    def step_numbers(self) -> Numbers:
        """The number of each row of `steps` in the whole run."""
        return step_numbers(self.steps.rows["time"], self.thinned)

    def time_in_pauses(self) -> int | None:
        """None if pauses were left out by the first release, which did not keep their length."""
        left_out = [row.duration for row in self.thinned if row.table == "pauses"]
        kept = int((self.pauses.rows["time"] - self.pauses.rows["start"]).sum())
        return None if None in left_out else kept + sum(filter(None, left_out))

    def _keyed_notes(self) -> list[Note]:
        tables = (table for kind, table in self._tables.items() if issubclass(kind, KeyedNote))
        names = [note for table in tables if table is not self._info for note in table.values()]
        return [*self.module_classes.values(), *names, *(facts.InfoRow(*fact) for fact in self._info.items())]

    def for_new_recording(self) -> list[Note]:
        """What a recording that begins now must be told: every name, and the ranges that are still open."""
        names = (note for note in self._keyed_notes() if not isinstance(note, variable_rows.VariablesRow))
        return [*names, *(span for span in self.ranges.values() if span.end is None)]

    def between(self, start: int, end: int) -> list[Note]:
        """Every note that applies to that span, except OOMs: the writer notes those again from their events."""
        found = self._keyed_notes()
        for span in self.ranges.values():
            if span.start <= end and (span.end is None or span.end >= start):
                found.append(span._replace(start=max(span.start, start), end=span.end and min(span.end, end)))
        found += [gap for gap in self.gaps if gap.start <= end and gap.end >= start]
        found += [loss for loss in self.losses if loss.start <= end and loss.end >= start]
        found += [row for row in self.thinned if row.time >= start and (row.time <= end or row.table == "marks")]
        found += [setting for setting in self.settings if setting.time <= end]
        events: list[Series[Any]] = [self.steps, self.device_steps, self.pauses, self.retries, self.dropped]
        events += [self.children, self.host_errors, self.calls, self.fetches, self.line_samples]
        for series in events:
            found += [sample for sample in series.typed(series.between(start, end)) if sample.time >= start]
        sums: list[Series[Any]] = [self.transfers, self.utilisation]
        for series in sums:
            found += series.typed(series.rows[(series.rows["time"] >= start) & (series.rows["start"] <= end)])
        levels: list[Series[Any]] = [self.pinned, self.host, *self.driver.values()]
        for series in levels:
            found += series.typed(series.between(start, end))
        return found

    def version_of(self, package: str) -> tuple[int, int] | None:
        """The major and minor version that the process had."""
        found = re.match(r"(\d{1,4})\.(\d{1,4})", str(self.info.get("versions", {}).get(package)))
        return (int(found[1]), int(found[2])) if found else None

    def label(self, number: int) -> str | None:
        row = self.labels.get(number)
        return as_unicode(str(row.text)) if row else None

    def members(self, group: str | None) -> Sequence[int]:
        """The global ranks in a process group. It is empty for a group that the recording does not describe."""
        row = self.groups.get(group or "")
        return row.members if row else ()

    def properties(self, device: int) -> rows.DeviceProperties:
        row = self.devices.get(device)
        return row.properties if row else {}

    def has_segments(self, device: int) -> bool:
        """False for the CPU, and for a GPU of which only the total of reserved bytes is known."""
        return device >= 0 and not self._info.get(facts.no_segments(device).name)

    def frame(self, number: int) -> Frame:
        row = self.frames.get(number)
        return Frame(row.file, row.line, row.function) if row else Frame("", 0, "?")

    def frames_of(self, stack: int) -> list[int]:
        """The numbers of a stack's frames, outermost first."""
        frames = []
        while row := self.stacks.get(stack):
            frames.append(row.frame)
            stack = row.parent if row.parent < stack else 0  # A damaged file must not cause an endless loop.
        return frames[::-1]
