"""The options by which `inspect` and `precompile` are told which kernels are meant."""

import functools
import os
from pathlib import Path
from typing import Annotated

import typer

from jaxattn.configs.architectures import INTERPRETER, architecture
from jaxattn.lowering.runtime import target
from jaxattn.tools.chips import survey
from jaxattn.tools.errors import complain
from jaxattn.tools.tuning.command import extra_columns

Archs = Annotated[str | None, typer.Option("--arch", help="As in gfx942,sm90. The default is this machine's GPU.")]
Units = Annotated[int | None, typer.Option(min=1, help="Compute units or SMs, if the card has fewer than the largest.")]
Files = Annotated[list[Path] | None, typer.Option("--shapes", help="A shape file, as for `tune`. Repeatable.")]
Shapes = Annotated[
    list[str] | None, typer.Option("--shape", help="One row of a shape file, as in m=16,n=4096,k=4096. Repeatable.")
]
Columns = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="COLUMN=A,B", help="Adds a column, and repeats each shape for each value."),
]
Only = Annotated[str | None, typer.Option(help="Of the typical calls, those whose name holds this text.")]
Workers = Annotated[int | None, typer.Option(min=1, help="Processes. The default is one a core, up to 8.")]


def chosen_kernels(
    archs: Archs, units: Units, files: Files, shapes: Shapes, columns: Columns, only: Only
) -> tuple[list[survey.Kernel], bool]:
    """For the shapes given, or else the typical calls; and whether any shape had to be left out."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    archs = target.current().likeliest.name if archs is None else archs
    if archs == INTERPRETER.name:
        raise ValueError("there is no GPU here: name the target, as in --arch gfx942")
    names = list(dict.fromkeys(architecture(name).name for name in archs.split(",")))
    if units and len(names) > 1:
        raise ValueError(f"--units is for one architecture, got {len(names)}")
    if only is not None and (files or shapes):
        raise ValueError("--only chooses among the typical calls, so it cannot go with --shapes or --shape")
    if columns and not (files or shapes):
        raise ValueError("--set adds columns to --shapes or --shape, and there is neither")
    extra, skipped = extra_columns(columns or []), list[str]()

    def given() -> survey.Calls:
        for path in files or []:
            yield from survey.file_calls(path, extra, skipped.append)
        for text in shapes or []:
            yield from survey.shape_calls(text, extra, skipped.append)

    calls = given if files or shapes else functools.partial(survey.typical_calls, only)
    found = [kernel for name in names for kernel in survey.kernels(name, units, calls, skipped.append)]
    for line in dict.fromkeys(skipped):
        complain(f"{line}: LEFT OUT")
    return found, bool(skipped)
