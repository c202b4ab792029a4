"""Explains the fallback capture modes: what each leaves out, and how to get the native one."""

from __future__ import annotations

_LIMITS = {
    "history": "History mode: it is slower, and sees no modules, backward lines, CPU tensors or collectives.",
    "counters": "Counters mode: only totals are seen, ten times a second, with no owners or segments.",
}
_FIXES = {
    "history": "`gpuviz doctor` tells how to get the native tracker.",
    "counters": "Use PyTorch's default allocator to see each allocation.",
}


def explain_mode(mode: str, cause: str) -> str:
    return f"{_LIMITS.get(mode, mode)} Why: {cause.rstrip('.')}. {_FIXES.get(mode, '')}"
