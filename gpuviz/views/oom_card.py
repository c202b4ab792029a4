"""The card after an OOM, and the list of variables, as plain HTML. It is saved with a notebook, and needs no Bokeh."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from html import escape

from gpuviz.analysis.report import variables
from gpuviz.analysis.report.card import oom_card
from gpuviz.analysis.report.card.oom_card import Card, role_name
from gpuviz.analysis.report.card.steps import RUN, Step
from gpuviz.paths import bundled
from gpuviz.session.file.mirror import device_name
from gpuviz.session.tables.variable_rows import Variable
from gpuviz.terminal import printable
from gpuviz.units import format_size

from . import palette

MOST_IN_A_CARD = 8
_NAMED = 0.003  # A smaller share of the bar has no entry in its legend.
_CLASSES = "tex2jax_ignore mathjax_ignore"
# A page that is not served over HTTPS or from localhost has no clipboard API.
_COPY = (
    "const code = this.previousElementSibling; getSelection().selectAllChildren(code);"
    "navigator.clipboard ? navigator.clipboard.writeText(code.textContent) : document.execCommand('copy');"
    "this.textContent = 'Copied'; setTimeout(() => this.textContent = 'Copy', 1500)"
)


@functools.cache
def _style() -> str:
    return f"<style>{(bundled('widgets') / 'oom_card.css').read_text(encoding='utf-8')}</style>"


def _text(value: object) -> str:
    # Text between two dollar signs would be typeset as mathematics.
    return escape(printable(value)).replace("$", "<span>$</span>")


def _tag(name: str, kind: str, *inside: str) -> str:
    return f'<{name} class="gv-{kind}">{"".join(inside)}</{name}>'


def _to_copy(lines: Sequence[str]) -> str:
    code = _tag("code", "code", "\n".join(map(_text, lines)))
    return _tag("div", "paste", code, f'<button type="button" onclick="{_COPY}">Copy</button>')


def _fold(title: str, inside: str) -> str:
    return f"<details><summary>{title}</summary>{inside}</details>" if inside else ""


def _fill(role: str) -> str:
    stripes = {oom_card.FAILED: palette.ALARM, oom_card.UNUSED: palette.INK}.get(role)
    if stripes:
        return f"background:repeating-linear-gradient(135deg,{stripes} 0 3px,transparent 3px 6px)"
    return f"background:{palette.ROLE_COLOURS.get(role, palette.INK)}"


def _bar(card: Card) -> str:
    if not card.parts or not card.capacity:
        return ""
    order = list(palette.ROLE_COLOURS)
    parts = sorted(card.parts, key=lambda part: order.index(part[0]) if part[0] in order else len(order))
    whole = max(sum(size for _, size in parts), card.capacity)
    pieces = (
        f'<i title="{escape(role_name(role))}: {format_size(size)}" style="width:{size / whole:.2%};{_fill(role)}"></i>'
        for role, size in parts
    )
    label = f"capacity {format_size(card.capacity)}"
    capacity = f'<div class="gv-capacity" style="width:{card.capacity / whole:.2%}">{label}</div>'
    keys = (
        f'<span><i style="{_fill(role)}"></i>{_text(role_name(role))} <b>{format_size(size)}</b></span>'
        for role, size in parts
        if size >= _NAMED * whole
    )
    return _tag("div", "need", capacity, _tag("div", "bar", *pieces)) + _tag("div", "keys", *keys)


def _step(step: Step, *, in_a_cell: bool) -> str:
    action = "Run in a new cell" if step.action == RUN else "Edit your code"
    outcome, _, effects = step.says.partition("; ")
    says = [_tag("b", "action", action) + " " if in_a_cell else "", _text(outcome), "." if effects else ""]
    after = _tag("div", "faint gv-effects", _text(effects[:1].upper() + effects[1:])) if effects else ""
    return _tag("div", "says", *says) + _to_copy(step.lines) + after


def _variable(row: Variable, widest: int) -> str:
    sizes = (f'<i style="width:{size / widest:.1%}"></i>' for size in (row.retained, row.reachable - row.retained))
    cells = [
        _tag("span", "name", f"<b>{_text(row.name)}</b> ", _tag("span", "faint", _text(variables.type_in_words(row)))),
        _tag("span", "share", *sizes),
        _tag("span", "size", format_size(row.retained)),
        _tag("span", "size gv-faint", format_size(row.reachable)),
    ]
    parts = (
        _tag(
            "div",
            "row gv-part",
            _tag("span", "name", _text(part.name), " ", _tag("span", "faint", _text(part.type))),
            _tag("span", "size gv-faint", format_size(part.bytes)),
        )
        for part in row.parts
    )
    if inside := "".join(parts) + (_to_copy(row.line.split("\n")) if row.line else ""):
        return f"<details>{_tag('summary', 'row', *cells)}{inside}</details>"
    return _tag("div", "row", *cells)


def _variables(rows: Sequence[Variable], most: int) -> str:
    if not rows:
        return ""
    widest = max(row.reachable for row in rows) or 1
    names = (_tag("span", "size", name) for name in ("deleting frees", "reaches"))
    shown, rest = ("".join(_variable(row, widest) for row in part) for part in (rows[:most], rows[most : 10 * most]))
    more = f"{len(rows) - most:,} more, with {format_size(sum(row.retained for row in rows[most:]))}"
    head = _tag("div", "row gv-faint", _tag("span", "name", "held by"), *names)
    return _tag("div", "variables", head, shown, _fold(more, rest))


def variables_html(rows: Sequence[Variable], gave_up: str | None) -> str:
    """What `%gpuviz who` shows."""
    found = [
        f"<p><b>{format_size(sum(row.retained for row in own))}</b> in tensors on {device_name(device)}. "
        + _tag("span", "faint", "Click a row for its parts, and for the line that frees it.")
        + f"</p>{_variables(own, variables.MOST_PRINTED)}"
        for device, own in variables.by_device(rows).items()
    ]
    notice = f"<p>{_text(variables.incomplete(gave_up))}</p>" if gave_up else ""
    return f'<div class="gv-sheet {_CLASSES}">{_style()}{"".join(found) or variables.NONE}{notice}</div>'


def html(card: Card) -> str:
    steps = "".join(f"<li>{_step(step, in_a_cell=card.in_a_cell)}</li>" for step in card.steps)
    others = (
        _tag("div", "other", *(_step(step, in_a_cell=card.in_a_cell) for step in fix)) for fix in card.other_fixes
    )
    evidence = (_tag("p", "faint", _text(line)) for line in card.evidence)
    folds = [
        _fold(f"Other fixes ({len(card.other_fixes)})", "".join(others)),
        _fold("What filled it", _variables(card.variables, MOST_IN_A_CARD) + "".join(evidence)),
    ]
    inside = [
        _tag("div", "headline", _tag("b", "title", _text(card.title)), " · ", _text(card.headline)),
        _bar(card),
        *(f"<p>{_text(remark)}</p>" for remark in card.remarks),
        f"<ol>{steps}</ol>" if steps else "",
        _tag("div", "folds", "<span>Then run the cell again.</span>" if card.in_a_cell else "", *folds),
    ]
    kind = "gv-card gv-hint" if card.is_hint else "gv-card"
    return f'<div class="gv-sheet {kind} {_CLASSES}">{_style()}{"".join(inside)}</div>'


def show(card: Card) -> None:
    """Display the card under the running cell."""
    from IPython.display import display

    display({"text/html": html(card), "text/plain": "\n".join(oom_card.lines(card))}, raw=True)
