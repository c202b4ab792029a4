"""Reduces a layout of any number of blocks to the few thousand shapes that the segment map draws."""

from __future__ import annotations

import numpy as np

from gpuviz.analysis.attribution.shapes import tensors_of
from gpuviz.analysis.blocks.lifetimes import FREE, Layout
from gpuviz.core import unsigned
from gpuviz.core.array_types import Floats, Indexes, Mask, Sizes, Spans
from gpuviz.session.tables.notes import Notes
from gpuviz.units import MIB, SECOND
from gpuviz.views.palette import OTHER
from gpuviz.views.picture_frames import Holes, Keeper, Named, Place, Shapes
from gpuviz.views.state.focus import MapZoom
from gpuviz.views.state.scene import Scene

MOST_SHAPES = 4000
WIDEST_COUNTED = 1 / 64  # A wide block is one shape, so it takes no more than this share of a segment's cells.
SIZE_STEP = 512  # Sizes within one step count as equal when a shape's largest block is chosen.
LARGEST_HOLES = 3
MOST_NAMED, MOST_KEEPERS = 40, 12
SMALL_SEGMENT = 2 * MIB  # Every segment of the small pool has this size, and none of the large pool's does.
LARGE_PAGE = 20 * MIB  # An expandable segment of the large pool grows in steps of this size.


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


def of_the_small_pool(segments: Spans) -> Mask:
    return np.where(segments["expandable"], segments["size"] % LARGE_PAGE != 0, segments["size"] == SMALL_SEGMENT)


def free_bytes(layout: Layout) -> Sizes:
    """The free bytes of each segment."""
    free = np.flatnonzero(layout.state == FREE)
    return np.bincount(layout.segment_of[free], layout.blocks["size"][free], len(layout.segments)).astype(np.int64)


def _in_words(scene: Scene, layout: Layout, chosen: list[int]) -> list[str]:
    """Each block's dtype and shape, or else its module or its line."""
    tensors, index = tensors_of(scene.trace, blocks := layout.blocks.take(np.array(chosen, int)))
    owners = (scene.owners[number] for number in blocks["owner"].tolist())
    return [tensors[i].form or owner.module or owner.place for i, owner in zip(index.tolist(), owners, strict=True)]


def named(scene: Scene, layout: Layout, drawn: Shapes) -> list[Named]:
    alone = np.flatnonzero((drawn["count"] == 1) & (drawn["state"] != FREE))
    chosen = drawn["block"][alone[np.argsort(-drawn["size"][alone], kind="stable")[:MOST_NAMED]]].tolist()
    return [Named(block=block, text=text) for block, text in zip(chosen, _in_words(scene, layout, chosen), strict=True)]


def keepers(scene: Scene, layout: Layout, free: Sizes) -> list[Keeper]:
    """An expandable segment gives back its free pages one by one, so no block keeps it."""
    sizes = layout.segments["size"]
    kept = np.flatnonzero((2 * free > sizes) & (free < sizes) & (sizes > SMALL_SEGMENT))
    kept = kept[layout.segments["expandable"][kept] == 0]
    chosen, counts = [], []
    for segment in kept[np.argsort(-free[kept], kind="stable")[:MOST_KEEPERS]].tolist():
        first, end = np.searchsorted(layout.segment_of, [segment, segment + 1])
        used = first + np.flatnonzero(layout.state[first:end] != FREE)
        chosen.append(int(used[layout.blocks["size"][used].argmax()]))
        counts.append(len(used))
    return [
        Keeper(**place_of(layout, block), blocks=count, text=text, place=scene.owners[int(owner)].place)
        for block, count, text in zip(chosen, counts, _in_words(scene, layout, chosen), strict=True)
        for owner in [layout.blocks["owner"][block]]
    ]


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
