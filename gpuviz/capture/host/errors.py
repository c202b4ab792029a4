"""Recognises the errors that a lack of host memory causes, by torch's own words for them."""

from __future__ import annotations

import re

from gpuviz.capture import clock
from gpuviz.session.tables.host_rows import HostError, HostFailure

_DEEPEST_CAUSE = 20
_WORKER = r"DataLoader worker \(pid(?:\(s\))? (\d+)[\d, ]*\) "
_SIGNS = (
    (HostFailure.SHARED_FULL, r"unable to .*(?:shared memory|</torch_).*No space left on device"),
    (HostFailure.BUS_ERROR, _WORKER + "is killed by signal: Bus error"),
    (HostFailure.WORKER_KILLED, _WORKER + "is killed by signal: Killed"),
    (HostFailure.ALLOCATION, r"DefaultCPUAllocator: (?:can't allocate|not enough) memory"),
)
_UNTOLD_DEATH = _WORKER + "exited unexpectedly$"


def host_errors(error: BaseException | None) -> list[HostError]:
    """A note if this error, or one that led to it, is of that kind."""
    texts, has_failed_allocation = list[str](), False
    for _ in range(_DEEPEST_CAUSE):
        if error is None:
            break
        has_failed_allocation |= isinstance(error, MemoryError)
        texts += [each for each in error.args[:1] if type(each) is str] if type(error) is RuntimeError else []
        error = error.__cause__ or error.__context__
    text = "\n".join(texts)
    # A worker that died of another signal has that in the cause of its error.
    untold = [] if "is killed by signal" in text else [(HostFailure.WORKER_KILLED, _UNTOLD_DEATH)]
    for failure, sign in (*_SIGNS, *untold):
        if found := re.search(sign, text, re.MULTILINE):
            return [HostError(clock.now(), failure.value, int(found[1]) if found.lastindex else None)]
    return [HostError(clock.now(), HostFailure.ALLOCATION.value, None)] if has_failed_allocation else []
