"""Draws a still picture of the timeline, which is saved with the notebook for viewers that cannot run widgets.

It has no background, and its text is grey, so that it reads in a light theme and in a dark one.
"""

from __future__ import annotations

import io
import itertools
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from gpuviz.analysis.blocks.timeline import Columns
from gpuviz.core.array_types import Sizes
from gpuviz.session.run import Run
from gpuviz.terminal import printable
from gpuviz.units import format_duration, format_size, format_sizes
from gpuviz.views.palette import ALARM, INK, OTHER, OWNERS
from gpuviz.views.panels.header import device_label
from gpuviz.views.panels.memory.timeline import at_cursor, bands
from gpuviz.views.state.focus import Focus
from gpuviz.views.state.scene import Scene
from gpuviz.views.state.viewer import COLUMN_PX, Viewer

WIDTH, LEFT, TOP, RIGHT, BOTTOM = 900, 70, 36, 890, 216
LEGEND_TOP, LINE_PX = BOTTOM + 28, 18
_LONGEST_CAPTION = 70
_SHADES = 4  # Grey levels for the text's edges. Few colours keep the file small.
# Each pixel is an index into these colours. A band's index is its palette slot.
_COLOURS = (*OWNERS, ALARM, f"{INK}40", *(f"{INK}{255 * shade // (_SHADES - 1):02x}" for shade in range(_SHADES)))
_ALARM, _FOLD, _CLEAR, _INK = len(OWNERS), len(OWNERS) + 1, len(OWNERS) + 2, len(_COLOURS) - 1


class Key(NamedTuple):
    slot: int
    at_peak: int | None
    text: str


def legend(scene: Scene, columns: Columns) -> list[Key]:
    """From the top of the stack down, with the bytes at the cursor."""
    held, keys = at_cursor(scene, stacked := bands(scene, columns)), []
    for index, band in enumerate(stacked):
        text = "   ".join(filter(None, [band["caption"][:_LONGEST_CAPTION], band["name"]]))
        keys.append(Key(band["slot"], held["bands"][index] if held else None, printable(text).replace("›", ">")))
    if (columns.stacked.sum(axis=1) < columns.allocated).any():
        keys.append(Key(OTHER, held["allocated"] - sum(held["bands"]) if held else None, "everything else"))
    return keys[::-1]


class _Canvas:
    def __init__(self, height: int) -> None:
        self._shapes, self._words = Image.new("L", (WIDTH, height), _CLEAR), Image.new("L", (WIDTH, height))
        self.draw = ImageDraw.Draw(self._shapes)

    def write(self, x: float, y: float, text: str, anchor: str = "la", size: int = 13) -> None:
        ImageDraw.Draw(self._words).text((x, y), text, 255, ImageFont.load_default(size), anchor)

    def png(self) -> bytes:
        shade = np.round(np.asarray(self._words) / 255 * (_SHADES - 1)).astype(np.uint8)
        image, output = Image.fromarray(np.where(shade > 0, _CLEAR + shade, np.asarray(self._shapes))), io.BytesIO()
        image.putpalette([part for colour in _COLOURS for part in ImageColor.getcolor(colour, "RGBA")], "RGBA")  # type: ignore[union-attr]
        image.save(output, "png")
        return output.getvalue()


def _draw_plot(canvas: _Canvas, scene: Scene, columns: Columns, ooms: list[int]) -> None:
    draw, highest = canvas.draw, max(int(columns.reserved.max()), 1)
    left, right = scene.seconds(scene.start), scene.seconds(scene.end)

    def outline(sizes: Sizes) -> list[tuple[float, float]]:
        ys = (BOTTOM - sizes / highest * (BOTTOM - TOP)).tolist()
        return [(LEFT + c * COLUMN_PX + step, y) for c, y in enumerate(ys) for step in (0, COLUMN_PX)]

    def x_of(time: int) -> float:
        return LEFT + (scene.seconds(time) - left) / (right - left) * (RIGHT - LEFT)

    for start, end in scene.scale.folds:
        draw.rectangle((x_of(start), TOP, x_of(end), BOTTOM), _FOLD)
    stacked = bands(scene, columns)
    tops = [*itertools.accumulate(band["bytes"] for band in stacked)]
    rest = np.where(columns.allocated > columns.stacked.sum(axis=1), columns.allocated, 0)
    for slot, top in [(OTHER, rest), *zip((band["slot"] for band in stacked[::-1]), tops[::-1], strict=True)]:
        draw.polygon([(LEFT, BOTTOM), *outline(top), (RIGHT, BOTTOM)], slot)
    draw.line(outline(np.trim_zeros(columns.reserved, "b")), _INK)
    for time in ooms[-100:]:
        draw.line((x_of(time), TOP, x_of(time), BOTTOM), _ALARM, 2)
    for half, time in enumerate(scene.edges(2).tolist()):
        canvas.write(LEFT - 6, BOTTOM - half * (BOTTOM - TOP) / 2, format_size(highest * half / 2), "rm")
        label = format_duration(time - scene.start).replace("µ", "u") if half else "0"
        canvas.write(LEFT + half * (RIGHT - LEFT) / 2, BOTTOM + 6, label, "lmr"[half] + "a")


def _at_the_peak(run: Run) -> Scene | None:
    viewer = Viewer(run, Focus(width=RIGHT - LEFT))
    if (scene := viewer.scene(with_findings=False)) and scene.totals:
        viewer.focus.set(cursor=scene.totals.peak_at)
    return viewer.scene(with_findings=False)


def png(run: Run) -> bytes:
    with run.lock:
        scene = _at_the_peak(run)
        if scene is None or (columns := scene.columns) is None or scene.device is None:
            (canvas := _Canvas(TOP)).write(8, 8, "gpuviz: no tensor had been allocated yet.")
            return canvas.png()
        totals, keys = scene.trace.totals(scene.device), legend(scene, columns)
        ooms = [oom.time for oom in scene.trace.notes.ooms if oom.device == scene.device]
        _draw_plot(canvas := _Canvas(LEGEND_TOP + LINE_PX * len(keys) + 4), scene, columns, ooms)
        allocated, reserved = format_sizes(totals.peak_allocated, totals.peak_reserved)
    title = f"{device_label(scene.trace, scene.device)}: peak {allocated} allocated"
    title += f", {reserved} reserved" * (scene.device >= 0) + ", out of memory" * bool(ooms)
    title += ". Grey strips are folded time." * bool(scene.scale.folds)
    canvas.write(8, 8, f"gpuviz, {title}", size=14)
    canvas.write(LEFT - 6, LEGEND_TOP, "At peak", "ra")
    for index, (slot, size, text) in enumerate(keys):
        y = LEGEND_TOP + index * LINE_PX
        canvas.draw.rectangle((LEFT, y + 3, LEFT + 10, y + 13), slot)
        canvas.write(LEFT + 80, y, format_size(size), "ra")
        canvas.write(LEFT + 92, y, text)
    return canvas.png()
