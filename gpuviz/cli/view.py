"""`gpuviz view`."""

import contextlib
import os
import signal
import sys
import threading
import webbrowser
from typing import Annotated

import typer

from gpuviz import api

from .arguments import RecordingPath, watch


def view(
    path: RecordingPath,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="Default: any free one.", show_default=False)] = 0,
    token: Annotated[str | None, typer.Option(envvar="GPUVIZ_TOKEN", help="Default: a random one.")] = None,
    prefix: Annotated[str, typer.Option(help="The path under which a proxy serves it.")] = "",
    allow_origin: Annotated[list[str] | None, typer.Option(help="A site that may embed it or proxy it.")] = None,
    browser: Annotated[bool, typer.Option(help="Open it in a browser, if there is a display.")] = True,
) -> None:
    """Serve a dashboard, live for a growing file or folder, until interrupted."""
    session = watch(path)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Exports that wait to be fetched are then removed.
    with (
        api.serve(session, host=host, port=port, token=token, prefix=prefix, allow_origins=allow_origin or ()) as shown,
        contextlib.suppress(KeyboardInterrupt),
    ):
        print(shown.url, flush=True)
        if browser and (sys.platform == "darwin" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
            webbrowser.open(shown.url)
        threading.Event().wait()
