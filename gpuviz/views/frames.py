"""The frames: everything that the browser needs in order to draw each panel, with no markup or layout in it.

Python supplies them live. In an exported page, the scripts in widgets/page work out those of the timeline, Segments,
Owners and Code, and look up the rest. Either way, the panel's file in widgets/panels draws them.

Sizes are bytes. Times are positions on the axis, which are seconds less folded idle time, and durations are seconds,
unless a comment says otherwise. A `slot` is an index into the palette.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NotRequired, TypedDict

from gpuviz.analysis.blocks.ledger import Ledger
from gpuviz.core.array_types import Floats, Integers, Sizes


class Empty(TypedDict):
    """Sent in place of a frame when there is nothing to show. The panel's script has the text for each reason."""

    empty: str


class StackLine(TypedDict):
    file: str
    line: int
    place: str
    function: str
    text: str | None
    own: bool  # Whether it is the user's code.


class OwnerDetails(TypedDict):
    place: str
    module: str | None
    folded_module: str | None
    phase: str | None
    stack: list[StackLine]  # Innermost first.


class BlockDetails(TypedDict):
    address: str
    size: int
    requested: int
    state: str  # "live", "pending free", "freed", or "free" for a hole.
    age: float | None  # None if the block is older than the recording.
    lived: float | None
    stream: str | None
    pool: str | None
    role: str | None
    tensor: str  # Its dtype and shape. It is empty if they are unknown.
    operator: str | None
    owner: OwnerDetails | None


class HoldersAnswer(TypedDict):
    names: list[str]  # It is empty if the selection has been freed.
    as_of: float | None  # When the job was asked, if it has moved on since. Each `as_of` is in true seconds.


class OwnerRow(TypedDict):
    number: int  # The number by which a click selects it.
    bytes: int
    blocks: int
    slot: int
    place: str
    module: str
    phase: str
    code: str
    link: tuple[str, int] | None  # Its file and line in the Code tab.
    tensors: dict[str, int]  # Bytes by dtype and shape, where those are known.
    path: list[int]  # Its boxes in the flame graph, as indices into the frame's `steps`.


class Part(TypedDict):
    role: str
    bytes: int
    modules: list[tuple[str | None, int]]


class OwnersFrame(TypedDict):
    cursor: int  # In nanoseconds.
    owners: list[OwnerRow]  # Rows that belong together in the table are merged there, under the first one's number.
    steps: list[tuple[str, str]]  # A name and its source text.
    ledger: Ledger | None
    made_of: list[Part] | None
    layers: list[tuple[str, str, int]] | None  # A layer, a role and their bytes. None unless that table is shown.
    block: BlockDetails | None
    owner: OwnerDetails | None
    holders: HoldersAnswer | None


class VariableRow(TypedDict):
    name: str
    kind: str
    type: str
    retained: int  # What deleting it alone frees.
    reachable: int
    line: str | None  # What to paste in order to free it.
    parts: list[tuple[str, str, int]]  # A name, a type and their bytes.


class VariablesFrame(TypedDict):
    variables: list[VariableRow]
    moment: str  # When they were listed: at the "start", after a "cell", at an "oom" or at the "end".
    cell: int | None  # The last cell to begin before that.
    age: float | None  # None if nothing has happened since.
    is_watched: bool  # Whether they are listed again after each cell.
    waits_for: int | None  # The cell that is running, if they are.
    incomplete: str | None


class ListedSource(TypedDict):
    name: str
    file: str
    is_cell: bool
    was_edited: bool


class SourceTotal(ListedSource):
    bytes: int  # At the cursor.


class ListedLine(TypedDict):
    """The part of a line that is the same wherever the cursor is. A line's bytes include those of all that it calls."""

    number: int
    called: int | None  # The number by which a click selects it. None if no stack passes through it.
    text: str
    problem: str | None  # The kind of the most serious problem that was found at it.
    peak: int
    peak_at: int | None  # In nanoseconds.
    peak_tensors: list[tuple[str, int]]  # Bytes by dtype and shape, largest first.


class CodeRow(ListedLine):
    bytes: int
    own: int  # The part of `bytes` for which this is the user's innermost line.
    tensors: list[tuple[str, int]]


class CodeFrame(TypedDict):
    sources: list[SourceTotal]
    shown: int  # An index into `sources`.
    lines: list[CodeRow]
    selected: int | None  # An index into `lines`.
    unplaced: int  # The bytes with none of the user's lines in their stack.
    is_complete: bool  # Whether the peaks are from the whole recording.


class PinnedCounters(TypedDict):
    held: int
    in_use: int | None
    blocks: int
    pin_calls: int
    pin_time: float


class PinnedSite(TypedDict):
    place: str
    bytes: int
    blocks: int


class HostFigures(TypedDict):
    resident: int
    processes: int
    total: int | None
    shared: int | None
    shared_limit: int | None
    free: int
    limit: int
    is_cgroup: bool


class PinnedMoment(TypedDict):
    host: HostFigures | None  # None if the file has no samples of the host.
    counters: PinnedCounters | None  # None if nothing is ever pinned.
    sites: list[PinnedSite]
    rounding: int
    gap: int  # Pinned bytes that are in use, but in no live block.
    gap_cause: str | None


class PinnedFrame(PinnedMoment):
    start: float
    end: float
    latest: float
    held: Sizes  # For each column.
    in_use: Sizes  # -1 where it is unknown.
    resident: Sizes
    total: Sizes
    shared: Sizes
    limit: Sizes  # The `total` at which nothing would be free.
    as_of: float | None  # The time of the moment's figures, if an exported page holds none for the cursor.


class CallKind(TypedDict):
    """What many calls have in common."""

    operation: str | None
    group: str
    group_title: str
    members: int
    dtype: str | None
    peer: int | None
    absent: str | None
    error: str | None
    estimated: bool
    source: str  # As in `session.collectives()`.
    spans_a_graph: bool  # Whether its times are those of a whole CUDA graph.
    owner: NotRequired[OwnerDetails]  # It is left out where only a tooltip is needed.
    place: str


class SelectedCall(TypedDict):
    kind: CallKind
    figures: dict[str, float]  # One row of call_table.FIELDS.


class Outline(TypedDict):
    row: int
    start: float
    end: float


class LatenessSummary(TypedDict):
    highest: float
    unit: str
    first: int  # The numbers of the first and the last step or collective that are shown, and that the totals cover.
    last: int
    is_zoomed: bool
    totals: list[tuple[int, float]]  # A rank and its time late, latest first.


class RankMemorySummary(TypedDict):
    highest: float
    ranks: int
    peaks: list[tuple[int, int]]


class CollectivesFrame(TypedDict):
    why_none: str | None  # If there are no calls, and so only the ranks' memory is drawn.
    calls: int
    unseen: list[str]  # A message for each kind of collective that the job uses and the recording lacks.
    has_graphs: bool  # Whether some calls have only their CUDA graph's times.
    group_count: int
    groups: list[tuple[str, str]]  # The first few names, each with a description.
    lanes_shown: int
    lanes: int
    complete: bool
    selected: SelectedCall | None
    outlines: list[Outline]  # The selected collective in each lane.
    lateness: LatenessSummary | None
    memory: RankMemorySummary | None


class BlockingLine(TypedDict):
    """Its figures are means for one step."""

    place: str
    file: str | None
    line: int | None
    blocked: float
    waits: float
    pageable: float  # The bytes that it copies to or from pageable memory.


class GpuActivity(TypedDict):
    busy: float | None
    others: int | None  # The other processes on the GPU.
    lines: list[BlockingLine]


class StepsFrame(TypedDict):
    cursor: float
    steps: dict[
        str, Floats | Integers
    ]  # The columns of `session.steps()`, with each bar's `left`, `right` and `length`.
    steps_in_a_bar: int
    typical: dict[str, float]  # The same durations. In both, unknown is -1.
    on_gpu: bool
    activity: GpuActivity | None  # Over the latest steps.
    loading_share: float | None  # Of all the steps in view, stalls included.
    rank: int
    late_ranks: str | None  # The stragglers that hold this rank up, in words.
    rank_count: int
    ranks: list[dict[str, float]]  # The typical step of each rank that is shown side by side, with its `rank`.


class FindingRow(TypedDict):
    kind: str
    is_problem: bool
    message: str
    code: str | None
    link: tuple[str, int] | None
    notes: list[str]
    card: str | None  # An OOM's, as the HTML that a failed cell shows.


class FindingsFrame(TypedDict):
    findings: list[FindingRow]
    more: int
    as_of: float | None
    earlier_attempts: list[str]


Frame = Mapping[str, object]  # Any of these, or of those in picture_frames.py.
