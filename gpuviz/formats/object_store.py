"""Recordings in S3 or Google Cloud Storage, where an object cannot be appended to.

A growing file is stored as parts, each named for the bytes that it holds. docs/format.md has the layout.
"""

from __future__ import annotations

import contextlib
import re
import urllib.parse
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from gpuviz.errors import GpuvizError, first_line
from gpuviz.paths import SUFFIX

_PART = re.compile(rf"(.+{re.escape(SUFFIX)})\.part-(\d+)-(\d+)-(\d+)")
COPIED_AT_ONCE = 8 << 20
GCS_RETRIES_FOR_S = 15
_LEAVE_OUT = "leave credentials out of the URL, since they are read from the usual places"
_OPTIONS = {  # Those that Arrow takes in a URL's query, and that hold no secret.
    *("region", "scheme", "endpoint_override", "allow_bucket_creation", "allow_bucket_deletion", "allow_delayed_open"),
    *("smart_defaults", "tls_ca_file_path", "tls_ca_dir_path", "tls_verify_certificates"),
    *("location", "project_id", "retry_limit_seconds"),
}


class Part(NamedTuple):
    file: str
    generation: int  # It rises each time that the file is written anew, as when it is trimmed to max_disk.
    start: int
    end: int

    @property
    def name(self) -> str:
        return f"{self.file}.part-{self.generation}-{self.start}-{self.end}"

    @classmethod
    def named(cls, name: str) -> Part | None:
        return cls(found[1], *map(int, found.groups()[1:])) if (found := _PART.fullmatch(name)) else None


def checked(url: str) -> str:
    """A URL is passed on to child processes and printed in notices, so it must hold no secret.

    A secret can hold any character, so no parser can say where it ends. Only a URL whose every piece is known to be
    harmless passes, and a refusal repeats nothing but the scheme.
    """
    scheme, _, rest = url.partition("://")
    rest = rest.removeprefix("anonymous@") if scheme == "gs" else rest  # It asks for a public bucket.
    place, _, query = rest.partition("?")
    bucket = place.partition("/")[0]
    # An object's name may hold an @, unless what comes before it could be a key and its secret.
    before_at = urllib.parse.unquote(rest).rpartition("@")[0]
    if before_at and (re.search(r"[:?]", before_at) or not re.fullmatch(r"[a-z0-9._-]+", bucket)):
        cause = _LEAVE_OUT
    elif not re.fullmatch(r"[\w.-]+", bucket) or "#" in rest:
        cause = f"expected {scheme}://BUCKET/FOLDER, with no port and no #; {_LEAVE_OUT}"
    elif any(option.partition("=")[0] not in _OPTIONS for option in query.split("&") if option):
        cause = f"it has an option that is not known, unlike region or endpoint_override; {_LEAVE_OUT}"
    else:
        return url
    raise GpuvizError(f"{scheme}://...: {cause}")


def _with_a_retry_limit(url: str) -> str:
    """Google's client otherwise tries for 15 minutes in silence, even when it has no credentials."""
    if not url.startswith("gs://") or "retry_limit_seconds=" in url:
        return url
    return f"{url}{'&' if '?' in url else '?'}retry_limit_seconds={GCS_RETRIES_FOR_S}"


class Store:
    """The objects directly under one URL."""

    def __init__(self, url: str) -> None:
        from pyarrow import fs  # It loads the clouds' libraries, which the job itself never needs.

        self.url, self._fs = url, fs
        with self.errors():
            self._system, path = fs.FileSystem.from_uri(_with_a_retry_limit(url))
        self._folder = path.rstrip("/")

    @contextlib.contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, pa.ArrowException) as error:
            raise GpuvizError(f"{self.url}: {first_line(error)}") from error

    def _path(self, name: str) -> str:
        return f"{self._folder}/{name}" if name else self._folder

    def sizes(self) -> dict[str, int]:
        """Each object's size by its name. If the URL is itself an object, its name is empty."""
        with self.errors():
            if (own := self._system.get_file_info(self._folder)).is_file:
                return {"": own.size}
            found = self._system.get_file_info(self._fs.FileSelector(self._folder, allow_not_found=True))
        return {each.base_name: each.size for each in found if each.is_file}

    def reader(self, name: str) -> Any:
        return self._system.open_input_file(self._path(name))

    def writer(self, name: str) -> Any:
        return self._system.open_output_stream(self._path(name), compression=None)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._system.delete_file(self._path(name))
