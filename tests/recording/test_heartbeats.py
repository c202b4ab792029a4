"""The native thread appends heartbeats to the same file as the writer, at any moment."""

import os

from processes import wait_until
from truth import empty

import gpuviz
from gpuviz.session.file import records, writer
from gpuviz.session.file.trimming import summaries


def end_a_chunk_just_before_a_heartbeat():
    def write_then_wait_for_a_heartbeat(descriptor, data):
        written = write(descriptor, data)
        if data.startswith(records.SUMMARY):
            os.write, size = write, os.fstat(descriptor).st_size
            wait_until(lambda: os.fstat(descriptor).st_size > size)
        return written

    writer.CHUNK_EVENTS, write = 300, os.write
    with gpuviz.record("job.gpuviz") as session:
        session.report()
        os.write = write_then_wait_for_a_heartbeat
        for _ in range(500):
            empty(512, "cpu")
        session.report()


def test_a_heartbeat_after_a_summary_does_not_break_the_links_between_summaries(cpu, tmp_path):
    cpu.call(end_a_chunk_just_before_a_heartbeat)
    file = records.RecordFile(tmp_path / "job.gpuviz")
    written = [record for record in file.records(records.PREAMBLE.size, file.size()) if record.kind == records.SUMMARY]
    assert len(written) > 2 and summaries(file, file.latest_summary, file.size()) == written and not cpu.notices
