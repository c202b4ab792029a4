"""Lists, reads and writes the objects under a URL in S3 or Google Cloud Storage."""

from __future__ import annotations

import contextlib
import re
import urllib.parse
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from gpuviz.errors import GpuvizError, first_line

from . import aws_profile

COPIED_AT_ONCE = 8 << 20
GCS_RETRIES_FOR_S = 15
_LEAVE_OUT = "leave credentials out of the URL, since they are read from the usual places"
_OPTIONS = {  # Those that Arrow takes in a URL's query, and that hold no secret.
    *("region", "scheme", "endpoint_override", "allow_bucket_creation", "allow_bucket_deletion", "allow_delayed_open"),
    *("smart_defaults", "tls_ca_file_path", "tls_ca_dir_path", "tls_verify_certificates"),
    *("location", "project_id", "retry_limit_seconds"),
}


class Listed(NamedTuple):
    size: int
    modified: int | None


def checked(url: str) -> str:
    """A URL is passed on to child processes and printed in notices, so it must hold no secret.

    A secret can hold any character, so no parser can say where it ends. Only a URL whose every piece is known to be
    harmless passes, and the error repeats nothing but the scheme.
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
        cause = f"it has an unknown option (known ones include region and endpoint_override); {_LEAVE_OUT}"
    else:
        return url
    raise GpuvizError(f"{scheme}://...: {cause}")


def _with_options(url: str, **options: object) -> str:
    """Add the options that have a value, and that the URL does not set itself."""
    place, _, query = url.partition("?")
    given = urllib.parse.parse_qs(query, keep_blank_values=True)
    added = urllib.parse.urlencode({name: value for name, value in options.items() if value and name not in given})
    return f"{place}?{'&'.join(filter(None, (query, added)))}"


def urls_for_arrow(url: str) -> list[str]:
    """The URL with the options that Arrow needs. If Arrow fails on one of these, the next is worth a try."""
    if url.startswith("gs://"):  # Google's client otherwise retries for 15 minutes, even when it has no credentials.
        return [_with_options(url, retry_limit_seconds=GCS_RETRIES_FOR_S)]
    if not url.startswith("s3://"):
        return [url]
    # Without a delayed open, the smallest write is a multipart upload of three requests.
    url = _with_options(url, allow_delayed_open="true", endpoint_override=aws_profile.endpoint())
    in_region = _with_options(url, region=aws_profile.region())
    # On AWS a bucket may be outside the profile's region, so Arrow first asks where it is. A firewall can block that.
    return [in_region] if "endpoint_override=" in url or in_region == url else [url, in_region]


class Store:
    """The objects under one URL, by their names from there."""

    def __init__(self, url: str) -> None:
        from pyarrow import fs  # It loads the clouds' libraries, which the job itself never needs.

        self.url, self._fs, self._is_folder = url, fs, False
        first, *others = urls_for_arrow(url)
        with self.errors():
            try:
                self._system, path = fs.FileSystem.from_uri(first)
            except OSError:
                if not others:
                    raise
                self._system, path = fs.FileSystem.from_uri(others[0])
        self._folder = path.rstrip("/")

    @contextlib.contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, pa.ArrowException) as error:
            raise GpuvizError(f"{self.url}: {first_line(error)}") from error

    def _path(self, name: str) -> str:
        return f"{self._folder}/{name}" if name else self._folder

    def _list(self, folder: str, *, recursive: bool) -> list[Any]:
        selector = self._fs.FileSelector(self._path(folder), allow_not_found=True, recursive=recursive)
        return self._system.get_file_info(selector)

    def listing(self, also_under: str | None = None) -> dict[str, Listed]:
        """The objects directly under the URL, and all those in one folder. If the URL is an object, its name is ""."""
        with self.errors():
            if not self._is_folder and (own := self._system.get_file_info(self._folder)).is_file:
                return {"": Listed(own.size, own.mtime_ns)}
            found = self._list("", recursive=False)
            self._is_folder = bool(found)
            if also_under and any(each.base_name == also_under and not each.is_file for each in found):
                found += self._list(also_under, recursive=True)
        prefix = f"{self._folder}/"
        return {each.path.removeprefix(prefix): Listed(each.size, each.mtime_ns) for each in found if each.is_file}

    def has(self, name: str) -> bool:
        return self._system.get_file_info(self._path(name)).is_file

    def reader(self, name: str) -> Any:
        return self._system.open_input_file(self._path(name))

    def writer(self, name: str) -> Any:
        return self._system.open_output_stream(self._path(name), compression=None)

    def empty(self, folder: str) -> None:
        """Delete all the objects in a folder. On S3, this writes the folder's marker, and no key outside the folder."""
        try:
            self._system.delete_dir_contents(self._path(folder), missing_dir_ok=True)
        except OSError:  # Some S3 servers cannot delete several objects in one request.
            for each in self._list(folder, recursive=True):
                if each.is_file:
                    self._system.delete_file(each.path)
