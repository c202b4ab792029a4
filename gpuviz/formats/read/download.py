"""Opens a URL, by keeping a copy of its recordings in a temporary folder."""

from __future__ import annotations

import collections
import concurrent.futures
import os
import shutil
import tempfile
import time
import weakref
from pathlib import Path

from gpuviz.diagnostics import boundary
from gpuviz.errors import GpuvizError
from gpuviz.formats.object_store import COPIED_AT_ONCE, Part, Store, checked
from gpuviz.paths import SUFFIX
from gpuviz.session.run import MAX_RANKS, Run
from gpuviz.threads import background_thread
from gpuviz.units import format_size

from .opening import open_run
from .unpacking.bounds import LARGEST_FILE

POLL_S = 1
_AT_ONCE, _TRIES = 16, 3
_WHOLE = -1  # The generation of an ordinary object.


def _pieces_by_file(sizes: dict[str, int]) -> dict[str, list[Part]]:
    """For each recording, its newest generation's parts. An ordinary object may be unfinished while parts remain."""
    found: dict[str, list[Part]] = {}
    for name, size in sizes.items():
        if (part := Part.named(name)) and size == part.end - part.start:
            found.setdefault(part.file, []).append(part)
    for file, parts in found.items():
        newest = max((part.generation for part in parts if not part.start), default=None)
        found[file] = [part for part in parts if part.generation == newest]
    whole = {name: [Part(name, _WHOLE, 0, size)] for name, size in sizes.items() if name.endswith(SUFFIX)}
    # Parts are removed only once the whole object is stored. So if some are missing, it is the longer.
    return whole | {name: parts for name, parts in found.items() if _reach(parts) >= sizes.get(name, 1)}


def _reach(parts: list[Part]) -> int:
    """How many of the file's bytes these parts hold with no gap."""
    end = 0
    for part in sorted(parts):
        end = max(end, part.end) if part.start <= end else end
    return end


class Download:
    def __init__(self, url: str) -> None:
        self._store, self._scratch = Store(url), Path(tempfile.mkdtemp(prefix="gpuviz-"))
        self._owner = os.getpid()
        self.path = self._scratch / (url.partition("?")[0].rstrip("/").rpartition("/")[2].lstrip(".") or "run")
        self._generations: dict[str, int] = {}
        self._begun: dict[str, int] = {}  # The generation that is being put together, for each file.

    def remove(self) -> None:
        if os.getpid() == self._owner:  # A forked child must leave its parent's copy alone.
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _append(self, target: Path, name: str, part: Part) -> None:
        with target.open("ab") as output, self._store.reader(name) as source:
            while (at := output.tell()) < part.end:
                data = source.read_at(min(COPIED_AT_ONCE, part.end - at), at - part.start)
                if not output.write(data):
                    raise OSError(f"{name} is shorter than it was")

    def _update_file(self, file: str, parts: list[Part]) -> None:
        """A new generation is put together under another name, and then takes the old one's place."""
        target, generation = self.path / file, parts[0].generation
        if is_new := self._generations.get(file) != generation:
            target = self.path / f".{file}.new"
            if self._begun.get(file) != generation:
                target.write_bytes(b"")
                self._begun[file] = generation
        for part in sorted(parts, key=lambda part: (part.start, -part.end)):
            if part.start <= target.stat().st_size < part.end:
                self._append(target, file if generation == _WHOLE else part.name, part)
        if is_new:
            target.replace(self.path / file)
            self._generations[file] = self._begun.pop(file)

    def _copy_others(self, sizes: dict[str, int]) -> None:
        """Copy one object, or a folder of other tools' files."""
        if (total := sum(sizes.values())) > LARGEST_FILE:
            limit = format_size(LARGEST_FILE)
            raise GpuvizError(
                f"{self._store.url}: holds no recording, and its {format_size(total)} exceed the limit of {limit}"
            )
        for name, size in sizes.items():
            self._append(self.path / name, name, Part(name, _WHOLE, 0, size))

    def update(self, *, recordings_only: bool) -> bool:
        """Fetch what is new. Returns whether there is anything at the URL."""
        sizes = self._store.sizes()
        if len(files := _pieces_by_file(sizes)) > MAX_RANKS:
            raise GpuvizError(f"{self._store.url}: more than {MAX_RANKS:,} ranks")
        with self._store.errors():
            if "" not in sizes:
                self.path.mkdir(exist_ok=True)
            if not files and not recordings_only:
                self._copy_others(sizes)
            with concurrent.futures.ThreadPoolExecutor(_AT_ONCE) as pool:
                list(pool.map(self._update_file, files, files.values()))
        return bool(sizes)

    def fetch(self) -> bool:
        """The first update. Parts are merged away while a large file is read, so it goes on while it gets further."""
        furthest, tries_left = 0, _TRIES
        while True:
            try:
                return self.update(recordings_only=False)
            except GpuvizError as error:
                copied = sum(file.stat().st_size for file in self._scratch.rglob("*") if file.is_file())
                furthest, tries_left = max(furthest, copied), _TRIES if copied > furthest else tries_left - 1
                if not (tries_left and isinstance(error.__cause__, FileNotFoundError)):
                    raise


def _keep_up(download: Download, reference: weakref.ref[Run]) -> None:
    """This ends with the run. Through an outage, the run shows as disconnected, with the cause among its warnings."""
    failures = collections.deque[str](maxlen=_TRIES)
    while run := reference():
        run.outage = failures[-1] if len(failures) == _TRIES else None
        del run
        time.sleep(POLL_S)
        with boundary(failures.append):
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
    run.url = url
    weakref.finalize(run, download.remove)
    if run.follow and download.path.is_dir():
        reference = weakref.ref(run)
        background_thread("download", lambda: _keep_up(download, reference)).start()
    return run
