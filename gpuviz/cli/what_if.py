"""`gpuviz what-if`."""

import json
from typing import Annotated

import typer

from gpuviz import api
from gpuviz.analysis.prediction import questions
from gpuviz.analysis.prediction.changes import optimizers
from gpuviz.analysis.report.what_if import render

from .arguments import AsJson, RecordingPath


def what_if(
    path: RecordingPath,
    conf: Annotated[list[str] | None, typer.Option(metavar="SETTINGS", help="Default: several, best first.")] = None,
    capacity: Annotated[str | None, typer.Option(metavar="SIZE", help="What PyTorch may reserve.")] = None,
    batch: Annotated[
        int | None, typer.Option(metavar="N", help="Another batch size. It needs a DataLoader or a trainer's callback.")
    ] = None,
    batch_scale: Annotated[float | None, typer.Option(metavar="X", help="A multiple of the recorded batch.")] = None,
    checkpoint: Annotated[list[str] | None, typer.Option(metavar="PATTERN", help="For example model.layers.*")] = None,
    optimizer: Annotated[str | None, typer.Option(metavar="NAME", help=", ".join(optimizers.NAMES))] = None,
    also: Annotated[str | None, typer.Option(metavar="PATH", help="The same job at another batch or size.")] = None,
    sizes: Annotated[
        tuple[float, float, float] | None,
        typer.Option(metavar="THIS ALSO WANTED", help="The size of each recording, and the size to predict."),
    ] = None,
    gpus: Annotated[int | None, typer.Option(metavar="N", help="Shard the job over N GPUs with FSDP2.")] = None,
    rank: Annotated[int | None, typer.Option(help="Default: the one with the highest peak.")] = None,
    device: Annotated[str | None, typer.Option(help="For example cuda:1.")] = None,
    as_json: AsJson = False,
) -> None:
    """Predict the peak under another batch, size, optimizer, allocator setting or GPU, checkpointing or sharding."""
    run, other = api.run_of(api.open(path)), api.run_of(api.open(also)) if also else None
    question = questions.Question(
        conf or (), capacity, rank, device, batch, batch_scale, checkpoint or None, optimizer, other, sizes, gpus
    )
    predictions = questions.answer(run, question)
    print(json.dumps([each.as_data() for each in predictions], indent=2) if as_json else render(predictions, question))
