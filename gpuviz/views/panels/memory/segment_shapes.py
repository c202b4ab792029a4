"""Reduces a layout of any number of blocks to the few thousand shapes that the segment map draws."""

from __future__ import annotations

import numpy as np

from gpuviz.analysis.blocks.lifetimes import FREE, Layout
from gpuviz.core import unsigned
from gpuviz.core.array_types import Floats, Indexes
from gpuviz.session.tables.notes import Notes
from gpuviz.units import SECOND
from gpuviz.views.palette import OTHER
from gpuviz.views.picture_frames import Holes, Place, Shapes
from gpuviz.views.state.focus import MapZoom
from gpuviz.views.state.scene import Scene

MOST_SHAPES = 4000
WIDEST_COUNTED = 1 / 64  # A wide block is one shape, so it takes no more than this share of a segment's cells.
SIZE_STEP = 512  # Sizes within one step count as equal when a shape's largest block is chosen.
LARGEST_HOLES = 3


def heading(notes: Notes, origin_number: int) -> str:
    origin = notes.origins.get(origin_number)
    pool = f"Private pool {origin.pool}" if origin and origin.is_private_pool else "Default pool"
    return f"{pool}, stream {unsigned(origin.stream):#x}" if origin and origin.stream else f"{pool}, default stream"


def place_of(layout: Layout, block: int) -> Place:
    segment = int(layout.segment_of[block])
    offset = int(layout.blocks["address"][block] - layout.segments["address"][segment])
    return Place(segment=segment, offset=offset, size=int(layout.blocks["size"][block]))


def holes(layout: Layout) -> Holes:
    free = np.flatnonzero(layout.state == FREE)
    sizes = layout.blocks["size"][free]
    return Holes(
        count=len(free),
        bytes=int(sizes.sum()),
        largest=[place_of(layout, block) for block in free[np.argsort(-sizes, kind="stable")[:LARGEST_HOLES]].tolist()],
        in_unused_segments=int(sizes[sizes == layout.segments["size"][layout.segment_of[free]]].sum()),
    )


def _shape_starts(position: Floats, width: Floats) -> Indexes:
    """The index of each shape's first block. If there are too many blocks, small neighbours share a shape.

    `position` is the segment's number plus the share of it that lies before the block. `width` is its own share.
    """
    if len(position) <= MOST_SHAPES:
        return np.arange(len(position))
    cells = 2 ** int(np.log2(max(MOST_SHAPES / 2 / max(np.minimum(width, WIDEST_COUNTED).sum(), 1e-9), 1)))
    return np.flatnonzero((np.diff(np.floor(position * cells), prepend=-1) != 0) | (width * cells >= 1))


def shapes(scene: Scene, layout: Layout, zoom: MapZoom | None) -> tuple[Shapes, list[str]]:
    """The shapes, and the summaries of their owners. The part under a zoom gets finer shapes than the rest."""
    blocks, segment = layout.blocks, layout.segment_of
    sizes, segment_sizes = blocks["size"].copy(), layout.segments["size"].astype(float)[segment]
    offsets = blocks["address"] - layout.segments["address"].copy()[segment]
    left, width = offsets / segment_sizes, sizes / segment_sizes
    first = _shape_starts(segment + left, width)
    if zoom and len(first) < len(blocks):
        seen = np.flatnonzero((left + width >= zoom.left) & (left <= zoom.right) & np.isin(segment, zoom.segments))
        first = np.union1d(first, seen[_shape_starts((segment + left)[seen], width[seen])])
    # A shape takes the colour of its largest block, whose index is carried in the low bits through the maximum.
    tagged = np.minimum(sizes // SIZE_STEP, 2**37) << 25 | np.arange(len(blocks))
    largest = np.maximum.reduceat(tagged, first) & (2**25 - 1)
    owners, summary = np.unique(blocks["owner"][largest], return_inverse=True)
    born = blocks["allocated_at"][largest]
    found = Shapes(
        block=largest.astype(np.int32),
        segment=segment[first].astype(np.int32),
        offset=offsets[first],
        size=np.add.reduceat(sizes, first),
        count=np.diff(first, append=len(blocks)).astype(np.int32),
        state=layout.state[largest].astype(np.uint8),
        slot=np.where(layout.state[largest] == FREE, OTHER, scene.slots(blocks.take(largest))),
        summary=summary.astype(np.int32),
        age=np.where(born > 0, (scene.cursor - born) / SECOND, -1).astype(np.float32),
    )
    return found, [scene.owners[number].summary for number in owners.tolist()]
