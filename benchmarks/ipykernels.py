"""Real ipykernels for a benchmark to run code in, with a scripted front end that acknowledges a widget's frames."""

import ast
import queue
from pathlib import Path
from typing import Any

from jupyter_client.manager import start_new_kernel


class Kernel:
    def __init__(self) -> None:
        self._manager, self._client = start_new_kernel(cwd=str(Path(__file__).parent))
        self.widget: str | None = None
        self.frames = 0

    def close(self) -> None:
        self._client.stop_channels()
        self._manager.shutdown_kernel(now=True)

    def open_widget(self, key: str) -> None:
        self.widget = key
        self._tell_widget({"kind": "hello", "view": "view", "greeting": key, "library": False})

    def _tell_widget(self, data: dict[str, Any]) -> None:
        message = self._client.session.msg("gpuviz_message", {"widget": self.widget, "data": data})
        self._client.control_channel.send(message)

    def _receive(self) -> dict[str, Any]:
        try:
            message = self._client.get_iopub_msg(timeout=240)
        except queue.Empty:
            raise SystemExit("a kernel does not answer") from None
        content = message["content"]
        if message["msg_type"] == "error":
            raise SystemExit("\n".join(content["traceback"]))
        frame = content.get("data", {}).get("content", {}) if message["msg_type"] == "comm_msg" else {}
        if frame.get("kind") == "patch":
            self.frames += 1
            self._tell_widget({"kind": "ack", "frame": frame["frame"]})
        return message

    def acknowledge_frames(self) -> None:
        while self._client.iopub_channel.msg_ready():
            self._receive()

    def start(self, code: str) -> str:
        return self._client.execute(code)

    def result(self, request: str) -> Any:
        """Wait for code that was started, and return the value of its last expression."""
        result = "None"
        while True:
            message = self._receive()
            if message["parent_header"].get("msg_id") != request:
                continue
            if message["msg_type"] == "execute_result":
                result = message["content"]["data"]["text/plain"]
            elif message["content"].get("execution_state") == "idle":
                return ast.literal_eval(result)
