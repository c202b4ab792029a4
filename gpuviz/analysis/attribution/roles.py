"""Decides each block's role, such as a parameter, a gradient or an activation.

A live recording notes the addresses of parameters and optimizer state. Every other role is inferred from the code and
the phase that allocated a block, and from how long it lived.
"""

from __future__ import annotations

import numpy as np

from gpuviz.analysis import frameworks
from gpuviz.analysis.blocks.grouping import UNKNOWN, Grouping
from gpuviz.analysis.blocks.lifetimes import as_known_at, blocks_between
from gpuviz.core import NEVER, Replay, select
from gpuviz.core.array_types import (
    Blocks,
    Integers,
    Levels,
    Mask,
    Numbers,
    OwnerNumbers,
    RoleNumbers,
    Sizes,
    Times,
)
from gpuviz.session.tables.rows import PHASES, UNEXPLAINED
from gpuviz.session.tables.series import Samples
from gpuviz.session.tables.step_rows import Step
from gpuviz.session.tables.versions import Table
from gpuviz.session.trace import Trace

from .cast_weights import cast_weights
from .gradients import have_parameters, unseen_parameters
from .kv_cache import grown_caches
from .labels import labels_of
from .owners import Owner, owners_of
from .workspaces import lasting_workspaces, seen_as_workspaces
from .workspaces import workspace_sizes as workspace_sizes

ROLES = (
    *(UNKNOWN, "parameters", "gradients", "optimizer state", "activations", "temporaries", "data and other"),
    *("kv cache", "communication", "workspace", "cast weights"),
)
OLDER, PARAMETER, GRADIENT, STATE, ACTIVATION, TEMPORARY, OTHER, KV_CACHE, COMMUNICATION, WORKSPACE, CAST = range(11)
_BY_PHASE = np.array([OTHER, ACTIVATION, GRADIENT, STATE], np.int32)
# Where no backward pass follows, a forward block is an activation if it outlives this many later allocations.
_BRIEF = 4
_JUDGED_WHOLE = 400_000  # A recording with no more events than this is judged in one piece, and not chunk by chunk.
_FSDP_DEPTH = 3  # FSDP allocates through a helper or two, so its own frame is among this many innermost ones.
_FEW_GRADIENTS = 1 / 3  # If a larger share stays for several steps, the job zeroes its gradients in place.
_BUILDERS = frameworks.BUILDS_A_MODULE, frameworks.FSDP_SHARDING, frameworks.LOADS_A_MODEL
ROLE_TABLES = Table.EVENTS | Table.NAMES | Table.SHAPES | Table.TENSORS | Table.STEPS | Table.OOMS | Table.INFO

Labels = dict[int, tuple[int, str]]  # A role and a module, by a block's index.


def _first_guess(owner: Owner) -> int:
    if owner.phase:
        return int(_BY_PHASE[PHASES.index(owner.phase)])
    if any(code.is_among(owner.stack) for code in _BUILDERS):
        return PARAMETER
    if frameworks.FSDP_REDUCTION.is_among(owner.stack[-_FSDP_DEPTH:]):  # A snapshot gives FSDP's hooks no phase.
        return GRADIENT
    return OTHER if owner.stack and owner.place != UNEXPLAINED else OLDER


def _purpose(owner: Owner) -> int:
    """KV_CACHE or COMMUNICATION if the allocating code is a library's that is known to make those, or else 0."""
    if frameworks.DDP_BUCKETS.is_among(owner.stack[-1:]):
        return COMMUNICATION
    if _first_guess(owner) != PARAMETER and frameworks.FSDP_BUFFERS.is_among(owner.stack[-_FSDP_DEPTH:]):
        return COMMUNICATION
    is_cache = owner.phase in ("forward", None) and owner.inner and frameworks.HUB_KV_CACHE.is_at(owner.inner)
    return KV_CACHE if is_cache else 0


def _copies_for_an_update(owner: Owner) -> bool:
    return frameworks.FOREACH_UPDATE.is_among(owner.stack) and not frameworks.MAKES_MOMENTUM.is_among(owner.stack)


def _next_of(times: Times, after: Times) -> Times:
    return np.append(times, NEVER)[np.searchsorted(times, after, "right")]


def _a_moment_after(born: Times) -> Times:
    return np.append(born, np.full(_BRIEF, NEVER))[_BRIEF:]


class _Lives:
    """Compares each block's lifetime with its phase, with the next optimizer step and with OOMs."""

    def __init__(self, blocks: Blocks, guess: RoleNumbers, steps: Samples[Step], ooms: Times) -> None:
        """`blocks` are oldest first."""
        born, freed = blocks["allocated_at"], blocks["free_requested_at"]
        backward_begins, next_oom = _next_of(born[guess == GRADIENT], born), _next_of(ooms, born)
        ends = np.where(backward_begins == NEVER, _a_moment_after(born), backward_begins)
        for role, edges in ((GRADIENT, steps["start"]), (STATE, steps["time"])):
            mine = guess == role
            ends[mine] = np.minimum(_next_of(born[~mine], born[mine]), _next_of(edges, born[mine]))
        optimizer_runs = np.minimum(_next_of(born[guess == STATE], born), _next_of(steps["start"], born))
        in_backward, freed_before = np.append(guess == GRADIENT, False), np.searchsorted(born, freed)

        self.is_brief: Mask = freed < _a_moment_after(born)
        self.outlives_its_phase: Mask = freed >= np.minimum(ends, next_oom)
        self.is_cut_short: Mask = next_oom < ends  # An OOM ended the block's phase, so its lifetime says little.
        self.is_kept_for_later: Mask = ~self.is_cut_short & (freed > _next_of(born[guess == ACTIVATION], born))
        # These two also hold where the optimizer was not seen to run again.
        self.reaches_the_optimizer: Mask = (freed >= optimizer_runs) | (optimizer_runs == NEVER)
        self.awaits_the_optimizer: Mask = (next_oom != NEVER) & (optimizer_runs == NEVER)
        # A later backward pass frees what `create_graph=True` saved for it. Gradients are freed between passes.
        self.is_used_by_backward: Mask = in_backward[freed_before - 1] & in_backward[freed_before]
        self.is_used_by_backward &= (freed < optimizer_runs) & (freed < next_oom)


def _outlives_steps(blocks: Blocks, roles: RoleNumbers, steps: Times) -> Mask:
    """A mask of the blocks that a pass allocated and that then stayed for several steps, as a cached table does.

    Gradients can stay too, but then most of them do.
    """
    lasting = np.searchsorted(steps, blocks["free_requested_at"]) - np.searchsorted(steps, blocks["allocated_at"]) > 1
    gradients = roles == GRADIENT
    few = np.count_nonzero(lasting & gradients) < _FEW_GRADIENTS * np.count_nonzero(gradients)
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

    def labelled(self, blocks: Blocks) -> Labels:
        """The role and module of each block that the recording labelled, by its index in `blocks`."""
        labels = labels_of(self._trace, blocks).items()
        return {index: (ROLES.index(label.role), str(label.module)) for index, label in labels if label.role in ROLES}

    def _key(self, replay: Replay) -> object:
        # Steps and shapes arrive with the events that they describe, so they do not invalidate a finished chunk.
        return replay, replay.now, self._trace.versions.of(Table.TENSORS | Table.OOMS)

    def has_judged(self, replay: Replay) -> bool:
        return self._key(replay) in (key for key, _, _ in self._judged)

    def of_replay(self, replay: Replay) -> tuple[Blocks, RoleNumbers]:
        """A chunk's blocks, oldest first, and the role of each."""
        key = self._key(replay)
        for known, blocks, roles in self._judged:
            if known == key:
                return blocks, roles
        blocks = replay.blocks()
        blocks = blocks.take(np.argsort(blocks["allocated_at"], kind="stable"))
        roles = self.judge(blocks, replay.device)
        self._learn(blocks, roles, replay.now)
        self._judged = [*self._judged[-5:], (key, blocks, roles)]
        return blocks, roles

    def judge(self, blocks: Blocks, device: int, *, until: int = NEVER) -> RoleNumbers:
        """The role of each block. `blocks` are all those of some span of time, oldest first.

        Whatever happened after `until` is ignored.
        """
        blocks, guess = as_known_at(blocks, until), self.guesses(blocks["owner"])
        phased = (guess >= GRADIENT) & (guess <= ACTIVATION)
        steps, ooms = self._trace.notes.steps.rows, np.array([oom.time for oom in self._trace.notes.ooms], np.int64)
        steps = select(steps, steps["time"] <= until)
        lives = _Lives(blocks, guess, steps, np.sort(ooms[ooms <= until]))
        roles = np.where(phased & ~lives.outlives_its_phase, TEMPORARY, guess)
        purpose = self._purposes[np.where(blocks["owner"] < len(self._purposes), blocks["owner"], 0)]
        # The output of FSDP's reduce-scatter is the gradient itself. Its other buffers are gone before the step.
        is_buffer = purpose == COMMUNICATION
        roles[is_buffer & ~((roles == GRADIENT) & lives.reaches_the_optimizer)] = COMMUNICATION
        roles[(purpose == KV_CACHE) & ((roles != TEMPORARY) | ~lives.is_brief)] = KV_CACHE
        roles[grown_caches(self._trace, blocks, (guess == ACTIVATION) & (purpose == 0) & ~lives.is_brief)] = KV_CACHE
        roles[_outlives_steps(blocks, roles, steps["time"])] = OTHER
        labelled = self.labelled(blocks)
        parameters = {index: module for index, (role, module) in labelled.items() if role == PARAMETER}
        roles[cast_weights(self._trace, blocks, parameters)] = CAST
        if device >= 0:
            masks = {"older": guess == OLDER, "forward": guess == ACTIVATION, "backward": guess == GRADIENT}
            roles[lasting_workspaces(self._trace, device, blocks, **masks)] = WORKSPACE
        if device >= 0 and self._trace.mode == "native":  # A profiler's trace may name an operator but not its result.
            roles[seen_as_workspaces(self._trace, device, blocks)] = WORKSPACE
        roles[self._copies_at_an_oom(blocks, (roles == STATE) & lives.is_cut_short)] = TEMPORARY
        for index, (role, _) in labelled.items():
            roles[index] = role
        if (roles == GRADIENT).any():
            trainable = self._trainable(blocks, device, roles, labelled)
            false = self._false_gradients(blocks, roles, lives, is_buffer, trainable)
            roles[false] = np.where(lives.is_kept_for_later[false], ACTIVATION, TEMPORARY)
            roles[false & is_buffer] = COMMUNICATION
            roles[false & _outlives_steps(blocks, roles, steps["time"])] = OTHER
        return roles

    def _copies_at_an_oom(self, blocks: Blocks, left: Mask) -> Mask:
        """Among the optimizer's blocks that an OOM `left` live, the temporaries. Only a label can make them state."""
        if not left.any():
            return left
        labelled_at = np.unique([row.time for row in self._trace.notes.tensors.values() if row.role == ROLES[STATE]])
        was_looked_at = _next_of(labelled_at.astype(np.int64), blocks["allocated_at"]) < blocks["free_requested_at"]
        return left & (was_looked_at | owners_of(self._trace).mask(blocks["owner"] * left, _copies_for_an_update))

    def _trainable(self, blocks: Blocks, device: int, roles: RoleNumbers, labelled: Labels) -> Blocks:
        """The blocks that may have a gradient. Without labels, that includes any that is older than the recording."""
        may_train = (roles == PARAMETER) | ((roles == OLDER) & (not labelled))
        for index in labelled:
            may_train[index] &= self._trace.notes.tensors[int(blocks["address"][index])].trains is not False
        return np.concatenate([select(blocks, may_train), unseen_parameters(self._trace, device, blocks)])

    @staticmethod
    def _false_gradients(blocks: Blocks, roles: RoleNumbers, lives: _Lives, is_buffer: Mask, trainable: Blocks) -> Mask:
        """A mask of the blocks that a backward pass left, and that are no parameter's gradient."""
        false = roles == GRADIENT
        candidates = np.flatnonzero(false & ~lives.is_used_by_backward)
        is_proven = lives.reaches_the_optimizer & ~lives.awaits_the_optimizer
        if not len(trainable):  # The job trains plain tensors, which look like its data.
            false[candidates[is_proven[candidates]]] = False
            candidates, trainable = candidates[~is_proven[candidates]], select(blocks, roles == OTHER)
        false[candidates] = ~have_parameters(blocks.take(candidates), trainable, (is_proven | is_buffer)[candidates])
        return false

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

    def as_they_seemed(self, live: Blocks, device: int, until: int) -> RoleNumbers:
        """The roles of blocks that were live together, as `of_blocks` gave them when the recording reached `until`."""
        latest, is_past = int(live["allocated_at"].max(initial=0)), until != NEVER and until < self._trace.last_event
        if not is_past or (replay := self._trace.replay_at(device, latest)) is None:
            return self.of_blocks(live, device)
        blocks = replay.blocks(0, until)
        blocks = blocks.take(np.argsort(blocks["allocated_at"], kind="stable"))
        return _looked_up(live, blocks, self.judge(blocks, device, until=until), self.guesses(live["owner"]))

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
