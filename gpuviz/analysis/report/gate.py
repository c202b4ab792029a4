"""Decides whether a run should fail someone's CI, for `--fail-on` and `--max-peak`.

Every job in a folder is judged. A gate also fails when the recording cannot show that it should pass.
"""

from __future__ import annotations

from collections.abc import Iterator

from gpuviz.analysis.finding import KINDS, Finding
from gpuviz.analysis.findings import between_ranks, uneven_work
from gpuviz.analysis.memory.findings import memory_findings
from gpuviz.analysis.ranks.calls.unseen import unseen_collectives
from gpuviz.analysis.selection import highest_device, select_devices
from gpuviz.analysis.timing.findings import slow_steps
from gpuviz.errors import GpuvizError
from gpuviz.session.file.mirror import device_name
from gpuviz.session.modes import NEEDED_FOR
from gpuviz.session.run import Run
from gpuviz.units import format_ranks, format_sizes, parse_size

from .restarts import run_of_job

_ABOUT_RANKS = {"mismatch", "hang", "straggler", "stall"}


class Gate:
    def __init__(self, fail_on: list[str], max_peak: str | None) -> None:
        self._named = {kind.strip() for kinds in fail_on for kind in kinds.split(",")} - {""}
        if unknown := sorted(self._named - {*KINDS, "any", "problems"}):
            raise GpuvizError(
                f"--fail-on: {unknown[0]!r} is not a kind; choose from {', '.join(KINDS)}, problems or any"
            )
        self._kinds = set(KINDS) if self._named & {"any", "problems"} else self._named
        self._max_peak = None if max_peak is None else parse_size(max_peak)

    def objections(self, run: Run, hang_after: float) -> list[str]:
        if not self._kinds and self._max_peak is None:
            return []
        reasons = list(self._judge(run, hang_after))
        for job in run.other_jobs:
            own = self._judge(run_of_job(run.path, job.traces), hang_after)
            reasons += [f"in the job of {job.traces[0].name}, {reason}" for reason in own]
        return reasons

    def _judge(self, run: Run, hang_after: float) -> Iterator[str]:
        found = between_ranks(run, hang_after) if self._kinds & _ABOUT_RANKS else []
        found += memory_findings(run, every_device=True) if self._kinds - _ABOUT_RANKS else []
        found += slow_steps(run) + uneven_work(run) if self._named & {"slow_step", "any"} else []
        kinds = {each.kind for each in found if self._counts(each)}
        yield from (f"found {kind}" for kind in KINDS if kind in kinds)
        if self._max_peak is not None and select_devices(run):
            trace, device = highest_device(run)
            if (peak := trace.totals(device).peak_allocated) > self._max_peak:
                where = f"rank {trace.rank}, {device_name(device)}"
                yield "{} peaked at {} allocated, over {}".format(where, *format_sizes(peak, self._max_peak))
        yield from (f"not everything was seen: {reason}" for reason in self._blind_spots(run))

    def _counts(self, finding: Finding) -> bool:
        if finding.details.get("survived"):
            return False
        return bool(self._named & {"any", finding.kind}) or ("problems" in self._named and finding.is_problem)

    def _blind_spots(self, run: Run) -> Iterator[str]:
        yield from run.missing
        named_for_memory = self._named - _ABOUT_RANKS - {"any", "problems"}
        needs_memory = self._max_peak is not None or bool(self._kinds - _ABOUT_RANKS)
        has_calls = any(trace.collectives.count for trace in run.traces)
        ranked = [trace for trace in run.traces if trace.own_rank is not None]
        # Another tool's file for one rank can be judged alone, but our own folder should hold every rank.
        world = max((trace.world_size for trace in ranked if trace.has_heartbeats and run.path.is_dir()), default=0)
        if absent := set(range(world)) - {trace.rank for trace in ranked}:
            yield f"there is no recording of {format_ranks(absent)}"
        if unfinished := [trace.rank for trace in run.traces if not trace.finished]:
            yield f"{format_ranks(unfinished)} was killed, or is still running"
        if not select_devices(run) and (
            self._max_peak is not None or named_for_memory or not has_calls and needs_memory
        ):
            yield "no memory was recorded"
        if self._named & _ABOUT_RANKS and not has_calls and any(trace.mode != "native" for trace in run.traces):
            yield "this kind of recording holds no collectives"
        if self._named & _ABOUT_RANKS and any(not has_calls and each.kind != "all" for each in unseen_collectives(run)):
            yield "no collective was recorded, and the job has some that gpuviz could not see"
        for trace in run.traces:
            if trace.failure:
                yield f"rank {trace.rank} stopped recording early ({trace.failure})"
            if needed := [name for name in trace.left_out if self._kinds & NEEDED_FOR.get(name, set())]:
                yield f"rank {trace.rank} was recorded with GPUVIZ_OFF={','.join(needed)}"
            elif self._named & _ABOUT_RANKS and trace.misses_collectives and trace.mode == "native":
                yield f"rank {trace.rank} could not record collectives"
            if needs_memory and (dropped := sum(gap.dropped for gap in trace.notes.gaps)):
                yield f"rank {trace.rank} dropped {dropped:,} events"
            if self._kinds & _ABOUT_RANKS and len(trace.notes.dropped):
                yield f"rank {trace.rank} dropped some collectives"
            if self._kinds - _ABOUT_RANKS and trace.mode == "counters":
                yield f"rank {trace.rank} recorded only totals"
