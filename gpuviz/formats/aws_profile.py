"""Reads the S3 endpoint and region from where AWS's own tools do. Arrow overlooks most of those places."""

from __future__ import annotations

import configparser
import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import Path


def _sections() -> Mapping[str, Mapping[str, str]]:
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    with contextlib.suppress(configparser.Error, ValueError, RuntimeError):  # AWS's library skips bad lines too.
        parser.read(Path(os.environ.get("AWS_CONFIG_FILE") or "~/.aws/config").expanduser())
    return dict(parser)


def _profile() -> Mapping[str, str]:
    name, sections = os.environ.get("AWS_PROFILE") or os.environ.get("AWS_DEFAULT_PROFILE") or "default", _sections()
    return sections.get(f"profile {name}") or sections.get(name) or {}


def region() -> str | None:
    return os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or _profile().get("region") or None


def endpoint() -> str | None:
    if given := os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"):
        return given
    profile = _profile()
    ignored = os.environ.get("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS") or profile.get("ignore_configured_endpoint_urls")
    if (ignored or "").lower() == "true":
        return None
    for_s3 = _sections().get(f"services {profile.get('services')}", {}).get("s3", "")
    nested = re.search(r"^\s*endpoint_url\s*=\s*(\S+)", f"{for_s3}\n{profile.get('s3', '')}", re.MULTILINE)
    return nested[1] if nested else profile.get("endpoint_url") or None
