"""The frames of the header, the timeline and the segment map. frames.py says what a frame is, and its units."""

from __future__ import annotations

from typing import TypedDict

from gpuviz.core.array_types import Counts, Floats, Indexes, Integers, Sizes

from .frames import BlockDetails, HoldersAnswer


class Capacity(TypedDict):
    """What PyTorch can reserve on the device."""

    bytes: int
    of_process: bool  # Whether it is the process's own limit.
    is_inferred: bool
    total: int | None  # The GPU's size.


class HeaderFrame(TypedDict):
    state: str  # A session.status.State, or "waiting" while there is no recording yet.
    paused: bool
    written_at: float | None  # For a recording with no end, the Unix time of its last record.
    waiting_for: str | None  # The path, while it holds no recording yet.
    name: str  # The name of the notebook or the file.
    totals: list[tuple[str, int]]  # At the end or at the pause, and never at the cursor.
    capacity: Capacity | None
    problems: list[str]
    notices: list[str]


class Band(TypedDict):
    name: str
    caption: str  # For a line, its code or its module. It is empty if neither is known.
    slot: int
    bytes: Sizes  # For each column.


class Singles(TypedDict):
    """Allocations to draw as shapes of their own, lowest first. Each field has one value for each allocation."""

    size: Sizes
    slot: Indexes
    first: Indexes  # The first column in which it is live.
    end: Indexes  # The column after the last.
    life: Floats  # -1 if it is unknown.
    summary: list[str]


class PredictionKey(TypedDict):
    change: str
    peak_reserved: int
    peak_allocated: tuple[int, int] | None  # The peak's range, if the job itself is changed.
    verdict: str | None
    command: str | None
    notes: list[str]
    highest: int  # The curve's highest point on the screen.
    as_of: float | None


class AtCursor(TypedDict):
    allocated: int
    bands: list[int]  # In the order of the frame's `bands`.


class TimelineFrame(TypedDict):
    start: float
    end: float
    latest: float  # Nothing is drawn after this.
    cursor: float
    elapsed: float  # The cursor in true seconds, with the folded time.
    moment: str | None  # "oom", "peak" or "now", if the cursor is at one.
    is_held: bool  # Whether the job goes on, and the cursor does not follow it.
    at_cursor: AtCursor | None  # None if the events of that moment are gone.
    phases: list[tuple[str, float, float]]  # The phases of the step that One step chose.
    zoomed: bool
    on_gpu: bool
    allocated: Sizes  # For each column.
    reserved: Sizes
    outside: Sizes  # What this process holds outside PyTorch. It is 0 where the driver did not say.
    bands: list[Band]  # Lowest first. The rest of `allocated` is drawn on top of them, in grey.
    singles: Singles | None
    limit: int | None
    prediction: PredictionKey | str | None  # A string says why there is none.


class Segments(TypedDict):
    """Each field has one value for each segment, in address order."""

    size: Sizes
    free: Sizes
    is_small: Integers  # Whether it is of the small pool.
    heading: Indexes  # An index into the frame's `headings`.
    registered: Integers


class Shapes(TypedDict):
    """Each field has one value for each shape. A shape is one block, or a run of blocks too small to tell apart."""

    block: Indexes  # The number by which a click selects it.
    segment: Indexes
    offset: Sizes
    size: Sizes
    count: Counts
    state: Indexes  # An index into analysis.blocks.STATES.
    slot: Indexes
    summary: Indexes  # An index into the frame's `summaries`.
    age: Floats  # -1 if it is unknown.


class Place(TypedDict):
    """Where a block lies in the segment map."""

    segment: int
    offset: int
    size: int


class Buffer(Place):
    call: str


class Holes(TypedDict):
    count: int
    bytes: int
    largest: list[Place]  # The three largest.
    in_unused_segments: int


class Named(TypedDict):
    """What a large block holds."""

    block: int
    text: str


class Keeper(Place):
    """The largest live block of a mostly empty segment, which keeps the segment from going back to the driver."""

    blocks: int  # How many are in use in the segment.
    text: str
    place: str


class SegmentsFrame(TypedDict):
    cursor: int  # In nanoseconds, so that a click can name the exact moment that was on the screen.
    segments: Segments
    headings: list[str]
    shapes: Shapes
    summaries: list[str]
    buffers: list[Buffer]
    holes: Holes
    named: list[Named]
    keepers: list[Keeper]  # Those that keep the most come first.
    failed: int | None  # The size of the allocation that failed at the cursor.
    pending: int
    thinned: bool  # Whether some blocks were left out, and so are drawn as free.
    selected_place: Place | None
    block: BlockDetails | None
    holders: HoldersAnswer | None
    picture_narrowed: bool  # Whether the picture over time covers only a part of the span.
