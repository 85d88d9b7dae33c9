"""`jaxattn precompile`."""

import contextlib
import functools
from pathlib import Path
from typing import Annotated

import typer

from jaxattn.lowering.runtime import binaries
from jaxattn.tools.bench.report import progress
from jaxattn.tools.chips import options, survey
from jaxattn.tools.errors import errors_as_messages


def precompile(
    folder: Annotated[Path, typer.Argument(help="Kernels are added to it.", file_okay=False)],
    archs: options.Archs = None,
    files: options.Files = None,
    shapes: options.Shapes = None,
    columns: options.Columns = None,
    only: options.Only = None,
    units: options.Units = None,
    workers: options.Workers = None,
) -> None:
    """Builds kernels with no GPU. A process with JAXATTN_KERNEL_DIR=FOLDER then compiles none of them."""
    with errors_as_messages():
        kernels, left_out = options.chosen_kernels(archs, units, files, shapes, columns, only)
        folder.mkdir(parents=True, exist_ok=True)
        built = sum(
            progress(survey.each(functools.partial(_build, folder), kernels, workers), "Compiling", len(kernels))
        )
    typer.echo(f"{len(kernels)} kernels are in {folder}, {built} of them new. Set JAXATTN_KERNEL_DIR to use them.")
    raise typer.Exit(left_out)


def _build(folder: Path, kernel: survey.Kernel) -> bool:
    """Whether the kernel was missing or damaged."""
    from jaxattn.lowering.runtime import compiler

    launch = kernel.launch()
    path = binaries.path_in(folder, launch, kernel.key)
    with contextlib.suppress(ValueError):
        if binaries.load(path):
            return False
    binaries.save(compiler.build(launch), path)
    return True
