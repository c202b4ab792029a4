"""Lists what holds the job's memory, with what deleting each would free. It needs no recording."""

from __future__ import annotations

import gc
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

from gpuviz.capture import clock, process_changes
from gpuviz.capture.ipython_internals import current_shell
from gpuviz.errors import GpuvizError
from gpuviz.session.tables.model_rows import TensorRow
from gpuviz.session.tables.variable_rows import RELEASE, FailedCell, Variable, VariablePart
from gpuviz.units import listed

from .allowance import LONGEST_SEARCH_S, Limits
from .contents import ACTIVATION, Contents, type_of
from .elsewhere import Elsewhere
from .failed_cell import RELEASED_KINDS, failed_cell
from .holders import Root, is_the_jobs, leftovers, local_roots, user_roots
from .references import References
from .sharing import Block, Blocks, Sharing, bits_of, bytes_of

MOST_OPENED = 40  # Only so many of the largest variables are divided into parts.
_MOST_NAMED, _MOST_DELETED = 4, 12
_TRACEBACK, _IN_LIBRARIES = "the last error's traceback", "the locals of libraries' functions"
_LOCAL = ", a local of "
_COLLECT = "import gc; gc.collect()"
_TYPES = {"traceback": "the failed call's locals", "cycle": "unreachable, but not yet collected"}


class Survey(NamedTuple):
    """The result of a search. It refers to none of the job's objects."""

    variables: list[Variable]
    gave_up: str | None = None
    roles: dict[int, list[VariablePart]] = {}  # noqa: RUF012  What each device's tensors are.
    labels: list[TensorRow] = []  # noqa: RUF012
    failed_cell: FailedCell | None = None


def _roots(shell: Any, error: BaseException | None) -> Iterator[Root]:
    """In a shell, an error's frames are held by its traceback. In a script they are where the variables are."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__ if error and not shell else None)]
    for root in (*user_roots(shell), *local_roots(filter(is_the_jobs, frames))):
        yield root._replace(name=_IN_LIBRARIES if root.in_library else root.name.replace("\0", ""))
    for root in leftovers(shell):
        if root.kind != "traceback" or shell or not error:
            yield root._replace(name=_TRACEBACK) if root.kind == "traceback" else root
    if shell and error:
        yield Root("traceback", _TRACEBACK, error)


def _by_name(roots: list[Root]) -> list[list[Root]]:
    found = defaultdict[str, list[Root]](list)
    for root in roots:
        found[root.name].append(root)
    return list(found.values())


def _ids(roots: list[list[Root]]) -> list[list[int]]:
    return [[id(root.value) for root in each] for each in roots]


def _together(names: list[str]) -> str:
    """Such as "model and loss, locals of main()". The locals of several functions are given by their names alone."""
    places = {name.partition(_LOCAL)[2] for name in names}
    bare = list(dict.fromkeys(name.partition(_LOCAL)[0] for name in names))
    if len(bare) > _MOST_NAMED + 1:
        bare[_MOST_NAMED:] = [f"{len(bare) - _MOST_NAMED:,} more"]
    if len(bare) == 1:
        return f"{bare[0]}, in {len(names)} places"
    return listed(bare) + (f", locals of {place}" if len(places) == 1 and (place := places.pop()) else "")


class _Rows:
    def __init__(self, torch: ModuleType, sharing: Sharing, contents: Contents, roots: list[list[Root]]) -> None:
        self._torch, self._sharing, self._contents, self._roots = torch, sharing, contents, roots
        self._in_cycles, self._in_a_shell = sharing.in_cycles(), current_shell() is not None

    def all(self) -> list[Variable]:
        reached, rows = defaultdict[tuple[int, int], list[Block]](list), []
        for (device, mask), blocks in self._sharing.groups.items():
            for bit in bits_of(mask):
                reached[device, bit] += blocks
            if mask.bit_count() != 1:
                rows.append(self._shared(device, mask, blocks) if mask else self._unseen(device, blocks))
        for place, (device, bit) in enumerate(sorted(reached, key=lambda key: -bytes_of(reached[key]))):
            rows.append(self._own(device, bit, reached[device, bit], is_opened=place < MOST_OPENED))
        return sorted(rows, key=lambda row: (row.device < 0, row.device, -row.retained, -row.reachable, row.name))

    def _line(self, mask: int) -> str | None:
        roots = [self._roots[bit][0] for bit in bits_of(mask)]
        names = [root.name for root in roots if root.kind not in RELEASED_KINDS]
        if len(names) > _MOST_DELETED or not all(map(str.isidentifier, names)):
            return None
        lines = [f"del {', '.join(names)}"] if names else []
        if len(names) < len(roots) or mask & self._in_cycles:
            if not self._in_a_shell and any(root.kind == "traceback" for root in roots):
                return None
            lines.append(RELEASE if self._in_a_shell and len(names) < len(roots) else _COLLECT)
        return "\n".join(lines)

    def _own(self, device: int, bit: int, blocks: list[Block], *, is_opened: bool) -> Variable:
        root, contents = self._roots[bit][0], self._contents
        is_one_object = root.kind in ("variable", "output_cache") and len(self._roots[bit]) == 1
        kind, parts = root.kind, []
        if is_opened:
            parts = contents.parts(id(root.value), set(blocks)) if is_one_object else contents.by_role(blocks)
        in_graph = sum(part.bytes for part in parts if part.name.startswith(f"{ACTIVATION},"))
        if kind == "variable" and issubclass(type(root.value), self._torch.optim.Optimizer):
            kind = "optimizer_state"
        elif kind == "variable" and in_graph > sum(part.bytes for part in parts if part.type):
            kind = "autograd_graph"
        what = type_of(self._torch, root.value) if is_one_object else _TYPES.get(kind)
        retained, line = bytes_of(self._sharing.groups.get((device, 1 << bit), ())), self._line(1 << bit)
        what = what or contents.roles_in_words(blocks)
        return Variable(root.name, kind, what, device, retained, bytes_of(blocks), len(blocks), line, parts)

    def _shared(self, device: int, mask: int, blocks: list[Block]) -> Variable:
        name = _together([self._roots[bit][0].name for bit in bits_of(mask)])
        size, parts, what = bytes_of(blocks), self._contents.by_role(blocks), self._contents.roles_in_words(blocks)
        parts = parts if len(parts) > 1 else []
        return Variable(name, "shared", what, device, size, size, len(blocks), self._line(mask), parts)

    def _unseen(self, device: int, blocks: list[Block]) -> Variable:
        name, what = "outside Python", "such as cuBLAS's workspaces and CUDA graphs"
        if gave_up := self._sharing.graph.limits.gave_up:
            name, what = "what the search did not reach", f"it gave up {gave_up}"
        return Variable(name, "unknown", what, device, bytes_of(blocks), bytes_of(blocks), len(blocks), None, [])


def _survey(torch: ModuleType, limits: Limits, error: BaseException | None, *, with_cpu: bool, labels: bool) -> Survey:
    blocks, shell, now = Blocks(torch, with_cpu=with_cpu), current_shell(), clock.now()
    if blocks.is_listed and not blocks.listed and not with_cpu:
        return Survey([])
    roots, graph = list(_roots(shell, error)), References(torch, limits)
    graph.avoided = {id(shell), id(shell and shell.user_ns), id(vars(sys.modules["__main__"]))}
    graph.to_parameters = True
    graph.explore(root.value for root in roots)
    sharing, walked = Sharing(torch, graph, blocks, _ids(_by_name(roots))), len(graph.objects)
    for root in () if limits.gave_up else Elsewhere(torch, sharing, blocks).roots(roots):
        roots.append(root)
        graph.explore([root.value])
    named = _by_name(roots)
    if len(graph.objects) > walked or any(id(root.value) in sharing.children for root in roots if "." in root.name):
        sharing = Sharing(torch, graph, blocks, _ids(named))
    # What holds these in C++ may be one of the variables.
    sharing.prefer_others_to(sum(1 << bit for bit, each in enumerate(named) if each[0].kind == "unknown"))
    if error and not shell:  # Each function that the error left has its own name for what the job passed it.
        sharing.prefer_others_to(sum(1 << bit for bit, each in enumerate(named) if each[0].in_library))
    contents, by_device = Contents(torch, sharing), defaultdict[int, list[Block]](list)
    for block in contents.labels:
        by_device[block.device].append(block)
    return Survey(
        _Rows(torch, sharing, contents, named).all(),
        limits.gave_up,
        {device: contents.by_role(own) for device, own in by_device.items()},
        [
            TensorRow(block.address, now, label.role, label.module, *contents.form_of(block))
            for block, label in (contents.labels.items() if labels else ())
        ],
        failed_cell(torch, shell, error, sharing, contents, named) if shell and error else None,
    )


def survey(
    torch: ModuleType,
    error: BaseException | None = None,
    seconds: float = LONGEST_SEARCH_S,
    *,
    with_cpu: bool = False,
    labels: bool = False,
) -> Survey:
    """The job waits for the GIL meanwhile. What `error` has just left is searched too."""
    if process_changes.is_off("holder_search"):
        raise GpuvizError(f"variables are not searched: {process_changes.why_missing('holder_search')}")
    process_changes.applied("holder_search")
    collecting = gc.isenabled()
    gc.disable()  # A collection would run the job's finalisers, and change what is being counted.
    try:
        return _survey(torch, Limits(seconds), error, with_cpu=with_cpu, labels=labels)
    finally:
        if collecting:
            gc.enable()
