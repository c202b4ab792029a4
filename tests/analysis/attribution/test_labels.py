"""A label names an address at a time, and belongs only to the block that was there then."""

import numpy as np
import traces
from traces import MIB, START

import gpuviz
from gpuviz.analysis.attribution.labels import labels_of
from gpuviz.analysis.blocks.lifetimes import live_at
from gpuviz.core import EVENT, Action
from gpuviz.session.file.writer import Writer
from gpuviz.session.tables.model_rows import TensorRow

KEPT, REUSED, BUSY = 100 * MIB, 101 * MIB, 102 * MIB


def test_a_block_that_outlives_its_chunk_does_not_get_the_label_of_a_later_one(tmp_path, small_chunks):
    lifetime = (Action.ALLOC, Action.FREE_REQUESTED, Action.FREE_COMPLETED)
    rows = [(Action.SEGMENT_ALLOC, KEPT, 3 * MIB), (Action.ALLOC, KEPT, MIB), (Action.ALLOC, REUSED, MIB)]
    rows += [(action, BUSY, MIB) for action in lifetime * 200]
    rows += [(action, REUSED, MIB) for action in (*lifetime[1:], Action.ALLOC)]
    events = traces.as_events([(time, *row, 1) for time, row in enumerate(rows, 1)])
    end = int(events["time"][-1])
    writer = Writer(tmp_path / "a.gpuviz", traces.header())
    writer.notes(traces.names())
    writer.checkpoint(0, np.zeros(0, EVENT), START)
    for batch in np.array_split(events, 6):
        writer.events(batch)
        writer.end_chunk_if_full(int(batch["time"][-1]))
    writer.notes([TensorRow(address, end, "optimizer state", "head") for address in (KEPT, REUSED)])
    writer.close(end)
    (trace,) = gpuviz.open(tmp_path / "a.gpuviz")._run.traces

    def labelled_at(time):
        live = live_at(trace, 0, time)
        return {int(live["address"][index]) for index in labels_of(trace, live)}

    assert len(trace.chunks(0).starts) > 1
    assert (labelled_at(int(events["time"][2])), labelled_at(end)) == ({KEPT}, {KEPT, REUSED})
