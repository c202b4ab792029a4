"""The HTML in panels. Every piece of text passes through `text`, so a name never becomes markup."""

from __future__ import annotations

import html
from collections.abc import Iterable

from ..analysis.finding import Finding
from ..analysis.ledger import Entry
from ..analysis.memory.composition import Part
from ..analysis.memory.roles import OLDER
from ..analysis.owners import Owner, Source
from ..analysis.text import printable
from ..core import NEVER, Rows
from ..units import format_duration, format_size
from .focus import Scene

MOST_FRAMES = 24


def text(value: object) -> str:
    return html.escape(printable(value))


def tag(name: str, content: object, css_class: str = "") -> str:
    return f'<{name} class="{css_class}">{text(content)}</{name}>'


def items(spans: Iterable[str], css_class: str = "") -> str:
    return f'<div class="items {css_class}">{"".join(spans)}</div>'


def key(colour: str, name: str, shape: str = "") -> str:
    return f'<span title="{text(name)}"><i class="swatch {shape}" style="background:{colour}"></i>{text(name)}</span>'


def figure(value: str, name: str) -> str:
    return f"<span><b>{text(value)}</b> {tag('span', name, 'faint')}</span>"


def facts(rows: Iterable[tuple[str, object]]) -> str:
    cells = (f"<tr><td>{text(name)}</td><td>{text(value)}</td></tr>" for name, value in rows if value is not None)
    return f'<table class="facts">{"".join(cells)}</table>'


def ledger(entries: list[Entry]) -> str:
    whole = max(entry.bytes or 0 for entry in entries) or 1
    rows = (
        f'<tr title="{text(entry.hint)}"><td style="padding-left:{entry.depth * 10}px">{text(entry.name)}</td>'
        f'<td class="share"><div style="width:{100 * (entry.bytes or 0) / whole:.1f}%"></div></td>'
        f"<td>{format_size(entry.bytes)}</td></tr>"
        for entry in entries
    )
    return f'<table class="facts">{"".join(rows)}</table>'


def composition(parts: list[Part]) -> str:
    entries = []
    for part in parts:
        entries.append(Entry(0, "older than the recording" if part.role == OLDER else part.name, part.bytes))
        entries += [Entry(1, module[-24:], size, module) for module, size in part.modules[:3] if module]
    return tag("h4", "Made of") + ledger(entries) if entries else ""


def stack(owner: Owner, heading: str = "Allocated at") -> str:
    """Innermost first, leaving out torch's own frames unless there are no others."""
    lines = [line for line in owner.stack if line.source is not Source.TORCH] or list(owner.stack)
    if not lines:
        return tag("p", f"Owner: {owner.place}.", "faint")
    frames = (
        f'<div class="frame {"own" if line.source is Source.USER else ""}" title="{text(line.file)}">'
        f"{text(line.place)} {tag('span', line.function, 'faint')}{tag('code', line.text) if line.text else ''}</div>"
        for line in lines[::-1][:MOST_FRAMES]
    )
    return tag("h4", "Forward line that caused it" if owner.phase == "backward" else heading) + "".join(frames)


def finding(found: Finding) -> str:
    line = found.owner and found.owner.site
    code = f'<div class="frame own">{tag("code", line.text)}</div>' if line and line.text else ""
    notes = "".join(tag("div", note, "faint") for note in found.notes)
    kind = tag("b", found.kind.replace("_", " "), "kind")
    return f'<div class="finding">{kind} {text(found.message)}{code}{notes}</div>'


def owner(scene: Scene, number: int) -> str:
    found = scene.owners[number]
    return tag("h4", found.place) + facts([("Module", found.folded_module), ("Phase", found.phase)]) + stack(found)


def block(scene: Scene, row: Rows) -> str:
    size, requested, born, freeing, freed = (
        int(row[name]) for name in ("size", "requested", "allocated_at", "free_requested_at", "freed_at")
    )
    where = [("Address", f"{int(row['address']):#x}")]
    if not requested:
        return tag("h4", f"{format_size(size)}, free") + facts([("Bytes", f"{size:,}"), *where])
    found, origin = scene.owners[int(row["owner"])], scene.trace.notes.origin(int(row["origin"]))
    state = "live" if scene.cursor < freeing else "pending free" if scene.cursor < freed else "freed"
    on_gpu = origin is not None and scene.device is not None and scene.device >= 0
    rows: list[tuple[str, object]] = [
        ("Bytes", f"{size:,}" + (f" ({requested:,} asked)" if requested != size else "")),
        ("Age", format_duration(max(scene.cursor - born, 0)) if born else "older than the recording"),
        ("Lived for", format_duration(freeing - born) if born and freeing != NEVER else None),
        ("Module", found.module),
        ("Phase", found.phase),
        ("Stream", f"{origin.stream:#x}" if origin and on_gpu and origin.stream else "default" if on_gpu else None),
        ("Pool", origin.pool if origin and (origin.pool_high or origin.pool_low) else None),
    ]
    return tag("h4", f"{format_size(size)}, {state}") + facts(rows + where) + stack(found)
