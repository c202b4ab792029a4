"""`gpuviz doctor`."""

import textwrap

import typer

from gpuviz.capture import process_changes
from gpuviz.capture.doctor import FAILED, checks
from gpuviz.terminal import printable

_INDENT = " " * 28
_WIDTH = 120


def _print_changes() -> None:
    print(f"\nWhat gpuviz does to a process that it records. {process_changes.VARIABLE}=NAME,NAME leaves rows out.")
    off = process_changes.turned_off()
    for change in process_changes.CHANGES:
        head = f"{'OFF' if change.name in off else 'on':<7} {change.name}".ljust(len(_INDENT))
        print(textwrap.fill(change.what, _WIDTH, initial_indent=head, subsequent_indent=_INDENT))
        for detail in (f"Lost without it: {change.lost}", f"At stop: {change.at_stop}"):
            print(textwrap.fill(detail, _WIDTH, initial_indent=_INDENT, subsequent_indent=_INDENT))


def doctor() -> None:
    """Check this machine, and print the fix for whatever is missing. Exits with 1 if anything is.

    It also lists what gpuviz does to a process, and which parts GPUVIZ_OFF leaves out.
    """
    failed = False
    for state, subject, detail, fix in checks():
        print(printable(f"{state:<7} {subject:<17} {detail}"), flush=True)
        if fix:
            print(f"{'':<26}{fix}", flush=True)
        failed |= state == FAILED
    _print_changes()
    raise typer.Exit(int(failed))
