"""Lets the descendants of a process that records to a folder record themselves there, with no edit.

Each stands by, and begins only if it initialises CUDA or a process group, so DataLoader workers write nothing.
"""

from __future__ import annotations

import contextlib
import json
import multiprocessing.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import say
from . import controller, identity
from .collectives.groups import GROUP_FACTORY, c10d_of
from .imports import TorchWatcher, imported_torch
from .patches import Patches

BOOT = str(Path(__file__).parent / "boot")

_offers: list[str] = []
_inherited = os.environ.get(identity.INHERITANCE)
_begun = False


def _publish() -> None:
    terms = _offers[-1] if _offers else _inherited
    own = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    path = [BOOT] * bool(terms) + [entry for entry in own if entry != BOOT]
    for name, value in ((identity.INHERITANCE, terms), ("PYTHONPATH", os.pathsep.join(path))):
        if value:
            os.environ[name] = value
        else:
            os.environ.pop(name, None)


def offer(folder: Path, family: str, options: dict[str, Any]) -> str:
    terms = {"folder": str(folder), "family": family, "pid": os.getpid(), "rank": identity.rank_variable(), **options}
    _offers.append(json.dumps(terms))
    _publish()
    return _offers[-1]


def withdraw(terms: str) -> None:
    if terms in _offers:
        _offers.remove(terms)
        _publish()


def note_own_recording() -> None:
    """A descendant that records on its own account is not recorded a second time."""
    global _begun
    _begun = True


def _begin() -> None:
    """Runs inside the job's own initialisation, which must succeed whatever happens here."""
    from .recording import Recording

    if _begun or not (terms := identity.inheritance()):
        return
    note_own_recording()
    try:
        recording = Recording(terms["folder"], cpu=terms["cpu"], max_disk=terms["max_disk"], overwrite=False)
        recording.inherited, recording.logs_hangs = True, terms["logs_hangs"]
        connection = controller.connect(recording)
        # multiprocessing's children leave through os._exit, with no exit handlers.
        multiprocessing.util.Finalize(None, lambda: connection.close(sys.exception()), exitpriority=-100)
    except Exception as error:
        say(f"process {os.getpid()} is not recorded: {error}")


def stand_by(torch: Any) -> None:
    patches, c10d = Patches(), c10d_of(torch)

    def before_first_group(original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        patches.undo()
        first = not _begun
        _begin()
        factory = getattr(c10d, GROUP_FACTORY) if first else original  # the recording has just wrapped it
        return factory(*arguments, **named)

    with contextlib.suppress(Exception):
        if c10d:
            patches.wrap(c10d, GROUP_FACTORY, before_first_group)
        # Queued directly: _lazy_call's lock may have been held when this process was forked.
        if (torch.version.cuda or torch.version.hip) and not torch.cuda._is_in_bad_fork():
            torch.cuda._queued_calls.append((_begin, []))


def _after_fork() -> None:
    global _begun, _inherited
    _begun, _inherited = False, os.environ.get(identity.INHERITANCE)
    _offers.clear()
    if _inherited and (torch := imported_torch()):
        stand_by(torch)
    elif _inherited:
        TorchWatcher(stand_by)


os.register_at_fork(after_in_child=_after_fork)
