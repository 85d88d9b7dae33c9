"""Turns the rows of a shape file into jobs. Its columns say which op it is for."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jaxattn.tools import sheet, workloads
from jaxattn.tools.sheet import Row, Unsupported
from jaxattn.tools.tuning.jobs import Job, jobs_of, replayed
from jaxattn.tools.workloads.workload import Workload

MAX_SHAPES = 20_000
"""Each takes some milliseconds to trace, and seconds to tune."""

type Columns = Mapping[str, Sequence[str]]
"""Columns to add. Each row is repeated for every combination of their values."""


@dataclass
class Shapes:
    jobs: list[Job] = field(default_factory=list)
    unused_columns: list[str] = field(default_factory=list)
    unsupported: list[str] = field(default_factory=list)
    """For each row that cannot be tuned, its line and the reason."""


def read(path: Path, extra: Columns) -> Shapes:
    names, rows = sheet.read(path, workloads.for_columns, _expected())
    return _shapes(str(path), names, rows, extra)


def parse(text: str, extra: Columns) -> Shapes:
    """One row, written as `m=16,n=4096,k=4096`."""
    place, cells = f"--shape {text}", [cell.partition("=") for cell in text.split(",")]
    if not all(sign for _, sign, _ in cells):
        raise ValueError(f"--shape takes a shape file's columns with their values, as in m=16,n=64,k=64; got {text!r}")
    names, values = [sheet.column_name(name) for name, _, _ in cells], [value.strip().lower() for _, _, value in cells]
    sheet.check_columns(place, names)
    if not workloads.for_columns(names):
        raise ValueError(f"{place}: expected {_expected()}")
    shapes = _shapes(place, names, [Row(place, {n: v for n, v in zip(names, values, strict=True) if v})], extra)
    if shapes.unused_columns:
        raise ValueError(f"{place}: its op has no such column as {shapes.unused_columns[0]}")
    return shapes


def _expected() -> str:
    return "the columns " + ", or ".join(dict.fromkeys(" and ".join(kind.NEEDED) for kind in workloads.kinds()))


def _shapes(source: str, names: list[str], rows: list[Row], extra: Columns) -> Shapes:
    kinds = workloads.for_columns(names)
    known = list(dict.fromkeys(name for kind in kinds for name in (*kind.NEEDED, *kind.OPTIONAL)))
    for name in extra:
        if name in names or name not in known:
            free = ", ".join(column for column in known if column not in names)
            raise ValueError(f"--set can add these columns to {source}: {free}; got {name}")
    extra = {**{name: values for name, values in kinds[0].SWEPT.items() if name not in names}, **extra}
    distinct: dict[tuple[str | None, ...], Row] = {}
    for row in rows:
        distinct.setdefault(tuple(map(row.cells.get, known)), row)
    if (count := len(distinct) * math.prod(map(len, extra.values()))) > MAX_SHAPES:
        raise ValueError(f"{source} makes {count:,} shapes, and the limit for a shape file is {MAX_SHAPES:,}; split it")
    shapes = Shapes(unused_columns=[name for name in names if name and name not in known])
    calls: dict[Workload, Row] = {}
    for own, values in itertools.product(distinct.values(), itertools.product(*extra.values())):
        row = Row(own.place, {**own.cells, **dict(zip(extra, values, strict=True))})
        try:
            calls.setdefault(workloads.of_row(row, kinds), row)
        except Unsupported as reason:
            shapes.unsupported.append(f"{row.place}: {reason}")
    for call, row in calls.items():
        try:
            shapes.jobs += jobs(call)
        except (OverflowError, TypeError, ValueError) as error:
            raise row.error(str(error)) from None
    return shapes


def jobs(call: Workload) -> list[Job]:
    """No array is made until a worker needs it."""
    return [replayed(job, functools.partial(_run, call), ()) for job in jobs_of(call.run, [call.like()])]


def _run(call: Workload) -> Any:
    return call.run(call.sample())
