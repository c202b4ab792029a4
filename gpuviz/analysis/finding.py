"""A finding: one problem in a run, with its cause, its line and what to do about it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, TypedDict

from gpuviz.session.file.mirror import device_name

from .attribution.owners import Owner

# Most serious first.
KINDS = (
    *("oom", "host_oom", "mismatch", "hang", "leak", "near_limit", "wrong_device", "straggler", "stall"),
    *("peak", "slow_step", "pending_free", "fragmentation", "churn", "pinned_waste"),
)
_PROBLEMS = KINDS[: KINDS.index("stall")]  # The other kinds are hints, which a healthy job can get.

_VIEWS = {
    **dict.fromkeys(("leak", "near_limit", "peak", "wrong_device"), "owners"),
    **dict.fromkeys(("pinned_waste", "host_oom"), "pinned"),
    "slow_step": "steps",
}


class OwnerBytes(TypedDict):
    owner: str
    bytes: int


class RoleBytes(TypedDict):
    role: str
    bytes: int


class Details(TypedDict, total=False):
    """The further keys that each kind of finding adds to the report. docs/reference/api.md lists them."""

    # Findings about memory:
    rank: int
    conf: str | None
    count: int
    free: int
    # oom:
    operator: str | None
    dtype: str | None
    shape: list[int] | None
    basis: str
    needs: int | None
    unused: int | None
    parts: list[RoleBytes]
    needs_is_floor: bool | None
    fixes: list[dict[str, Any]]
    missing: int
    limit: int
    limit_inferred: bool
    owners: list[OwnerBytes]
    survived: bool
    # leak:
    bytes_per_step: int
    held: int
    steps: int
    steps_left: int | None
    # A leak of pinned, shared or host memory:
    process: str  # "main", "workers" or "child".
    pid: int | None
    copy_on_write: bool
    # host_oom, which has `limit` and `pid` too:
    oom_kills: int | None
    # near_limit, which has `limit` too:
    largest_input: int
    input_limit: int
    unit: str
    # peak:
    saving: int | None
    # Findings about collectives:
    group: str
    sequence: int
    hosts: list[str]
    # mismatch:
    module: str
    # hang:
    operation: str
    inside: list[int]
    waiting: list[int]
    waited_ns: int | None
    # straggler and stall:
    late_ns: int
    cost_ns: int
    times: int
    part: str | None


@dataclass
class Finding:
    kind: str
    message: str
    ranks: list[int]  # The ranks to blame.
    time: int  # On the run's clock.
    cause: str | None = None
    bytes: int | None = None
    owner: Owner | None = None
    device: int | None = None
    details: Details = field(default_factory=lambda: Details())
    notes: list[str] = field(default_factory=list)  # The evidence, one line each.
    culprit: int | None = None  # For a leak, the number of the owner that grows fastest.
    is_over: bool = False  # Whether the job survived it, or it has been fixed since.

    def __post_init__(self) -> None:
        self.message = self.message[:1].upper() + self.message[1:]
        # An indented note is a line of a fix, and each fix lists all its own.
        self.notes = [note for n, note in enumerate(self.notes) if note.startswith(" ") or note not in self.notes[:n]]

    @property
    def seriousness(self) -> int:
        """The finding's place when sorted, with 0 for the most serious."""
        return len(KINDS) if self.is_over else KINDS.index(self.kind)

    @property
    def is_problem(self) -> bool:
        return self.kind in _PROBLEMS and not self.is_over

    @property
    def identity(self) -> object:
        """What stays the same while the job runs and the figures in the message change."""
        return self.kind, self.cause, self.device, tuple(self.ranks), at_place(self.owner)

    @property
    def view(self) -> str:
        """The name of the view that shows this problem best."""
        if "process" in self.details:
            return "pinned"
        return _VIEWS.get(self.kind, "collectives" if "group" in self.details else "segments")

    def as_data(self) -> dict[str, Any]:
        site = self.owner and self.owner.site
        return {
            "kind": self.kind,
            "severity": "problem" if self.is_problem else "hint",
            "message": self.message,
            "cause": self.cause,
            "ranks": self.ranks,
            "device": None if self.device is None else device_name(self.device),
            "bytes": self.bytes,
            "site": site and {"file": site.file, "line": site.line, "function": site.function},
            "time": self.time,
            "notes": self.notes,
            **self.details,
        }


def at_place(owner: Owner | None) -> str:
    return f" at {owner.place}" if owner and owner.site else ""
