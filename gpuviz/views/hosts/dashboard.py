"""`gpuviz.serve`: the views on Bokeh's server, in a thread of its own, behind a token and an origin check."""

from __future__ import annotations

import asyncio
import hmac
import re
import secrets
import socket
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any
from urllib.parse import quote, urlsplit

from bokeh.resources import Resources
from bokeh.server.server import BaseServer
from bokeh.server.tornado import BokehTornado
from bokeh.util.token import check_token_signature
from tornado import httpserver, ioloop, netutil, web  # type: ignore[attr-defined]

from gpuviz.errors import GpuvizError
from gpuviz.session.run import Run
from gpuviz.threads import background_thread
from gpuviz.views import style
from gpuviz.views.bokeh_internals import BUNDLES, close_websockets
from gpuviz.views.panels.download import Export

from .embedding import Embedding

_TEMPLATE = "{{% block postamble %}}<style>{}</style>{{% endblock %}}"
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


class _Application(BokehTornado):
    """Serves only the page, which needs the token, and its websocket, which needs the page's session."""

    def __init__(self, run: Run, export: Export, token: str, prefix: str, origins: list[str]) -> None:
        def build(document: Any) -> None:
            document.title, document.template = "gpuviz", _TEMPLATE.format(style.asset("page.css"))
            document.add_root(Embedding(run, document, None, export).root)

        class Headers(web.OutputTransform):
            def transform_first_chunk(self, status: int, headers: Any, chunk: bytes, finishing: bool) -> Any:
                headers["Content-Security-Policy"] = " ".join(["frame-ancestors 'self'", *origins])
                headers["Referrer-Policy"], headers["Cache-Control"] = "no-referrer", "no-store"
                return status, headers, chunk

        signing = {
            "sign_sessions": True,
            "secret_key": secrets.token_bytes(32),
            "include_headers": [],
            "include_cookies": [],
        }
        # Origins are checked below, for the page too. Bokeh's own list cannot say "the page's own origin".
        super().__init__(build, extra_websocket_origins=["localhost"], use_index=False, **signing)
        self.websocket_origins.add("*")
        self.add_transform(Headers)
        self._token, self._path_prefix, self._origins = token, prefix, origins

    def resources(self, absolute_url: Any = None) -> Resources:
        return Resources(mode="inline", components=list(BUNDLES), log_level="warn")

    def log_request(self, handler: web.RequestHandler) -> None:
        """Log nothing: URLs contain the token, and the log belongs to the job."""

    def _refusal(self, request: Any) -> tuple[int, str] | None:
        origin = request.headers.get("Origin", "").lower()
        own = {host.lower() for host in (request.host, request.headers.get("X-Forwarded-Host")) if host}
        if origin and origin not in self._origins and origin.partition("://")[2] not in own:
            return 403, "this origin is not allowed; name it in allow_origins"
        if request.path == "/ws":
            return None if self._was_issued_here(request) else (403, "the websocket needs the page's session")
        given = (
            request.query_arguments.get("token", [b""])[0]
            or request.headers.get("Authorization", "").rpartition(" ")[2].encode()
        )
        if not hmac.compare_digest(given, self._token.encode()):
            return 403, "the token is missing or wrong; use the whole address that gpuviz printed"
        return None if request.path == "/" else (404, "there is no such page")

    def _was_issued_here(self, request: Any) -> bool:
        try:
            _, signed = request.headers.get("Sec-WebSocket-Protocol", "").split(",")
            return bool(check_token_signature(signed.strip(), signed=True, secret_key=self.secret_key))
        except (ValueError, LookupError, TypeError):
            return False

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
                application = _Application(run, export, token, prefix, origins)
                listener = httpserver.HTTPServer(application)
                listener.add_sockets(sockets)
                (server := BaseServer(ioloop.IOLoop.current(), application, listener)).start()
            except Exception as error:
                return started.set_exception(error)
            started.set_result(None)
            await asyncio.wrap_future(self._stopping)
            listener.stop()
            close_websockets(server)
            await listener.close_all_connections()
            await asyncio.sleep(0.05)  # Let the closing messages go out.
            return application.stop()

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
