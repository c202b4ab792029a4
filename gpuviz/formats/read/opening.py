"""Implements `gpuviz.open`: finds the files under a path, gives each to its reader, and returns a run."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from gpuviz.errors import GpuvizError
from gpuviz.paths import SUFFIX
from gpuviz.session.run import MAX_RANKS, Run
from gpuviz.session.trace import Trace
from gpuviz.terminal import say

from . import flight_recorder
from .builder import Builder
from .merging import merged_calls
from .profiler import reader as profiler
from .progress import Progress
from .rank_numbers import natural_order, ranks_of, skeleton, without_moment
from .snapshots import reader as snapshot
from .unpacking import documents
from .unpacking.collector_pause import without_garbage_collection
from .unpacking.documents import Refused
from .unpacking.inputs import Finder, Input, on_disk
from .unpacking.temporary_store import TemporaryStore
from .watching import Contents, WatchedRun, completeness, identity

_FORMATS = (snapshot, flight_recorder, profiler)  # The most detailed comes first.
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)
_UNKNOWN = "not a gpuviz recording, a memory snapshot, a Flight Recorder dump or a torch.profiler trace"
_MOST_WARNINGS = 10


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except Refused as error:
        raise GpuvizError(f"{name}: {error}") from error
    except MemoryError:
        raise GpuvizError(f"{name}: there is not enough memory to read it") from None
    except _MALFORMED as error:
        cause = (
            f"{error.args[0]!r} is missing"
            if isinstance(error, KeyError) and isinstance(error.args[0], str)
            else str(error)
        )
        raise GpuvizError(f"{name}: it is malformed ({cause[:200].partition(chr(10))[0]})") from error


@dataclass
class _Item:
    """One rank's part of one file."""

    source: Input
    format: ModuleType
    possible: set[int] | None
    document: Any  # None for one of many snapshots. Those are parsed later, so that only one is in memory at a time.
    size: int


def _keep_the_longest(traces: dict[object, Trace], trace: Trace) -> None:
    key = identity(trace)
    if key not in traces or completeness(trace) > completeness(traces[key]):
        traces[key] = trace


def _plain_recordings(folder: Path, progress: Progress) -> list[Trace]:
    """The traces of a folder that holds nothing else. This spares a large job the search through each of its files."""
    with os.scandir(folder) as entries:
        visible = [entry for entry in entries if not entry.name.startswith(".")]
    if not all(entry.name.endswith(SUFFIX) and entry.is_file() for entry in visible) or len(visible) > MAX_RANKS:
        return []
    traces: dict[object, Trace] = {}
    for number, name in enumerate(sorted(entry.name for entry in visible)):
        progress.show(f"reading {name}", number / len(visible))
        try:
            _keep_the_longest(traces, Trace(folder / name))
        except GpuvizError:  # The search tells an archive from a damaged file.
            return []
    return list(traces.values())


class _Opening:
    def __init__(self, path: Path, finder: Finder, progress: Progress) -> None:
        self._path, self._finder, self._progress = path, finder, progress
        self._alone = len(finder.sources) == 1 and not path.is_dir()
        self._items: list[_Item] = []
        self._traces: dict[object, Trace] = {}
        self._store = TemporaryStore(finder.scratch)
        self._share = 0.0
        self.errors, self.warnings = dict(finder.errors), list[str]()

    def _parse(self, source: Input) -> tuple[Any, int]:
        data: Any = source.read(lambda count: self._progress.show(f"reading {source.name}", self._share))
        with _reading(source.name):
            if source.kind == "html":
                data = documents.embedded_in_html(data)
                if not data.startswith(b"\x80"):
                    return data, len(data)
            return (documents.from_json if source.kind == "json" else documents.from_pickle)(data), len(data)

    def _add_trace(self, source: Input) -> None:
        with source.blaming():
            in_place = source.path and not source.path.is_relative_to(self._finder.scratch)
            trace = Trace(source.path) if source.path and in_place else self._store.add(source.name, source.pieces())
        _keep_the_longest(self._traces, trace)

    def _add(self, source: Input) -> None:
        if source.kind == "gpuviz":
            return self._add_trace(source)
        if source.kind is None:
            raise GpuvizError(f"{source.name}: {_UNKNOWN if source.head else 'the file is empty'}")
        if (
            not self._alone
            and source.kind == "pickle"
            and b"total_size" in source.head
            and b"gpuviz" not in source.head[:64]
        ):
            return self._items.append(_Item(source, snapshot, None, None, 0))
        document, size = self._parse(source)
        if isinstance(document, bytes) and source.kind == "html":
            (copy := Path(self._finder.scratch, f"page-{len(self._finder.sources)}")).write_bytes(document)
            return self._finder.search(copy)
        with _reading(source.name):
            reader = next((reader for reader in _FORMATS if reader.recognises(document)), None)
            if reader is flight_recorder:
                self._items.append(
                    _Item(source, flight_recorder, flight_recorder.possible_ranks(document), document, size)
                )
            elif reader:
                self._items += [
                    _Item(source, reader, None if r is None else {r}, part, size)
                    for r, part in reader.parts(document).items()
                ]
            elif self._alone:
                raise Refused(_UNKNOWN)
        return None

    def _gather(self) -> None:
        sources, passed_over = self._finder.sources, list[Input]()
        for number, source in enumerate(sources):  # Reading a page can add to this list.
            self._share = number / len(sources) / 2
            self._progress.show(f"reading {source.name}", self._share)
            try:
                if self._alone or source.looks_relevant or source.name.endswith(SUFFIX):
                    self._add(source)
                else:
                    passed_over.append(source)
            except GpuvizError as error:
                self.errors[source.name] = error
        # An unrecognised file that is named like the ones that were read is probably a damaged one, so warn of it.
        families = {skeleton(item.source.name) for item in self._items}
        for source in (source for source in passed_over if skeleton(source.name) in families):
            self.errors[source.name] = GpuvizError(f"{source.name}: {_UNKNOWN if source.head else 'the file is empty'}")

    def _ranks(self, items: list[_Item], world: int) -> list[int]:
        """The rank of each of these files of one format. Those whose names differ only in a step's number share one."""
        folder, is_dump = (
            str(self._path if self._path.is_dir() else self._path.parent),
            items[0].format is flight_recorder,
        )
        names = [item.source.name.removeprefix(folder) for item in items]
        keys = [
            (without_moment(name), -1) if item.possible is None and not is_dump else (name, index)
            for index, (name, item) in enumerate(zip(names, items, strict=True))
        ]
        writers = dict(zip(keys, items, strict=True))
        ceiling = world or (1 if self._alone and not is_dump else 2 * len(items) + 8)
        latest = list(writers.values())
        ranks, guessed = ranks_of([name for name, _ in writers], [item.possible for item in latest], ceiling)
        if len(doubtful := [latest[index].source.name for index in guessed if latest[index].possible is None]) > 1:
            self.warnings.append(
                f"nothing says which ranks wrote {doubtful[0]} and {len(doubtful) - 1:,} more, so they are numbered by "
                "name. If they are of one process, open each alone, or compare two with `gpuviz diff`"
            )
        rank_of = dict(zip(writers, ranks, strict=True))
        return [rank_of[key] for key in keys]

    def _numbered(self) -> dict[int, list[_Item]]:
        by_rank: dict[int, list[_Item]] = {}
        world = max((max(item.possible) + 1 for item in self._items if item.possible), default=0)
        for reader in _FORMATS:
            items = sorted(
                (i for i in self._items if i.format is reader), key=lambda item: natural_order(item.source.name)
            )
            for item, rank in zip(items, self._ranks(items, world) if items else [], strict=True):
                if not 0 <= rank < MAX_RANKS:
                    raise GpuvizError(f"{item.source.name}: more than {MAX_RANKS:,} ranks")
                by_rank.setdefault(rank, []).append(item)
        for rank, items in by_rank.items():  # Each restart dumps into its own folder and numbers its calls anew.
            dumps = [item for item in items if item.format is flight_recorder]
            for item in (item for item in dumps if Path(item.source.name).parent != Path(dumps[-1].source.name).parent):
                self.warnings.append(
                    f"{item.source.name}: left out, since {dumps[-1].source.name} is of rank {rank} too"
                )
                items.remove(item)
        return by_rank

    def _read(self, item: _Item, rank: int, builder: Builder) -> None:
        if item.document is None:
            item.document, item.size = self._parse(item.source)
        document, item.document = item.document, None
        with _reading(item.source.name):
            if not item.format.recognises(document):
                raise Refused(_UNKNOWN)
            item.format.read(document, builder, *((rank, item.size) if item.format is snapshot else ()))
        self.warnings += [f"{item.source.name}: {warning}" for warning in dict.fromkeys(builder.warnings)]
        builder.warnings.clear()

    def _build_rank(self, rank: int, items: list[_Item]) -> Builder | None:
        builder, read = Builder(), list[_Item]()
        # If a rank has several snapshots, the last by name is used.
        for item in [item for reader in _FORMATS for item in reversed(items) if item.format is reader]:
            if item.format is snapshot and read:
                self.warnings.append(
                    f"{item.source.name}: left out, since {read[0].source.name} is of rank {rank} too. "
                    "`gpuviz diff` compares two snapshots"
                )
                continue
            before = builder.copy()
            try:
                self._read(item, rank, builder)
                read.append(item)
            except GpuvizError as error:
                self.errors[item.source.name], builder = error, before
        if not read:
            return None
        builder.source = read[0].source.name
        return builder

    def _import(self) -> list[Trace]:
        builders, by_rank = {}, self._numbered()
        for number, (rank, items) in enumerate(sorted(by_rank.items())):
            self._share = 0.5 + number / len(by_rank) / 2
            self._progress.show(f"replaying {items[0].source.name}", self._share)
            if builder := self._build_rank(rank, items):
                builders[rank] = builder
        traces, merged = [], merged_calls(builders)
        latest = max((calls[-1].issued_at for calls in merged.values() if calls), default=0)
        for rank, calls in merged.items():
            if not calls and not builders[rank].memory:  # An empty dump has no time of its own, so it gets the others'.
                builders[rank].seen_at = latest
            name, file = builders[rank].source, Path(self._finder.scratch, f"{rank}{SUFFIX}")
            try:
                with _reading(name):
                    builders.pop(rank).write(file, rank, calls)
                traces.append(self._store.add(name, on_disk(file).pieces()))
                file.unlink()
            except GpuvizError as error:
                self.errors[name] = error
        return traces

    def traces(self) -> list[Trace]:
        self._gather()
        if not self._traces:
            return self._import()
        if self._items:  # A recording has all that other tools' files have, and numbers collectives differently.
            self.warnings.append(
                f"{self._items[0].source.name} and files like it are left out, since there are {SUFFIX} files"
            )
        return list(self._traces.values())


def _is_a_recording(file: Path) -> bool:
    """gpuviz's recordings are the only files that can be read while they grow."""
    with contextlib.suppress(GpuvizError):
        return on_disk(file).kind == "gpuviz"
    return False


def _search(path: Path) -> Contents:
    with contextlib.closing(Finder()) as finder, contextlib.closing(Progress()) as progress:
        if path.is_dir() and (traces := _plain_recordings(path, progress)):
            return Contents(traces, {}, [])
        finder.search(path)
        opening = _Opening(path, finder, progress)
        traces = opening.traces()
    if len(traces) > MAX_RANKS:
        raise GpuvizError(f"{path}: more than {MAX_RANKS:,} ranks")
    return Contents(traces, opening.errors, opening.warnings)


def watch_path(path: Path) -> Run:
    """Follow whatever is at a path now, or arrives there later. The path need not exist yet."""
    run = WatchedRun(path, _search)
    with without_garbage_collection():
        run.catch_up()
    return run


def open_run(path: Path, *, follow: bool) -> Run:
    try:
        return _open_run(path, follow=follow)
    except OSError as error:  # For example, the name is too long, or there is no space for temporary files.
        raise GpuvizError(f"{path}: {error.strerror}") from error
    except MemoryError:
        raise GpuvizError(f"{path}: there is not enough memory to read it") from None


def _open_run(path: Path, *, follow: bool) -> Run:
    if follow and (path.is_dir() or not (path.exists() or path.suffix == SUFFIX)):
        return watch_path(path)
    if follow and (not path.exists() or _is_a_recording(path)):
        return Run.open(path, follow=True)
    with without_garbage_collection():
        traces, errors, remarks = found = _search(path)
    if not traces:
        nothing = GpuvizError(f"{path}: it holds no recording, memory snapshot, Flight Recorder dump or profiler trace")
        raise next(iter(errors.values()), nothing)
    warnings = [f"{error}; it is left out" for error in errors.values()] + remarks
    for warning in warnings[:_MOST_WARNINGS]:
        say(warning)
    if len(warnings) > _MOST_WARNINGS:
        say(f"and {len(warnings) - _MOST_WARNINGS} more")
    return WatchedRun.holding(path, _search, found)
