"""Opens a URL, by keeping a copy of its recordings in a temporary folder."""

from __future__ import annotations

import collections
import concurrent.futures
import math
import os
import shutil
import tempfile
import time
import weakref
from pathlib import Path

from gpuviz.diagnostics import boundary
from gpuviz.errors import GpuvizError
from gpuviz.formats import stored_parts
from gpuviz.formats.object_store import Listed, Store, checked
from gpuviz.session.run import MAX_RANKS, Run
from gpuviz.threads import background_thread
from gpuviz.units import format_sizes

from .opening import open_run
from .stored_file import FileCopy, append, stored_files, whole
from .unpacking.bounds import LARGEST_FILE

POLL_S = 3
_AT_ONCE, _TRIES, _MOST_PASSES = 16, 3, 8


class Download:
    def __init__(self, url: str) -> None:
        self._store, self._scratch = Store(url), Path(tempfile.mkdtemp(prefix="gpuviz-"))
        self._owner = os.getpid()
        self.path = self._scratch / (url.partition("?")[0].rstrip("/").rpartition("/")[2].lstrip(".") or "run")
        self._copies: dict[str, FileCopy] = {}

    def remove(self) -> None:
        if os.getpid() == self._owner:  # A forked child must leave its parent's copy alone.
            shutil.rmtree(self._scratch, ignore_errors=True)

    @property
    def warning(self) -> str | None:
        if not (names := sorted(name for name, copy in self._copies.items() if copy.stalls >= _TRIES)):
            return None
        others = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
        cause = "parts are missing from the store, or the job replaces them faster than they are downloaded"
        return f"{self._store.url}: only the start of {names[0]}{others} could be read: {cause}"

    def _copy_others(self, listing: dict[str, Listed]) -> None:
        """Copy one object, or a folder of other tools' files."""
        sizes = {name: each.size for name, each in listing.items() if "/" not in name}
        if (total := sum(sizes.values())) > LARGEST_FILE:
            found, limit = format_sizes(total, LARGEST_FILE)
            raise GpuvizError(f"{self._store.url}: holds no recording, and its {found} exceed the limit of {limit}")
        for name, size in sizes.items():
            append(self._store, self.path / name, whole(name, size))

    def update(self, *, recordings_only: bool) -> bool:
        """Fetch what is new. Returns whether there is anything at the URL."""
        listing = self._store.listing(also_under=stored_parts.FOLDER)
        if len(files := stored_files(listing)) > MAX_RANKS:
            raise GpuvizError(f"{self._store.url}: more than {MAX_RANKS:,} ranks")
        self._copies |= {name: FileCopy(self._store, self.path / name) for name in files.keys() - self._copies.keys()}
        with self._store.errors():
            if "" not in listing:
                self.path.mkdir(exist_ok=True)
            if not files and not recordings_only:
                self._copy_others(listing)
            with concurrent.futures.ThreadPoolExecutor(_AT_ONCE) as pool:
                list(pool.map(lambda name: self._copies[name].update(files[name]), files))
        return bool(listing)

    def fetch(self) -> bool:
        """The first update. It is repeated while that helps, since a running job changes its files meanwhile.

        After a slow pass, the ranks that were copied first would also seem to have gone silent.
        """
        found, before = False, math.inf
        for count in range(_MOST_PASSES):
            began = time.monotonic()
            found |= self.update(recordings_only=count > 0)
            took = time.monotonic() - began
            if all(copy.is_complete for copy in self._copies.values()) and not POLL_S < took < before:
                break
            before = took
        return found


def _keep_up(download: Download, reference: weakref.ref[Run]) -> None:
    """This ends with the run. Through an outage, the run shows as disconnected, with the cause among its warnings."""
    failures = collections.deque[str](maxlen=_TRIES)
    while run := reference():
        run.outage = failures[-1] if len(failures) == _TRIES else download.warning
        del run
        time.sleep(POLL_S)
        with boundary(failures.append):
            if reference():
                download.update(recordings_only=True)
            failures.clear()


def open_url(url: str, *, follow: bool) -> Run:
    download = Download(checked(url))
    try:
        if not download.fetch() and not follow:
            raise GpuvizError(f"{url}: there is nothing there")
        run = open_run(download.path, follow=follow)
    except GpuvizError as error:
        download.remove()
        raise GpuvizError(str(error).replace(str(download.path), url.rstrip("/"))) from None
    run.url, run.outage = url, download.warning
    weakref.finalize(run, download.remove)
    if run.follow and download.path.is_dir():
        reference = weakref.ref(run)
        background_thread("download", lambda: _keep_up(download, reference)).start()
    return run
