"""Draws a still picture of the timeline, which is saved with the notebook for viewers that cannot run widgets."""

from __future__ import annotations

import io
import itertools

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from gpuviz.core.array_types import Sizes
from gpuviz.session.run import Run
from gpuviz.terminal import printable
from gpuviz.units import format_duration, format_size
from gpuviz.views.palette import ALARM, INK, OTHER, OWNERS
from gpuviz.views.panels.header import device_label
from gpuviz.views.panels.memory.timeline import bands
from gpuviz.views.state.focus import Focus
from gpuviz.views.state.viewer import COLUMN_PX, Viewer

WIDTH, HEIGHT = 900, 290
LEFT, TOP, RIGHT, BOTTOM = 70, 36, 890, 216
_TEXT, _FOLD = "#1f2328", "#e4e7ea"


def png(run: Run) -> bytes:
    image = Image.new("RGB", (WIDTH, HEIGHT), "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(12)
    with run.lock:
        scene = Viewer(run, Focus(width=RIGHT - LEFT)).scene(with_findings=False)
        if scene is None or (columns := scene.columns) is None or scene.device is None:
            image = image.crop((0, 0, WIDTH, TOP))
            ImageDraw.Draw(image).text((8, 8), "gpuviz: no tensor had been allocated yet.", _TEXT, font)
            return _encoded(image)
        totals, ooms = scene.trace.totals(scene.device), [o for o in scene.trace.notes.ooms if o.device == scene.device]
        title = (
            f"gpuviz, {device_label(scene.trace, scene.device)}: peak {format_size(totals.peak_allocated)} allocated"
        )
    if scene.device >= 0:
        title += f", {format_size(totals.peak_reserved)} reserved"
    if ooms:
        title += ", out of memory"
    if scene.scale.folds:
        title += ". Idle time is folded into the pale strips."
    draw.text((8, 8), title, _TEXT, ImageFont.load_default(14))

    highest = max(int(columns.reserved.max()), 1)
    xs = np.arange(LEFT, RIGHT, COLUMN_PX)

    def outline(sizes: Sizes) -> list[tuple[float, float]]:
        ys = (BOTTOM - sizes / highest * (BOTTOM - TOP)).tolist()
        return [(x + step, y) for x, y in zip(xs.tolist(), ys, strict=False) for step in (0, COLUMN_PX)]

    stacked = bands(scene, columns)
    keys = [*((OWNERS[band["slot"]], band["name"]) for band in stacked), (OWNERS[OTHER], "everything else")]
    tops = [*itertools.accumulate(band["bytes"] for band in stacked), columns.allocated]
    for index, ((colour, name), top) in enumerate(zip(keys[::-1], tops[::-1], strict=True)):
        draw.polygon([(LEFT, BOTTOM), *outline(top), (RIGHT, BOTTOM)], colour)
        x, y = LEFT + index % 4 * 205, BOTTOM + 28 + index // 4 * 18
        draw.rectangle((x, y + 3, x + 9, y + 12), colour)
        draw.text((x + 14, y), printable(name).replace("›", ">")[:34], _TEXT, font)
    draw.line(outline(np.trim_zeros(columns.reserved, "b")), INK)
    left, right = scene.seconds(scene.start), scene.seconds(scene.end)

    def x_of(time: int) -> float:
        return LEFT + (scene.seconds(time) - left) / (right - left) * (RIGHT - LEFT)

    for start, end in scene.scale.folds:
        draw.rectangle((x_of(start), TOP, x_of(end), BOTTOM), _FOLD)
    for oom in ooms[-100:]:
        draw.line((x_of(oom.time), TOP, x_of(oom.time), BOTTOM), ALARM, 2)
    for share in (0, 0.5, 1):
        draw.text((LEFT - 6, BOTTOM - share * (BOTTOM - TOP)), format_size(highest * share), INK, font, anchor="rm")
        label = format_duration(scene.edges(2)[int(share * 2)] - scene.start).replace("µ", "u") if share else "0"
        draw.text((LEFT + share * (RIGHT - LEFT), BOTTOM + 6), label, INK, font, anchor="lmr"[int(share * 2)] + "a")
    return _encoded(image)


def _encoded(image: Image.Image) -> bytes:
    output = io.BytesIO()
    image.quantize(64, dither=Image.Dither.NONE).save(output, "png")
    return output.getvalue()
