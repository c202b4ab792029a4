"""`gpuviz run`."""

from typing import Annotated

import typer

from gpuviz.recording import launch


def run(
    command: Annotated[list[str], typer.Argument(metavar="(SCRIPT | -m MODULE) [ARGS]...")],
    output: Annotated[str | None, typer.Option("--output", "-o", help="NAME.gpuviz, or a folder.")] = None,
    module: Annotated[bool, typer.Option("-m", help="Run a module, as `python -m` does.")] = False,
    cpu: Annotated[bool | None, typer.Option(help="Record CPU tensors. Default: only with no GPU.")] = None,
    shapes: Annotated[bool | None, typer.Option(help="Watch every operator, or none. Default: learn them.")] = None,
    max_disk: Annotated[str | None, typer.Option(metavar="SIZE", help="Limit for each file. Default: 1GiB.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an existing file.")] = False,
) -> None:
    """Run a script and record it."""
    launch.run(command, is_module=module, output=output, cpu=cpu, shapes=shapes, max_disk=max_disk, overwrite=overwrite)
