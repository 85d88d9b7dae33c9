"""Runs a benchmark's cases behind a progress bar, and prints and saves its rows."""

import csv
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import track
from rich.table import Column, Table

from jaxattn.tools.bench.timing import device_name

type Row = dict[str, Any]

CsvOption = Annotated[Path | None, typer.Option(help="Also write the rows to this file.", dir_okay=False)]
SETS = typer.Option("--set", help="Repeatable. Default: all on a GPU, else small.")


def check_csv_path(path: Path | None) -> None:
    if path is not None and not path.parent.is_dir():
        raise typer.BadParameter(f"there is no folder {path.parent}", param_hint="--csv")


def progress[T](items: Iterable[T], label: str, total: int) -> Iterable[T]:
    return track(items, label, total, console=Console(stderr=True), transient=True)


def collect[Case](cases: Sequence[Case], run: Callable[[Case], Row], csv_path: Path | None) -> list[Row]:
    """Every row must have the same keys. Each is saved as it comes, so an interrupted run keeps what it measured."""
    check_csv_path(csv_path)
    rows: list[Row] = []
    for case in progress(cases, "Measuring", len(cases)):
        rows.append(run(case))
        if csv_path is not None:
            with csv_path.open("w", newline="", encoding="utf-8") as file:
                writer = csv.DictWriter(file, ["device", *rows[0]])
                writer.writeheader()
                writer.writerows({"device": device_name(), **row} for row in rows)
    return rows


def show(title: str, rows: Sequence[Row], ratios: Sequence[str] = ()) -> None:
    """Prints the columns that hold anything, then the geomean and the worst of each column in `ratios`."""
    names = [name for name in rows[0] if any(row[name] is not None for row in rows)]
    columns = (Column(name.replace("_", " "), justify="left" if name == names[0] else "right") for name in names)
    table = Table(*columns, title=f"{title}, on {device_name()}")
    for row in rows:
        table.add_row(*(_cell(row[name]) for name in names))
    console = Console()
    # Wider than the terminal if need be: a figure that is cut short is worse than a line that wraps.
    console.width = max(console.width, Console(width=1000).measure(table).maximum)
    console.print(table)
    for name in ratios:
        if measured := [(row[name], row[names[0]]) for row in rows if row[name] is not None]:
            worst, case = min(measured)
            mean = statistics.geometric_mean(ratio for ratio, _ in measured)
            console.print(f"{name.replace('_', ' ')}: geomean {mean:.2f}, worst {worst:.2f} ({case})", highlight=False)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"
    return "" if value is None else str(value)
