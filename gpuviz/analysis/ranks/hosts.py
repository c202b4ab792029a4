"""Says which hosts the ranks to blame are on, since ranks that fail together often share one."""

from __future__ import annotations

from collections.abc import Collection

from gpuviz.session.run import Run
from gpuviz.session.tables.versions import Table
from gpuviz.terminal import as_unicode
from gpuviz.units import listed

_MOST_NAMED = 4


def _ranks_by_host(run: Run) -> dict[str, set[int]]:
    def gather() -> dict[str, set[int]]:
        found: dict[str, set[int]] = {}
        for trace in run.traces:
            if trace.own_rank is not None and (host := trace.header.get("host")):
                found.setdefault(as_unicode(str(host)), set()).add(trace.rank)
        return found

    return run.cache.get(_ranks_by_host, gather, reads=Table.INFO)


def hosts_of(run: Run, ranks: Collection[int]) -> list[str]:
    """The hosts that are known, of these ranks."""
    wanted = set(ranks)
    return [host for host, own in _ranks_by_host(run).items() if not own.isdisjoint(wanted)]


def shared_hosts(run: Run, ranks: Collection[int]) -> str:
    """A sentence on where these ranks are. It is empty if that tells nothing, as when the job has only one host."""
    by_host, hosts = _ranks_by_host(run), hosts_of(run, ranks)
    there = {rank for host in hosts for rank in by_host[host]}
    if len(hosts) == len(by_host) or len(hosts) > _MOST_NAMED or not hosts or not there.issuperset(ranks):
        return ""
    if len(ranks) == 1:
        return f"Rank {min(ranks)} is on host {hosts[0]}."
    if len(there) == len(ranks):
        return f"Those are all the ranks on host{'s' if len(hosts) > 1 else ''} {listed(hosts)}."
    return f"Those ranks share host {hosts[0]}." if len(hosts) == 1 else ""
