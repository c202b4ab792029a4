"""Describes the selected owner or block, for whichever panel shows it."""

from __future__ import annotations

import numpy as np

from gpuviz.analysis.attribution.owners import Author, Owner
from gpuviz.analysis.attribution.roles import OLDER, ROLES, roles_of
from gpuviz.analysis.attribution.shapes import Tensor, tensors_of
from gpuviz.core import NEVER, unsigned
from gpuviz.core.array_types import BlockRecord
from gpuviz.session.tables.rows import Origin
from gpuviz.units import SECOND
from gpuviz.views.frames import BlockDetails, OwnerDetails, StackLine
from gpuviz.views.state.scene import Scene

MOST_LINES = 24


def owner_details(owner: Owner) -> OwnerDetails:
    """torch's own frames are left out of the stack, unless there are no others."""
    lines = [line for line in owner.stack if line.author is not Author.TORCH] or list(owner.stack)
    stack = [
        StackLine(
            file=line.file,
            line=line.line,
            place=line.place,
            function=line.function,
            text=line.text,
            own=line.author is Author.USER,
        )
        for line in lines[::-1][:MOST_LINES]
    ]
    return OwnerDetails(
        place=owner.place, module=owner.module, folded_module=owner.folded_module, phase=owner.phase, stack=stack
    )


def code_link(owner: Owner | None) -> tuple[str, int] | None:
    """The file and line of an owner in the Code tab, if it has one there."""
    site = owner.site if owner else None
    return (site.file, site.line) if site and site.text and site.author is Author.USER else None


def stream_name(origin: Origin | None, device: int) -> str | None:
    if origin is None or device < 0:
        return None
    return f"{unsigned(origin.stream):#x}" if origin.stream else "default"


def private_pool(origin: Origin | None) -> str | None:
    return origin.pool if origin and origin.is_private_pool else None


def block_details(scene: Scene, block: BlockRecord | None) -> BlockDetails | None:
    if block is None or scene.device is None:
        return None
    requested, born, freeing, freed = (
        int(block[name]) for name in ("requested", "allocated_at", "free_requested_at", "freed_at")
    )
    origin = scene.trace.notes.origins.get(int(block["origin"]))
    state = "live" if scene.cursor < freeing else "pending free" if scene.cursor < freed else "freed"
    tensors, (index,) = tensors_of(scene.trace, np.atleast_1d(block))
    tensor = tensors[index] if requested else Tensor()
    (role,) = roles_of(scene.trace).of_blocks(np.atleast_1d(block), scene.device)
    return BlockDetails(
        address=f"{unsigned(int(block['address'])):#x}",
        size=int(block["size"]),
        requested=requested,
        state=state if requested else "free",
        age=max(scene.cursor - born, 0) / SECOND if born else None,
        lived=(freeing - born) / SECOND if born and freeing != NEVER else None,
        stream=stream_name(origin, scene.device),
        pool=private_pool(origin),
        role=ROLES[role] if requested and role != OLDER else None,
        tensor=tensor.form,
        operator=tensor.operator,
        owner=owner_details(scene.owners[int(block["owner"])]) if requested else None,
    )
