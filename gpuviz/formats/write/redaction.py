"""Strips user names, host names and source text from a recording that is to be shared."""

from __future__ import annotations

import re

from gpuviz.session import rows
from gpuviz.session.header import Header
from gpuviz.session.rows import Note
from gpuviz.session.trace import Trace

_HOME = re.compile(r"/(?:home|Users)/([^/]+)/|/torchinductor_([^/]+)/")
_ADDRESS = re.compile(r"\b\d{1,3}(?:\.\d{1,3}){3}\b|\[[\w:.%-]+\](?=:\d)")
_KEPT_PART = re.compile(r".*(/(?:site|dist)-packages/.*)|.*(/lib/python3\.\d+t?/.*)")
_FOLDERS = {"torch": "/site-packages/torch", "gpuviz": "/site-packages/gpuviz", "stdlib": "/lib/python3.0"}


class Redaction:
    """Use one for a whole run, so that ranks on the same host get the same replacement name."""

    def __init__(self, traces: list[Trace]) -> None:
        hosts = dict.fromkeys(str(trace.header["host"]) for trace in traces if trace.header.get("host"))
        self._hosts = {host: f"host{number}" for number, host in enumerate(hosts)}
        files = {str(row.file).replace("\\", "/") for trace in traces for row in trace.notes.frames.values()}
        users = {found[1] or found[2] for file in files if (found := _HOME.search(file))}
        self._replacements = (
            dict.fromkeys(users, "user") | {h.partition(".")[0]: n for h, n in self._hosts.items()} | self._hosts
        )
        words = sorted(filter(None, self._replacements), key=len, reverse=True)
        self._secret = re.compile(rf"(?<![^\W_])({'|'.join(map(re.escape, words)) or '$^'})(?![^\W_])")

    def _text(self, text: str) -> str:
        return _ADDRESS.sub("address", self._secret.sub(lambda found: self._replacements.get(found[1], ""), text))

    def _file(self, file: str, folders: dict[str, str]) -> str:
        """Keep only the file's name, and the part of its path that shows it to be a library's."""
        file = file.replace("\\", "/")
        if kept := _KEPT_PART.fullmatch(file):
            return kept[1] or kept[2]
        for name, folder in folders.items():
            if name in _FOLDERS and file.startswith(folder + "/"):
                return _FOLDERS[name] + file.removeprefix(folder)
        name = self._text(file.rpartition("/")[2])
        return f"/torchinductor_/{name}" if "/torchinductor_" in file else name

    def _note(self, note: Note, folders: dict[str, str]) -> Note:
        match note:
            case rows.FrameRow() | rows.CellFileRow():
                return note._replace(file=self._file(note.file, folders))
            case rows.DeviceRow():
                properties = note.properties.copy()
                properties.pop("uuid", None)
                return note._replace(properties=properties)
            case rows.InfoRow(name="folders"):
                return note._replace(value=_FOLDERS)
            case rows.InfoRow(name="where", value=(time, frames)):
                return note._replace(value=(time, [(self._file(file, folders), *rest) for file, *rest in frames]))
            case rows.InfoRow(name="stays", value=stays):
                value = [(*times, [(self._file(f, folders), *rest) for f, *rest in stack]) for *times, stack in stays]
                return note._replace(value=value)
            case rows.InfoRow(name="raised", value=(time, error)):  # An error's message can hold anything.
                return note._replace(value=(time, error.partition(":")[0]))
            case rows.InfoRow(name="error", value=str(error)):
                return note._replace(value=error.partition(":")[0])
            case rows.Loss():
                return note._replace(message=self._text(note.message))
            case rows.LabelRow():
                return note._replace(text=self._text(note.text))
            case rows.Range(kind="mark"):
                return note._replace(name=self._text(str(note.name)))
        return note

    def __call__(self, header: Header, notes: list[Note]) -> tuple[Header, list[Note]]:
        folders = {note.name: note.value for note in notes if isinstance(note, rows.InfoRow)}.get("folders", {})
        from_source = rows.SourceRow | rows.CellRow | rows.HoldersRow
        kept = [self._note(note, folders) for note in notes if not isinstance(note, from_source)]
        host, program = self._hosts.get(str(header.get("host"))), self._file(header.get("program") or "", {})
        return {**header, "host": host, "job": "job", "pid": None, "program": program}, kept
