"""A verdict that a person can act on."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from .owners import Owner

# Most serious first.
KINDS = (
    *("oom", "mismatch", "hang", "leak", "straggler", "stall"),
    *("pending_free", "fragmentation", "churn", "pinned_waste"),
)


@dataclass
class Finding:
    kind: str
    message: str
    ranks: list[int]  # to blame
    time: int  # on the run's clock
    cause: str | None = None
    bytes: int | None = None
    owner: Owner | None = None
    device: int | None = None
    details: dict[str, Any] = field(default_factory=dict)  # further keys of the report
    notes: list[str] = field(default_factory=list)  # the evidence, a line each

    def __post_init__(self) -> None:
        self.message = self.message[:1].upper() + self.message[1:]

    @property
    def seriousness(self) -> int:
        """Lower is worse."""
        return len(KINDS) if self.details.get("survived") else KINDS.index(self.kind)

    @property
    def view(self) -> str:
        """Where it can be seen."""
        return {"leak": "owners", "pinned_waste": "pinned"}.get(
            self.kind, "collectives" if "group" in self.details else "segments"
        )

    def as_data(self) -> dict[str, Any]:
        site = self.owner and self.owner.site
        return {
            "kind": self.kind,
            "message": self.message,
            "cause": self.cause,
            "ranks": self.ranks,
            "bytes": self.bytes,
            "site": site and {"file": site.file, "line": site.line, "function": site.function},
            "time": self.time,
            "notes": self.notes,
            **self.details,
        }


def at_place(owner: Owner | None) -> str:
    return f" at {owner.place}" if owner and owner.site else ""
