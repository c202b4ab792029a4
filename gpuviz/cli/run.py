"""`gpuviz run`."""

import sys
from typing import Annotated, Any

import typer

from gpuviz.capture.attachment import wanted_mode
from gpuviz.recording.launch import any_command, script


def run(
    command: Annotated[list[str], typer.Argument(metavar="(SCRIPT | -m MODULE | -- COMMAND) [ARGS]...")],
    output: Annotated[str | None, typer.Option("--output", "-o", help="NAME.gpuviz, a folder, or a URL.")] = None,
    module: Annotated[bool, typer.Option("-m", help="Run a module, as `python -m` does.")] = False,
    cpu: Annotated[bool | None, typer.Option(help="Record CPU tensors. Default: only with no GPU.")] = None,
    shapes: Annotated[bool | None, typer.Option(help="Watch every operator, or none. Default: learn them.")] = None,
    nccl: Annotated[bool, typer.Option("--nccl", help="Also see calls made straight to NCCL, as vLLM's are.")] = False,
    max_disk: Annotated[str | None, typer.Option(metavar="SIZE", help="Limit for each file. Default: 1GiB.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an existing NAME.gpuviz.")] = False,
    quiet: Annotated[bool, typer.Option("--quiet", help="Print no summary at the end.")] = False,
) -> None:
    """Run a script, or any command, and record it."""
    wanted_mode()
    options: dict[str, Any] = {"output": output, "quiet": quiet, "cpu": cpu, "shapes": shapes, "max_disk": max_disk}
    options["nccl"] = nccl
    if not module and any_command.is_a_command(command[0], after_dashes=sys.argv[-len(command) - 1] == "--"):
        any_command.run(command, **options)
    script.run(command, is_module=module, overwrite=overwrite, **options)
