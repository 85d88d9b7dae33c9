"""`jaxattn tune`."""

import csv
import json
import os
from pathlib import Path
from typing import Annotated

import typer

from jaxattn.tools import sheet
from jaxattn.tools.errors import complain, errors_as_messages
from jaxattn.tools.tuning import shapes, tuner
from jaxattn.tools.tuning.outcomes import Report


def command(
    files: Annotated[list[Path], typer.Argument(help="CSV files of shapes. GEMM's has the columns M, N and K.")],
    columns: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="COLUMN=A,B", help="Adds a column, and repeats each row for each value."),
    ] = None,
    candidates: Annotated[int, typer.Option(min=1, help="The most configs to try for each shape.")] = tuner.CANDIDATES,
    timeout: Annotated[float, typer.Option(help="Seconds for each compile and each run.")] = tuner.TIMEOUT,
    workers: Annotated[
        int | None, typer.Option(min=1, help="Processes. The default is one a core, up to 8 a GPU.")
    ] = None,
    retune: Annotated[bool, typer.Option("--retune", help="Also measure the shapes that your table has.")] = False,
    log: Annotated[Path | None, typer.Option(help="Save every candidate's time or fault here, as CSV.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the problems, and measure nothing.")] = False,
) -> None:
    """Times the kernels and XLA on each shape, and saves the winners in your tuned table. Run it again to resume."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The workers need the memory.
    with errors_as_messages():
        settings = tuner.Settings(candidates, timeout, workers, retune)
        if log is not None and (dry_run or log.is_dir() or not log.parent.is_dir()):
            raise ValueError(f"--log needs a run that measures, and a file in a folder that exists, got {log}")
        if log is not None and log.exists() and any(log.samefile(path) for path in files):
            raise ValueError(f"--log would overwrite the shape file {log}")
        extra = extra_columns(columns or [])
        read = [shapes.read(path, extra) for path in files]
        for path, each in zip(files, read, strict=True):
            if each.unused_columns:
                complain(f"{path}: these columns play no part: {', '.join(each.unused_columns)}")
        unsupported = list(dict.fromkeys(line for each in read for line in each.unsupported))
        for line in unsupported:
            complain(f"{line}: FAILED")
        jobs = [job for each in read for job in each.jobs]
        if dry_run:
            typer.echo("\n".join(dict.fromkeys(map(str, jobs))))
            raise typer.Exit(bool(unsupported))
        report = tuner.Tuner(settings).run(jobs)
        if log is not None:
            _write_log(log, report)
    raise typer.Exit(bool(unsupported) or any(outcome.failure for outcome in report))


def extra_columns(texts: list[str]) -> dict[str, list[str]]:
    extra = {}
    for text in texts:
        name, _, cells = text.partition("=")
        name, values = sheet.column_name(name), [value.strip().lower() for value in cells.split(",")]
        if not all(values) or name in extra:
            raise ValueError(f"--set takes each column once, with its values, as in --set m=1,16; got {text!r}")
        extra[name] = values
    return extra


def _write_log(path: Path, report: Report) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["op", "problem", "candidate", "us", "fault"])
        for outcome in report:
            for trial in outcome.trials:
                problem = json.dumps(outcome.problem)
                writer.writerow([outcome.op, problem, trial.config or "xla", trial.microseconds, trial.reason])
