"""Explains what a fallback capture mode or GPUVIZ_OFF leaves out of a recording."""

from __future__ import annotations

_LIMITS = {
    "history": "History mode: it is slower, and sees no modules, backward lines, CPU tensors or collectives.",
    "counters": "Counters mode: only totals are seen, ten times a second, with no owners or segments.",
}
_FIXES = {
    "history": "`gpuviz doctor` says how to get the native tracker.",
    "counters": "Use PyTorch's default allocator to see each allocation.",
}
# Names in GPUVIZ_OFF without which a kind of finding can be missed.
NEEDED_FOR = {
    "collective_kernels": {"mismatch", "hang", "straggler", "stall"},
    "work_wrapper": {"hang", "stall"},
    "operator_callbacks": {"leak", "slow_step"},
    "host_sampler": {"leak", "host_oom"},
    "code_dealloc": {"leak"},
    **{name: {"slow_step"} for name in ("gc_callback", "transfers", "import_tables", "driver_queries")},
}


def explain_mode(mode: str, cause: str) -> str:
    fix = "Unset it to see more." if cause.startswith("GPUVIZ_OFF") else _FIXES.get(mode, "")
    return f"{_LIMITS.get(mode, mode)} Why: {cause.rstrip('.')}. {fix}"


def explain_left_out(lost: dict[str, str]) -> str:
    details = (f"Lost without {name}: {what}" for name, what in lost.items() if what)
    return " ".join([f"Recorded with GPUVIZ_OFF={','.join(lost)}.", *details])
