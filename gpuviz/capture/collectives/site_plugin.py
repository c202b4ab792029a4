"""Finds the profiler plugin that NCCL or RCCL would load without gpuviz. A process can have only one.

The files are only read, since loading a library would run its code.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import pwd
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from .library import PLUGIN_NAME

VARIABLE = "NCCL_PROFILER_PLUGIN"
_LOADER_CACHE = Path("/etc/ld.so.cache")


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError:
        return b""


def _configuration_files(stem: str) -> Iterator[Path]:
    if chosen := os.environ.get("NCCL_CONF_FILE"):
        yield Path(chosen)
    else:
        with contextlib.suppress(KeyError):  # NCCL asks for the user's home in this way, and does not read HOME.
            yield Path(pwd.getpwuid(os.getuid()).pw_dir, f".{stem}.conf")
    yield Path(f"/etc/{stem}.conf")


def _setting(name: str, stem: str) -> tuple[str, str] | None:
    """A setting's value, and where it is set."""
    if (value := os.environ.get(name)) and value != PLUGIN_NAME:
        return value, "the environment"
    for file in _configuration_files(stem):
        for line in os.fsdecode(_read(file)).splitlines():
            key, _, value = line.partition("=")
            if key == name and value:
                return value, str(file)
    return None


def _library(name: str, stem: str) -> Path | None:
    """Where the dynamic loader would find a library for NCCL, which also looks in NCCL's own folder."""
    mapped = (os.fsdecode(line.split(maxsplit=5)[-1]) for line in _read(Path("/proc/self/maps")).splitlines())
    folders: list[str | Path] = [*filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))]
    folders += {Path(file).parent for file in mapped if f"/lib{stem}." in file or file.endswith(f"/{name}")}
    cached = (entry for entry in _read(_LOADER_CACHE).split(b"\0") if entry.endswith(os.fsencode(f"/{name}")))
    folders += [Path(os.fsdecode(entry)).parent for entry in cached]
    folders += [f"/usr/lib/{sysconfig.get_config_var('MULTIARCH')}", "/usr/lib64", "/usr/lib", "/lib64", "/lib"]
    return next((file for folder in folders if os.access(file := Path(folder, name), os.R_OK)), None)


def _has_a_profiler(library: Path) -> bool:
    with (
        contextlib.suppress(OSError, ValueError),
        library.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents,
    ):
        return contents.find(b"ncclProfiler_v") >= 0
    return False


def _network_plugins(stem: str) -> Iterator[Path]:
    chosen, _ = _setting("NCCL_NET_PLUGIN", stem) or (f"lib{stem}-net.so", None)
    for name in chosen.split(","):
        if library := _library(name, stem) or _library(f"lib{stem}-net-{name}.so", stem):
            yield library


def site_plugin(*, is_rocm: bool) -> str | None:
    """A clause that says which plugin the site has chosen, or None if there is none."""
    for stem in ("rccl", "nccl") if is_rocm else ("nccl",):
        if setting := _setting(VARIABLE, stem):
            return f"{setting[1]} sets {VARIABLE} to {setting[0]}"
        if library := _library(f"lib{stem}-profiler.so", stem):
            return f"NCCL loads {library} by default"
        if library := next(filter(_has_a_profiler, _network_plugins(stem)), None):
            return f"the network plugin {library} has a profiler of its own"
    return None
