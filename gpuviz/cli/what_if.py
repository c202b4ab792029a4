"""`gpuviz what-if`."""

import json
from typing import Annotated

import typer

from gpuviz import api
from gpuviz.analysis.prediction import what_if as model

from .arguments import AsJson, RecordingPath


def what_if(
    path: RecordingPath,
    conf: Annotated[list[str] | None, typer.Option(metavar="SETTINGS", help="Default: several, best first.")] = None,
    capacity: Annotated[str | None, typer.Option(metavar="SIZE", help="What PyTorch may reserve.")] = None,
    rank: Annotated[int | None, typer.Option(help="Default: the one with the highest peak.")] = None,
    device: Annotated[str | None, typer.Option(help="For example cuda:1.")] = None,
    as_json: AsJson = False,
) -> None:
    """Replay the allocations under other allocator settings, or on a smaller or larger GPU."""
    predictions = model.what_if(api.run_of(api.open(path)), conf or None, capacity, rank, device)
    print(json.dumps([each.as_data() for each in predictions], indent=2) if as_json else model.render(predictions))
