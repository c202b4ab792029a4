"""The Code tab: the user's cell or file, with what each line holds at the cursor and at its own peak."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import ClassVar

from gpuviz.analysis.attribution.by_owner import by_owner
from gpuviz.analysis.attribution.listing import CodeLine, Source, listing_of
from gpuviz.analysis.attribution.shapes import forms_by_owner
from gpuviz.analysis.blocks.lifetimes import live_at
from gpuviz.analysis.memory.line_peaks import LinePeaks
from gpuviz.views.drawing import style
from gpuviz.views.drawing.renderer import Action, Renderer
from gpuviz.views.drawing.time_axis import TimeAxis
from gpuviz.views.frames import CodeFrame, CodeRow, Empty, ListedLine, ListedSource, SourceTotal
from gpuviz.views.panels.details import code_link
from gpuviz.views.state.focus import Focus
from gpuviz.views.state.scene import Scene

MOST_SOURCES, MOST_FORMS = 100, 6


def _largest(forms: Counter[str]) -> list[tuple[str, int]]:
    return sorted(forms.items(), key=lambda form: (-form[1], form[0]))[:MOST_FORMS]


def sources_that_allocate(scene: Scene, peaks: LinePeaks) -> list[Source] | str:
    """The sources with lines that allocate, the largest line's first. A string is the reason that there are none."""
    listing = listing_of(scene.trace)
    peaks.read_until(scene.latest, listing)

    def highest(source: Source) -> int:
        return max((peaks.by_key[line.key].bytes for line in source.lines if line.key in peaks.by_key), default=0)

    if found := sorted(filter(highest, listing.sources), key=highest, reverse=True):
        return found[:MOST_SOURCES]
    if not scene.trace.has_heartbeats:
        return "imported"
    return "no_text" if scene.trace.notes.frames and not scene.trace.notes.source else "no_lines"


def listed_source(source: Source) -> ListedSource:
    return ListedSource(name=source.name, file=source.file, is_cell=source.is_cell, was_edited=source.was_edited)


def _problem(scene: Scene, source: Source, line: CodeLine) -> str | None:
    problems = (each for each in scene.findings if each.is_problem and each.device == scene.device)
    here = (each for each in problems if scene.trace.rank in each.ranks)
    return next((each.kind for each in here if code_link(each.owner) == (source.file, line.called)), None)


def listed_line(scene: Scene, peaks: LinePeaks, source: Source, line: CodeLine) -> ListedLine:
    peak = None if line.key is None else peaks.by_key.get(line.key)
    return ListedLine(
        number=line.number,
        called=line.called,
        text=line.text,
        problem=_problem(scene, source, line) if line.called else None,
        peak=peak.bytes if peak else 0,
        peak_at=max(peak.time - scene.origin, 0) if peak else None,
        peak_tensors=_largest(peak.forms(scene.trace)) if peak else [],
    )


def _chosen(focus: Focus, sources: list[Source], keys: dict[int, list[int]]) -> tuple[int, int | None]:
    """The indexes of the source to show and of its selected line: the one that was chosen, or else the selection's."""
    owner = focus.owner if focus.block is None else int(focus.block["owner"])
    innermost = keys.get(owner or 0, [])[:1]
    for index, source in enumerate(sources):
        if focus.line and focus.line[0] == source.file:
            return index, next((at for at, line in enumerate(source.lines) if line.called == focus.line[1]), None)
        if not focus.line and (found := [at for at, line in enumerate(source.lines) if line.key in innermost]):
            return index, found[0]
    return 0, None


class CodePanel:
    title: ClassVar[str] = "Code"

    def __init__(self, focus: Focus, axis: TimeAxis) -> None:
        self._focus = focus
        self._peaks: LinePeaks | None = None
        listing, side = style.div(name="code", height=style.PANEL_HEIGHT + 6), style.details("code-details")
        listing.styles = {"overflow-y": "auto", "container-type": "inline-size"}
        content = style.beside(listing, side)
        content.html_attributes = style.takes_input(
            "Code. Up and Down select a line, Enter goes to its peak, and Left and Right change the cell or file."
        ) | {"tabindex": "0"}
        self._renderer = Renderer("code", content, {"listing": listing, "side": side}, self._act)
        self.root = self._renderer.root

    def _act(self, action: Action) -> None:
        focus = self._focus
        moved = {"cursor": focus.scale.origin + action["cursor"], "block": None} if "cursor" in action else {}
        focus.set(line=(action["file"], action["line"]), tabs=focus.with_tab("code"), **moved)

    def draw(self, scene: Scene, *, everything: bool) -> None:
        self._renderer.show(self._frame(scene))

    def _frame(self, scene: Scene) -> CodeFrame | Empty:
        trace, device, peaks = scene.trace, scene.device, self._peaks
        if device is None:
            return Empty(empty="no_device")
        if not peaks or (peaks.trace, peaks.device) != (trace, device):
            peaks = self._peaks = LinePeaks(trace, device)
        if isinstance(sources := sources_that_allocate(scene, peaks), str):
            return Empty(empty=sources)
        if (blocks := live_at(trace, device, scene.cursor)) is None:
            return Empty(empty="trimmed")
        keys, forms = listing_of(trace).keys, forms_by_owner(trace, blocks)
        shown, selected = _chosen(scene.focus, sources, keys)
        source_of = {line.key: index for index, source in enumerate(sources) for line in source.lines}
        held, own, by_source = Counter[int | None](), Counter[int | None](), Counter[int]()
        tensors = defaultdict[int | None, Counter[str]](Counter)
        for number, _, size, _ in by_owner(scene.owners, blocks):
            own[next(iter(path := keys.get(number, ())), -1)] += size
            for index in {source_of.get(key, -1) for key in path}:
                by_source[index] += size
            for key in (key for key in path if source_of.get(key) == shown):
                held[key] += size
                tensors[key].update(forms[number])
        return CodeFrame(
            sources=[SourceTotal(**listed_source(each), bytes=by_source[i]) for i, each in enumerate(sources)],
            shown=shown,
            lines=[
                CodeRow(
                    **listed_line(scene, peaks, sources[shown], line),
                    bytes=held[line.key],
                    own=own[line.key],
                    tensors=_largest(tensors[line.key]),
                )
                for line in sources[shown].lines
            ],
            selected=selected,
            unplaced=own[-1],
            is_complete=peaks.is_complete,
        )
