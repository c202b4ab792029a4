"""The command that installs a compiler or Python's headers on this system."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import shlex
import shutil
import sys
from pathlib import Path
from typing import NamedTuple


class _Packages(NamedTuple):
    install: str  # The command, with {sudo} wherever that may be needed.
    compiler: str | None  # None if the distribution has none that is new enough.
    python_headers: str


def is_conda() -> bool:
    return Path(sys.base_prefix, "conda-meta").is_dir()


def conda(*packages: str) -> str:
    program = next(filter(shutil.which, ("conda", "mamba", "micromamba")), "conda")
    return f"{program} install -y -p {shlex.quote(sys.base_prefix)} -c conda-forge {' '.join(packages)}"


def _distribution() -> _Packages | None:
    release: dict[str, str] = {}
    with contextlib.suppress(OSError):
        release = platform.freedesktop_os_release()
    name, number = release.get("ID", ""), re.match(r"\d*", release.get("VERSION_ID", ""))
    family, major, minor = {name, *release.get("ID_LIKE", "").split()}, number and number[0], sys.version_info.minor
    if family & {"debian", "ubuntu"}:
        compiler = None if (name, major) in {("ubuntu", "20"), ("debian", "10"), ("debian", "11")} else "g++"
        return _Packages("{sudo}apt-get update && {sudo}apt-get install -y", compiler, f"python3.{minor}-dev")
    if family & {"rhel", "fedora", "centos"}:
        compiler = "gcc-toolset-13-gcc-c++" if major == "8" else "gcc-c++"
        return _Packages("{sudo}dnf install -y", compiler, f"python3.{minor}-devel")
    if "suse" in family:
        return _Packages(
            "{sudo}zypper install -y", "gcc13-c++" if major == "15" else "gcc-c++", f"python3{minor}-devel"
        )
    return _Packages("{sudo}pacman -S", "gcc", "python") if "arch" in family else None


def to_install(*, compiler: bool, python_headers: bool) -> str | None:
    """None if no command is known. conda is preferred unless the user is root, since it needs no privileges."""
    system, is_root = _distribution(), os.geteuid() == 0
    # The distribution's headers fit only its own Python.
    system_lacks = (compiler and not (system and system.compiler)) or (python_headers and sys.base_prefix != "/usr")
    if is_conda() and (system_lacks or not is_root):
        return conda(*["gxx"] * compiler, *[f"--force-reinstall python={platform.python_version()}"] * python_headers)
    if not system or system_lacks:
        return None
    packages = [system.compiler or ""] * compiler + [system.python_headers] * python_headers
    return " ".join([system.install.format(sudo="" if is_root else "sudo "), *packages])
