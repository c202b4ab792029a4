"""Arguments that several commands share."""

from typing import Annotated

import typer

RecordingPath = Annotated[str, typer.Argument(help="A file, a folder of ranks, or `last`.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
