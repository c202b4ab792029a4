"""The notebook's view of `gpuviz.diff`. Plain HTML, so it is saved with the notebook."""

from __future__ import annotations

from html import escape
from typing import Any

import pyarrow as pa

from gpuviz.analysis.report.diff import MOST_SHOWN, headline, signed
from gpuviz.terminal import printable
from gpuviz.units import format_size
from gpuviz.views import palette

_CELL = "padding:2px 8px;white-space:nowrap;text-align:"


def text(value: object) -> str:
    return escape(printable(value))


def _bar(change: int, widest: int) -> str:
    width = max(50 * abs(change) / widest, 0.5)
    colour, left = (palette.OWNERS[5], 50) if change > 0 else (palette.OWNERS[0], 50 - width)
    look = f"margin-left:{left:.1f}%;width:{width:.1f}%;height:10px;background:{colour}"
    return f'<div style="width:140px"><div style="{look}"></div></div>'


def _table(title: str, rows: list[tuple[str, str, dict[str, Any]]]) -> str:
    widest = max((abs(row["change"]) for _, _, row in rows), default=1)

    def line(tag: str, cells: list[str]) -> str:
        sides = ["right", "left", "right", "right", "left", "left"]
        return (
            "<tr>"
            + "".join(f'<{tag} style="{_CELL}{side}">{cell}</{tag}>' for side, cell in zip(sides, cells, strict=True))
            + "</tr>"
        )

    body = (
        line(
            "td",
            [
                f"<b>{signed(row['change'])}</b>",
                _bar(row["change"], widest),
                format_size(row["a"]),
                format_size(row["b"]),
                text(name),
                text(more),
            ],
        )
        for name, more, row in rows[:MOST_SHOWN]
    )
    return f'<table style="margin:6px 0">{line("th", ["Change", "", "A", "B", title, ""])}{"".join(body)}</table>'


def html(changes: pa.Table) -> str:
    rows = changes.to_pylist()
    modules: dict[str, dict[str, int]] = {}
    for row in rows:
        total = modules.setdefault(row["module"] or "outside modules", dict.fromkeys(["a", "b", "change"], 0))
        total.update({name: total[name] + row[name] for name in total})
    lines = [
        (row["owner"], "  ·  ".join(filter(None, [row["module"], row["phase"], (row["code"] or "")[:60]])), row)
        for row in rows
        if row["change"]
    ]
    by_module = [
        (name, "", modules[name])
        for name in sorted(modules, key=lambda name: -abs(modules[name]["change"]))
        if modules[name]["change"]
    ]
    tables = _table("Line", lines) if lines else "<p>No owner changed.</p>"
    if lines and len(modules) > 1:
        tables += _table("Module", by_module)
    classes = "gpuviz-diff jp-RenderedHTMLCommon tex2jax_ignore mathjax_ignore"
    tables = tables.replace("$", "<span>$</span>")  # Otherwise text between two would be typeset as mathematics.
    return f'<div class="{classes}" style="overflow-x:auto"><b>{text(headline(rows))}</b>{tables}</div>'
