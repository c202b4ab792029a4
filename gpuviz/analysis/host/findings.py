"""Gathers one process's findings about host, shared and pinned memory."""

from __future__ import annotations

from gpuviz.analysis.finding import Finding
from gpuviz.session.trace import Trace

from . import kills
from .leaks import host_leaks
from .pinned_leaks import pinned_leaks
from .pinned_waste import pinned_waste


def host_findings(
    trace: Trace, cpu_leaks: list[Finding], recorded: set[int | None], *, is_examined: bool
) -> list[Finding]:
    """`recorded` holds the pids of the run. A rank that ran out of memory is always examined."""
    if not (ran_out := kills.shortage(trace)) and not is_examined:
        return []
    ran_out_at = ran_out.time if ran_out and not ran_out.is_over else None
    growing = pinned_leaks(trace, ran_out=ran_out_at is not None)
    others = [] if growing else pinned_waste(trace)
    explained = sum(leak.bytes or 0 for leak in cpu_leaks + growing)
    growing += host_leaks(trace, explained=explained, recorded=recorded, ran_out_at=ran_out_at)
    causes = sorted(growing + cpu_leaks, key=lambda leak: -(leak.bytes or 0))
    return ([kills.host_oom(trace, ran_out, causes)] if ran_out else []) + growing + others
