"""`gpuviz.serve`: the views on a web server in a thread of its own, behind a token and an origin check.

It speaks the notebook's protocol, and not that of Bokeh's server, whose sessions do not survive a lost connection.
"""

from __future__ import annotations

import asyncio
import hmac
import html
import re
import secrets
import socket
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any
from urllib.parse import quote, urlsplit

from tornado import httpserver, netutil, web  # type: ignore[attr-defined]

from gpuviz.errors import GpuvizError
from gpuviz.session.run import Run
from gpuviz.threads import background_thread
from gpuviz.views.drawing import style
from gpuviz.views.export_process import Export

from .visitors import Download, Socket, Visitors

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<link rel="icon" href="data:,">
<title>gpuviz</title>
<style>{css}</style>
<div class="gpuviz" data-token="{token}"></div>
<noscript>This page needs JavaScript.</noscript>
<script type="module">{script}</script>
</html>
"""
_ORIGIN = re.compile(r"(?:(https?)://)?((?:[\w.-]+|\[[\da-f:]+\])(?::\d+)?)/?", re.IGNORECASE)


def _origins(allowed: Sequence[str] | str) -> list[str]:
    origins = []
    for origin in [allowed] if isinstance(allowed, str) else allowed:
        if not (found := _ORIGIN.fullmatch(str(origin))):
            raise GpuvizError(f"{origin!r} is not an origin; write for example https://example.org:8443")
        origins += [f"{scheme}://{found[2]}".lower() for scheme in ([found[1]] if found[1] else ["http", "https"])]
    return [re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin) for origin in origins]


class _Refusal(web.RequestHandler):
    def initialize(self, status: int, reason: str) -> None:
        self._status, self._why = status, reason

    def prepare(self) -> None:
        self.set_status(self._status)
        self.set_header("Content-Type", "text/plain")
        self.finish(f"gpuviz: {self._why}\n")


class _Page(web.RequestHandler):
    def initialize(self, token: str) -> None:
        self._token = token

    def get(self) -> None:
        css, script = (
            style.scripts("page.css", "host.css"),
            style.scripts("view.js", "dashboard.js", "window_height.js"),
        )
        self.write(_PAGE.format(css=css, token=html.escape(self._token), script=script))


class _Application(web.Application):
    """Serves the page, its websocket and its exports. Each needs the token."""

    def __init__(self, visitors: Visitors, token: str, prefix: str, origins: list[str]) -> None:
        class Headers(web.OutputTransform):
            def transform_first_chunk(self, status: int, headers: Any, chunk: bytes, finishing: bool) -> Any:
                headers["Content-Security-Policy"] = " ".join(["frame-ancestors 'self'", *origins])
                headers["Referrer-Policy"], headers["Cache-Control"] = "no-referrer", "no-store"
                return status, headers, chunk

        routes: list[Any] = [
            ("/", _Page, {"token": token}),
            ("/ws", Socket, {"visitors": visitors}),
            (r"/exports/(\w+)", Download, {"visitors": visitors}),
            (".*", _Refusal, {"status": 404, "reason": "there is no such page"}),
        ]
        super().__init__(routes, transforms=[Headers])
        self._token, self._path_prefix, self._origins = token, prefix, origins

    def log_request(self, handler: web.RequestHandler) -> None:
        """Log nothing: URLs contain the token, and the log belongs to the job."""

    def _refusal(self, request: Any) -> tuple[int, str] | None:
        origin = request.headers.get("Origin", "").lower()
        own = {host.lower() for host in (request.host, request.headers.get("X-Forwarded-Host")) if host}
        if origin and origin not in self._origins and origin.partition("://")[2] not in own:
            return 403, "this origin is not allowed; name it in allow_origins"
        given = (
            request.query_arguments.get("token", [b""])[0]
            or request.headers.get("Authorization", "").rpartition(" ")[2].encode()
        )
        if not hmac.compare_digest(given, self._token.encode()):
            return 403, "the token is missing or wrong; use the whole address that gpuviz printed"
        return None

    def find_handler(self, request: Any, **options: Any) -> Any:
        if f"{request.path}/".startswith(f"{self._path_prefix}/"):  # A proxy may or may not have removed the prefix.
            request.path = request.path.removeprefix(self._path_prefix) or "/"
        if refusal := self._refusal(request):
            return self.get_handler_delegate(request, _Refusal, {"status": refusal[0], "reason": refusal[1]})
        return super().find_handler(request, **options)


class Dashboard:
    """A running dashboard. As a `with` block, it stops at the end."""

    def __init__(
        self,
        run: Run,
        export: Export,
        host: str,
        port: int,
        token: str | None,
        prefix: str,
        allow_origins: Sequence[str],
    ) -> None:
        token, prefix = secrets.token_urlsafe(24) if token is None else token, f"/{prefix.strip('/')}".rstrip("/")
        if not isinstance(token, str) or not token:
            raise GpuvizError("the token must be text, and not empty")
        if urlsplit(prefix).path != prefix or quote(prefix, "/@%:~") != prefix:
            raise GpuvizError(f"{prefix!r} is not a path prefix")
        origins = _origins(allow_origins or ())
        try:
            sockets = netutil.bind_sockets(port, host)
        except (OSError, OverflowError, TypeError) as error:
            raise GpuvizError(f"cannot listen on {host}:{port}: {getattr(error, 'strerror', None) or error}") from None
        shown = socket.gethostname() if host in ("", "0.0.0.0", "::") else f"[{host}]" if ":" in host else host
        self.port: int = sockets[0].getsockname()[1]
        self.url = f"http://{shown}:{self.port}{prefix}/?token={quote(token, safe='')}"
        self._stopping: Future[None] = Future()
        started: Future[None] = Future()

        async def serve() -> None:
            try:
                visitors = Visitors(run, export)
                listener = httpserver.HTTPServer(_Application(visitors, token, prefix, origins))
                listener.add_sockets(sockets)
            except Exception as error:
                return started.set_exception(error)
            started.set_result(None)
            await asyncio.wrap_future(self._stopping)
            listener.stop()
            visitors.close()
            await listener.close_all_connections()
            return await asyncio.sleep(0.05)  # Let the closing messages go out.

        self._thread = background_thread("dashboard", lambda: asyncio.run(serve()))
        self._thread.start()
        started.result()

    def stop(self) -> None:
        if not self._stopping.done():
            self._stopping.set_result(None)
        self._thread.join(10)

    def __enter__(self) -> Dashboard:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<gpuviz dashboard at {self.url}>"
