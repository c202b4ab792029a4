"""Decides each block's role, such as a parameter, a gradient or an activation.

A live recording notes the addresses of parameters and optimizer state. Every other role is inferred from the code and
the phase that allocated a block, and from how long it lived.
"""

from __future__ import annotations

import re

import numpy as np

from gpuviz.analysis.arrays import distinct_rows, first_places
from gpuviz.analysis.blocks.grouping import UNKNOWN, Grouping
from gpuviz.analysis.blocks.lifetimes import blocks_between
from gpuviz.core import NEVER, Replay
from gpuviz.core.array_types import (
    Blocks,
    Indexes,
    Integers,
    Levels,
    Mask,
    Numbers,
    OwnerNumbers,
    RoleNumbers,
    Sizes,
    Times,
)
from gpuviz.session.tables.rows import DEFAULT_ORIGIN, PHASES, Step
from gpuviz.session.tables.series import Samples
from gpuviz.session.tables.versions import Table
from gpuviz.session.trace import Trace
from gpuviz.units import KIB, MIB

from .cast_weights import cast_weights
from .owners import Owner, owners_of
from .shapes import tensor_of

ROLES = (
    *(UNKNOWN, "parameters", "gradients", "optimizer state", "activations", "temporaries", "data and other"),
    *("kv cache", "communication", "workspace", "cast weights"),
)
OLDER, PARAMETER, GRADIENT, STATE, ACTIVATION, TEMPORARY, OTHER, KV_CACHE, COMMUNICATION, WORKSPACE, CAST = range(11)
_BY_PHASE = np.array([OTHER, ACTIVATION, GRADIENT, STATE], np.int32)
_BUILDS_A_MODEL = re.compile(r"_apply|to_empty|from_pretrained|load_state_dict|fully_shard|reset_parameters")
# Where no backward pass follows, a forward block is an activation if it outlives this many later allocations.
_BRIEF = 4
_LONGEST_PASS = 20_000  # In allocations.
_JUDGED_WHOLE = 400_000  # A recording with no more events than this is judged in one piece, and not chunk by chunk.
_DDP_FILE, _MAKES_BUCKETS = "/torch/nn/parallel/distributed.py", ("_ddp_init_helper", "_pre_forward")
_FSDP_BUFFERS = re.compile(r"/torch/distributed/.*/(_fsdp_collectives|_fsdp_param|_flat_param)\.py$")
_KV_FILE = re.compile(r"/(cache_utils|kv_?cache)\.py$")
_KV_ASSIGNMENT = re.compile(r"[^=(]*\b((k|v|kv|key|value)_?cache|cache_(k|v|kv)|past_(key|value|kv))\w*[^=(]*=[^=]")
# cuBLAS's workspace from Hopper on and before it, and cuBLASLt's. Each thread gets its own for each stream.
WORKSPACE_SIZES = [32 * MIB, 8 * MIB + 128 * KIB, MIB]
ROLE_TABLES = Table.EVENTS | Table.NAMES | Table.SHAPES | Table.TENSORS | Table.STEPS | Table.OOMS | Table.INFO


def _first_guess(owner: Owner) -> int:
    if owner.phase:
        return int(_BY_PHASE[PHASES.index(owner.phase)])
    for line in owner.stack:
        if _BUILDS_A_MODEL.fullmatch(line.function) or (line.function == "__init__" and "/torch/nn/" in line.file):
            return PARAMETER
    if any(line.function == "foreach_reduce" for line in owner.stack[-3:]):  # A snapshot gives FSDP's hooks no phase.
        return GRADIENT
    return OTHER if owner.stack else OLDER


def _purpose(owner: Owner) -> int:
    """KV_CACHE or COMMUNICATION if the allocating code is known to make those, or else 0."""
    if any(line.file.endswith(_DDP_FILE) and line.function in _MAKES_BUCKETS for line in owner.stack[-1:]):
        return COMMUNICATION
    if _first_guess(owner) != PARAMETER and any(_FSDP_BUFFERS.search(line.file) for line in owner.stack[-3:]):
        return COMMUNICATION
    if owner.phase in ("forward", None) and (line := owner.inner):
        return KV_CACHE if _KV_FILE.search(line.file) or _KV_ASSIGNMENT.match(line.text or "") else 0
    return 0


def _next_of(times: Times, after: Times) -> Times:
    return np.append(times, NEVER)[np.searchsorted(times, after, "right")]


def _outlives_its_phase(blocks: Blocks, guess: RoleNumbers, steps: Samples[Step], ooms: Times) -> Mask:
    """A mask of the blocks that were still live when their phase ended, or at an OOM. `blocks` are oldest first."""
    born, freed = blocks["allocated_at"], blocks["free_requested_at"]
    backward_begins = _next_of(born[guess == GRADIENT], born)
    some_later = np.append(born, np.full(_BRIEF, NEVER))[_BRIEF:]
    ends = np.where(backward_begins == NEVER, some_later, backward_begins)
    for role, edges in ((GRADIENT, steps["start"]), (STATE, steps["time"])):
        mine = guess == role
        ends[mine] = np.minimum(_next_of(born[~mine], born[mine]), _next_of(edges, born[mine]))
    return freed >= np.minimum(ends, _next_of(ooms, born))


def _reaches_the_optimizer(blocks: Blocks, guess: RoleNumbers, steps: Samples[Step]) -> Mask:
    """A mask of the blocks that were still live when the optimizer next ran, or after which it was not seen to run."""
    born = blocks["allocated_at"]
    runs_at = np.minimum(_next_of(born[guess == STATE], born), _next_of(steps["start"], born))
    return (blocks["free_requested_at"] >= runs_at) | (runs_at == NEVER)


def _seen_as_workspaces(trace: Trace, blocks: Blocks) -> Indexes:
    """The indexes of the blocks of a workspace's size that a matrix product was seen to allocate, and not to return.

    From torch 2.15, each product allocates its own and frees it again.
    """
    found = np.flatnonzero(np.isin(blocks["requested"], WORKSPACE_SIZES))
    kinds, index = distinct_rows(**{name: blocks[name][found] for name in ("owner", "origin", "requested")})
    tensors = [tensor_of(trace, *kind) for kind in kinds.tolist()]
    return found[np.array([not each.form and str(each.operator).endswith("mm") for each in tensors], bool)[index]]


def _may_be_a_workspace(trace: Trace, blocks: Blocks, index: int) -> bool:
    """Whether a block that stays is more than a tensor of the current pass, such as a gradient of the same size."""
    block, same_line = blocks[index], blocks["owner"] == blocks["owner"][index]
    ran_again = same_line[index + 1 :].any() or len(blocks) - index > _LONGEST_PASS
    alike = same_line & (blocks["requested"] == block["requested"]) & (blocks["origin"] == block["origin"])
    replaces_another = (blocks["free_requested_at"][alike] < block["allocated_at"]).any()
    is_a_result = tensor_of(trace, *block[["owner", "origin", "requested"]].item()).form
    return ran_again and not replaces_another and not is_a_result


def _workspaces(trace: Trace, blocks: Blocks, guess: RoleNumbers) -> Indexes:
    """The indexes of cuBLAS's workspaces: for each thread and stream, the first block of such a size that stays."""
    stays = blocks["free_requested_at"] == NEVER
    found = np.flatnonzero(stays & np.isin(blocks["requested"], WORKSPACE_SIZES))
    older_sizes = blocks["requested"][found[guess[found] == OLDER]]  # Then the workspace is probably one of those.
    found = found[np.isin(guess[found], (ACTIVATION, GRADIENT)) & ~np.isin(blocks["requested"][found], older_sizes)]
    # A snapshot has no threads, but the phase tells the backward thread from the main one.
    origins = [trace.notes.origins.get(number, DEFAULT_ORIGIN) for number in blocks["origin"][found].tolist()]
    lanes = np.array([hash((origin.thread, origin.stream, origin.pool_id)) for origin in origins], np.int64)
    found = found[first_places(distinct_rows(lane=lanes, size=blocks["requested"][found], role=guess[found]).row_of)]
    return found[np.array([_may_be_a_workspace(trace, blocks, index) for index in found.tolist()], bool)]


def _outlives_steps(blocks: Blocks, roles: RoleNumbers, steps: Times) -> Mask:
    """A mask of the blocks that a pass allocated and that then stayed for several steps, as a cached table does.

    Gradients can stay too, but then most of them do.
    """
    lasting = np.searchsorted(steps, blocks["free_requested_at"]) - np.searchsorted(steps, blocks["allocated_at"]) > 1
    gradients = roles == GRADIENT
    few = 3 * np.count_nonzero(lasting & gradients) < np.count_nonzero(gradients)
    return lasting & ((roles == ACTIVATION) | (gradients & few))


class Roles(Grouping):
    """Groups by role. Each block is judged on its own, but the overview of a long run uses its owner's usual role."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.names, self._trace = list(ROLES), trace
        self._guesses: RoleNumbers = np.zeros(1, np.int32)
        self._purposes: RoleNumbers = np.zeros(1, np.int32)
        self._learnt: OwnerNumbers = np.zeros(0, np.uint32)
        self._judged: list[tuple[object, Blocks, RoleNumbers]] = []

    def guesses(self, owners: OwnerNumbers) -> RoleNumbers:
        """The role that each owner's phase and stack suggest, before lifetimes are looked at."""
        known, count = len(self._guesses), len(self._trace.notes.owners) + 1
        if known < count:
            added = [owners_of(self._trace)[number] for number in range(known, count)]
            guesses, purposes = (np.array(list(map(judge, added)), np.int32) for judge in (_first_guess, _purpose))
            self._guesses, self._purposes = np.append(self._guesses, guesses), np.append(self._purposes, purposes)
            self.of_owner = np.append(self.of_owner, np.where(purposes > 0, purposes, guesses))
        return self._guesses[np.where(owners < len(self._guesses), owners, 0)]

    def labelled(self, blocks: Blocks) -> dict[int, tuple[int, str]]:
        """The role and module of each block that the recording labelled, by its index in `blocks`."""
        tensors, found = self._trace.notes.tensors, {}
        for index in np.flatnonzero(np.isin(blocks["address"], list(tensors))).tolist():
            label = tensors[int(blocks["address"][index])]
            if label.role in ROLES and blocks["allocated_at"][index] <= label.time < blocks["free_requested_at"][index]:
                found[index] = ROLES.index(label.role), str(label.module)
        return found

    def of_replay(self, replay: Replay) -> tuple[Blocks, RoleNumbers]:
        """A chunk's blocks, oldest first, and the role of each."""
        # Steps and shapes come with the events that they describe, so they need not renew a chunk that has ended.
        key = replay, replay.now, self._trace.versions.of(Table.TENSORS | Table.OOMS)
        for known, blocks, roles in self._judged:
            if known == key:
                return blocks, roles
        blocks = replay.blocks()
        blocks = blocks.take(np.argsort(blocks["allocated_at"], kind="stable"))
        roles = self.judge(blocks, replay.device)
        self._learn(blocks, roles, replay.now)
        self._judged = [*self._judged[-5:], (key, blocks, roles)]
        return blocks, roles

    def judge(self, blocks: Blocks, device: int) -> RoleNumbers:
        """The role of each block. `blocks` are all those of some span of time, oldest first."""
        guess = self.guesses(blocks["owner"])
        phased = (guess >= GRADIENT) & (guess <= ACTIVATION)
        steps, ooms = self._trace.notes.steps.rows, np.array([oom.time for oom in self._trace.notes.ooms], np.int64)
        roles = np.where(phased & ~_outlives_its_phase(blocks, guess, steps, np.sort(ooms)), TEMPORARY, guess)
        purpose = self._purposes[np.where(blocks["owner"] < len(self._purposes), blocks["owner"], 0)]
        # The output of FSDP's reduce-scatter is the gradient itself. Its other buffers are gone before the step.
        is_gradient = (roles == GRADIENT) & _reaches_the_optimizer(blocks, guess, steps)
        roles[(purpose == COMMUNICATION) & ~is_gradient] = COMMUNICATION
        roles[(purpose == KV_CACHE) & (roles != TEMPORARY)] = KV_CACHE
        roles[_outlives_steps(blocks, roles, steps["time"])] = OTHER
        labelled = self.labelled(blocks)
        parameters = {index: module for index, (role, module) in labelled.items() if role == PARAMETER}
        roles[cast_weights(self._trace, blocks, parameters)] = CAST
        if device >= 0:
            roles[_workspaces(self._trace, blocks, guess)] = WORKSPACE
        if device >= 0 and self._trace.mode == "native":  # A profiler's trace may name an operator but not its result.
            roles[_seen_as_workspaces(self._trace, blocks)] = WORKSPACE
        for index, (role, _) in labelled.items():
            roles[index] = role
        return roles

    def _of_whole(self, device: int) -> tuple[Blocks, RoleNumbers]:
        def judge() -> tuple[Blocks, RoleNumbers]:
            blocks = blocks_between(self._trace, device, 0, NEVER - 1)
            return blocks, self.judge(blocks, device)

        return self._trace.cache.get((Roles, "whole"), judge, reads=ROLE_TABLES, given=device)

    def _learn(self, blocks: Blocks, roles: RoleNumbers, now: int) -> None:
        owners, index = np.unique(np.minimum(blocks["owner"], len(self.of_owner) - 1), return_inverse=True)
        weight = blocks["size"] * (np.minimum(blocks["free_requested_at"], now) - blocks["allocated_at"] + 1.0)
        weights = np.bincount(index * len(ROLES) + roles, weight, len(owners) * len(ROLES))
        before = self.of_owner.copy()
        # An owner's usual role is set only once. Otherwise the overview would change with each chunk that is viewed.
        new = ~np.isin(owners, self._learnt)
        self.of_owner[owners[new]] = weights.reshape(-1, len(ROLES)).argmax(axis=1)[new]
        self.version += not np.array_equal(before, self.of_owner)
        ended = np.unique(blocks["owner"][blocks["free_requested_at"] != NEVER])
        self._learnt = np.union1d(self._learnt, ended)

    def of_blocks(self, blocks: Blocks, device: int, *, most_chunks: int | None = 3) -> RoleNumbers:
        """Blocks outside the last `most_chunks` get only their owner's first guess, which keeps a frame quick."""
        roles, (starts, chunks) = self.guesses(blocks["owner"]).copy(), self._trace.chunks(device)
        if not len(blocks) or not chunks:
            return roles
        if most_chunks is None and len(chunks) > 1 and self._trace.totals(device).events <= _JUDGED_WHOLE:
            return _looked_up(blocks, *self._of_whole(device), roles)
        # Each block is judged in the last chunk that holds it, because that one shows when it was freed.
        last_seen = np.minimum(blocks["freed_at"], max(blocks["allocated_at"].max(), starts[0]))
        holding = np.maximum(np.searchsorted(starts, last_seen, "right") - 1, 0)
        for index in np.unique(holding)[-(most_chunks or len(chunks)) :].tolist():
            if replay := self._trace.replay(chunks[index], device):
                known, judged = self.of_replay(replay)
                mine = np.flatnonzero(holding == index)
                roles[mine] = _looked_up(blocks.take(mine), known, judged, roles[mine])
        return roles

    def stack(self, replay: Replay, samples: Levels, kept: int) -> tuple[Numbers, Sizes]:
        (blocks, roles), changes = self.of_replay(replay), np.zeros((len(samples) + 1) * kept)
        for column, sign in (("allocated_at", 1), ("free_requested_at", -1)):
            cells = np.searchsorted(samples["time"], blocks[column]) * kept + roles
            changes += sign * np.bincount(cells, blocks["size"], len(changes))
        groups = np.where(np.arange(kept) < len(ROLES), np.arange(kept), -1)
        return groups, changes.reshape(-1, kept).cumsum(axis=0)[:-1].astype(np.int64)


def _looked_up(blocks: Blocks, known: Blocks, judged: RoleNumbers, otherwise: RoleNumbers) -> RoleNumbers:
    def identity(rows: Blocks) -> Integers:
        """A block is identified by its time, or by its address if it is older than the recording."""
        return np.where(rows["allocated_at"] > 0, rows["allocated_at"], -rows["address"])

    if not len(known):
        return otherwise
    order = np.argsort(keys := identity(known), kind="stable")
    found = order[np.minimum(np.searchsorted(keys[order], identity(blocks)), len(keys) - 1)]
    return np.where(keys[found] == identity(blocks), judged[found], otherwise)


def roles_of(trace: Trace) -> Roles:
    roles = trace.cache.keep(Roles, lambda: Roles(trace))
    roles.guesses(np.zeros(0, np.int64))
    return roles
