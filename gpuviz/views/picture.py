"""A still picture of the timeline, saved with the notebook for where widgets do not run."""

from __future__ import annotations

import io

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ..analysis.text import printable
from ..session.run import Run
from ..units import format_duration, format_size
from .focus import Focus
from .header import device_label
from .palette import ALARM, INK, OTHER, OWNERS
from .scenes import Director
from .style import COLUMN_PX
from .timeline import stacking_order

WIDTH, HEIGHT = 900, 290
LEFT, TOP, RIGHT, BOTTOM = 70, 36, 890, 216
_TEXT = "#1f2328"


def png(run: Run) -> bytes:
    image = Image.new("RGB", (WIDTH, HEIGHT), "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(12)
    with run.lock:
        scene, columns = Director(Focus(width=RIGHT - LEFT)).scene(run) if run.traces else (None, None)
        if scene is None or columns is None or scene.device is None:
            image = image.crop((0, 0, WIDTH, TOP))
            ImageDraw.Draw(image).text((8, 8), "gpuviz: no tensor had been allocated yet.", _TEXT, font)
            return _encoded(image)
        totals, ooms = scene.trace.totals(scene.device), [o for o in scene.trace.notes.ooms if o.device == scene.device]
        title = (
            f"gpuviz, {device_label(scene.trace, scene.device)}: peak {format_size(totals.peak_allocated)} allocated"
        )
    title += f", {format_size(totals.peak_reserved)} reserved" * (scene.device >= 0) + ", out of memory" * bool(ooms)
    draw.text((8, 8), title, _TEXT, ImageFont.load_default(14))

    highest = max(int(columns.reserved.max()), 1)
    xs = np.arange(LEFT, RIGHT, COLUMN_PX)

    def outline(sizes: np.ndarray) -> list[tuple[float, float]]:
        ys = (BOTTOM - sizes / highest * (BOTTOM - TOP)).tolist()
        return [(x + step, y) for x, y in zip(xs.tolist(), ys, strict=False) for step in (0, COLUMN_PX)]

    order = stacking_order(columns)
    groups = columns.groups[order].tolist()
    bands = [(OWNERS[scene.palette.slots[g]], scene.palette.grouping.names[g]) for g in groups]
    tops = [*columns.stacked[:, order].cumsum(axis=1).T, columns.allocated]
    for index, ((colour, name), top) in enumerate(
        zip([(OWNERS[OTHER], "everything else"), *bands[::-1]], tops[::-1], strict=True)
    ):
        draw.polygon([(LEFT, BOTTOM), *outline(top), (RIGHT, BOTTOM)], colour)
        x, y = LEFT + index % 4 * 205, BOTTOM + 28 + index // 4 * 18
        draw.rectangle((x, y + 3, x + 9, y + 12), colour)
        draw.text((x + 14, y), printable(name).replace("›", ">")[:34], _TEXT, font)
    draw.line(outline(np.trim_zeros(columns.reserved, "b")), INK)
    for oom in ooms[-100:]:
        x = LEFT + (oom.time - scene.start) * (RIGHT - LEFT) // (scene.end - scene.start)
        draw.line((x, TOP, x, BOTTOM), ALARM, 2)
    for share in (0, 0.5, 1):
        draw.text((LEFT - 6, BOTTOM - share * (BOTTOM - TOP)), format_size(highest * share), INK, font, anchor="rm")
        label = format_duration((scene.end - scene.start) * share).replace("µ", "u") if share else "0"
        draw.text((LEFT + share * (RIGHT - LEFT), BOTTOM + 6), label, INK, font, anchor="lmr"[int(share * 2)] + "a")
    return _encoded(image)


def _encoded(image: Image.Image) -> bytes:
    output = io.BytesIO()
    image.quantize(64, dither=Image.Dither.NONE).save(output, "png")
    return output.getvalue()
