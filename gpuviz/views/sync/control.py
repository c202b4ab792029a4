"""Receives the browser's messages on the kernel's control channel, which a running cell does not block.

This is the only file that relies on private parts of ipykernel. A test fails when one moves.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

MESSAGE = "gpuviz_message"
Receiver = Callable[[dict[str, Any]], None]

_receivers: dict[str, Receiver] = {}


def listen(kernel: Any, key: str, receiver: Receiver) -> bool:
    """Pass the messages for widget `key` to `receiver`. Returns False if this kernel does not allow that."""
    if not all(hasattr(kernel, name) for name in ("control_handlers", "_publish_status", "get_parent")):
        return False
    if MESSAGE not in kernel.control_handlers:
        publish = kernel._publish_status

        def publish_unless_ours(status: str, channel: str, *more: Any, **named: Any) -> None:
            # Otherwise every message would make the notebook say "Idle" in the middle of a cell.
            if channel != "control" or kernel.get_parent("control").get("header", {}).get("msg_type") != MESSAGE:
                publish(status, channel, *more, **named)

        kernel._publish_status = publish_unless_ours
    # The handler is never removed, since messages may still arrive after the last widget has closed.
    kernel.control_handlers[MESSAGE] = _handle
    _receivers[key] = receiver
    return True


def forget(key: str) -> None:
    _receivers.pop(key, None)


def _handle(stream: object, identities: object, message: dict[str, Any]) -> None:
    content = message["content"]
    if receiver := _receivers.get(content.get("widget")):
        receiver(content["data"])
