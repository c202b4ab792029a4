"""`gpuviz doctor`."""

import typer

from gpuviz.capture.doctor import FAILED, checks
from gpuviz.terminal import printable


def doctor() -> None:
    """Check this machine, and print the fix for whatever is missing. Exits with 1 if anything is."""
    failed = False
    for state, subject, detail, fix in checks():
        print(printable(f"{state:<7} {subject:<17} {detail}"), flush=True)
        if fix:
            print(f"{'':<26}{fix}", flush=True)
        failed |= state == FAILED
    raise typer.Exit(int(failed))
