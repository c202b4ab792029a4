"""Says which of a job's collectives the recording lacks, and how to see them, so that no rows never means no calls."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from gpuviz.session.run import Run
from gpuviz.session.tables.communicators import BYPASSING_LIBRARIES, PLUGIN_PROBLEMS
from gpuviz.session.tables.versions import Table
from gpuviz.session.trace import Trace
from gpuviz.units import format_ranks, listed

_USE_THE_PLUGIN = "Record with `gpuviz run --nccl` or `gpuviz.record(nccl=True)` to see them."
# Those that can be turned off, so that NCCL makes their calls.
_SWITCHES = {
    "vllm_all_reduce": "vLLM's `--disable-custom-all-reduce`",
    "sglang_all_reduce": "SGLang's `--disable-custom-all-reduce`",
}
_NO_HOOKS = "No collective was recorded: gpuviz's collective hooks were not running. `gpuviz doctor` says why."
_GRAPHS = {
    "older": "Replays of CUDA graphs that were captured before the recording began are not seen, and those graphs may "
    "hold collectives. Start the recording before they are captured.",
    "foreign": "Collectives were captured into a CUDA graph whose replays are not seen. gpuviz follows only graphs "
    "that `torch.cuda.CUDAGraph` captures and replays, with `graph_capture` and `graph_replays` not in GPUVIZ_OFF.",
}


class Unseen(NamedTuple):
    kind: str  # "all", "direct", "kernels" or "graphs"
    ranks: list[int]
    message: str


def _names(trace: Trace, fact: str) -> list[str]:
    found = trace.notes.info.get(fact)
    return [str(name) for name in found] if isinstance(found, list | tuple) else []


def _titles(names: list[str]) -> str:
    return listed([BYPASSING_LIBRARIES[name].title for name in names])


def _in_libraries(trace: Trace, has_peers: bool) -> Iterator[tuple[str, str]]:
    plugin = str(trace.notes.info.get("nccl_plugin"))
    loaded = [name for name in _names(trace, "bypassing_libraries") if has_peers and name in BYPASSING_LIBRARIES]
    direct = [name for name in loaded if BYPASSING_LIBRARIES[name].calls_nccl]
    lead = f"The job has loaded {_titles(direct)}, whose calls" if direct else "Calls that"
    if plugin in PLUGIN_PROBLEMS and plugin != "no_nccl":
        why = f"The NCCL profiler plugin was not loaded: {PLUGIN_PROBLEMS[plugin]}."
        yield "direct", f"{lead} go straight to NCCL {'and ' * bool(direct)}are not seen. {why}"
    elif direct and plugin != "on":
        yield "direct", f"{lead} go straight to NCCL and are not seen. {_USE_THE_PLUGIN}"
    if own := [name for name in loaded if name not in direct]:
        text = f"The job has loaded {_titles(own)}, whose collectives do not go through NCCL and are not seen."
        text += " torch.profiler shows those kernels."
        if switches := [_SWITCHES[name] for name in own if name in _SWITCHES]:
            text += f" {listed(switches)} sends all-reduces to NCCL instead, where `--nccl` sees them."
        yield "kernels", text


def _of_a_rank(trace: Trace, has_peers: bool) -> Iterator[tuple[str, str]]:
    if trace.misses_collectives:
        if has_peers:
            yield (
                "all",
                _NO_HOOKS,
            )
        return
    yield from _in_libraries(trace, has_peers)
    yield from (("graphs", _GRAPHS[name]) for name in _names(trace, "unseen_graphs") if name in _GRAPHS)


def unseen_collectives(run: Run) -> list[Unseen]:
    def find() -> list[Unseen]:
        ranks: dict[tuple[str, str], list[int]] = {}
        has_peers = len(run.traces) > 1 or any(trace.world_size > 1 for trace in run.traces)
        for trace in run.traces:
            for gap in _of_a_rank(trace, has_peers):
                ranks.setdefault(gap, []).append(trace.rank)
        return [
            Unseen(kind, own, text if len(own) == len(run.traces) else f"On {format_ranks(own)}: {text}")
            for (kind, text), own in ranks.items()
        ]

    return run.cache.get(unseen_collectives, find, reads=Table.INFO | Table.GROUPS)
