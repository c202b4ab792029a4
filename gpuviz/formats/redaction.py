"""Strips user names, host names and source text from a recording that is to be shared."""

from __future__ import annotations

import re
from typing import Any

from ..session.notes import Row
from ..session.trace import Trace

_HOME = re.compile(r"/(?:home|Users)/([^/]+)/|/torchinductor_([^/]+)/")
_ADDRESS = re.compile(r"\b\d{1,3}(?:\.\d{1,3}){3}\b|\[[\w:.%-]+\](?=:\d)")
_KEPT_PART = re.compile(r".*(/(?:site|dist)-packages/.*)|.*(/lib/python3\.\d+t?/.*)")
_FOLDERS = {"torch": "/site-packages/torch", "gpuviz": "/site-packages/gpuviz", "stdlib": "/lib/python3.0"}


class Redaction:
    """One for a whole run, so that ranks on one host still share a host."""

    def __init__(self, traces: list[Trace]) -> None:
        hosts = dict.fromkeys(str(trace.header["host"]) for trace in traces if trace.header.get("host"))
        self._hosts = {host: f"host{number}" for number, host in enumerate(hosts)}
        files = {str(row[0]).replace("\\", "/") for trace in traces for row in trace.notes.keyed["frames"].values()}
        users = {found[1] or found[2] for file in files if (found := _HOME.search(file))}
        self._replacements = (
            dict.fromkeys(users, "user") | {h.partition(".")[0]: n for h, n in self._hosts.items()} | self._hosts
        )
        words = sorted(filter(None, self._replacements), key=len, reverse=True)
        self._secret = re.compile(rf"(?<![^\W_])({'|'.join(map(re.escape, words)) or '$^'})(?![^\W_])")

    def _text(self, text: str) -> str:
        return _ADDRESS.sub("address", self._secret.sub(lambda found: self._replacements.get(found[1], ""), text))

    def _file(self, file: str, folders: dict[str, str]) -> str:
        """Only what tells a library's code from the user's, and the file's own name."""
        file = file.replace("\\", "/")
        if kept := _KEPT_PART.fullmatch(file):
            return kept[1] or kept[2]
        for name, folder in folders.items():
            if name in _FOLDERS and file.startswith(folder + "/"):
                return _FOLDERS[name] + file.removeprefix(folder)
        return "/torchinductor_/" * ("/torchinductor_" in file) + self._text(file.rpartition("/")[2])

    def __call__(self, header: dict[str, Any], rows: list[Row]) -> tuple[dict[str, Any], list[Row]]:
        folders: dict[str, str] = next((row[2] for row in rows if row[:2] == ["info", "folders"]), {})
        kept: list[Row] = []
        for table, key, *values in rows:
            if table in ("source", "cells"):
                continue
            if table == "frames":
                values[0] = self._file(values[0], folders)
            elif table == "cell_files":
                key = self._file(key, folders)
            elif table == "devices":
                values[0] = {name: value for name, value in values[0].items() if name != "uuid"}
            elif (table, key) == ("info", "folders"):
                values = [_FOLDERS]
            elif (table, key) == ("info", "where"):
                values = [[values[0][0], [[self._file(file, folders), *rest] for file, *rest in values[0][1]]]]
            elif table == "labels" or (table == "ranges" and values[0] == "mark"):
                values = [
                    self._text(value) if isinstance(value, str) and value != "mark" else value for value in values
                ]
            kept.append([table, key, *values])
        program = self._file(header.get("program") or "", {})
        return header | {
            "host": self._hosts.get(str(header.get("host"))),
            "job": "job",
            "pid": None,
            "program": program,
        }, kept
