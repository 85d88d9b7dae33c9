"""The shapes that the suites measure. Each suite's list is a shape file, with more columns that name its rows."""

from pathlib import Path
from typing import Any, NamedTuple

from jaxattn.tools import sheet, workloads


class Listed(NamedTuple):
    set: str
    name: str
    call: Any
    """A workload."""


def path(suite: str) -> Path:
    return Path(__file__).with_name(f"{suite}_shapes.csv")


def rows(suite: str) -> list[sheet.Row]:
    return sheet.read(path(suite), workloads.for_columns, "an op's columns")[1]


def cases(suite: str) -> list[Listed]:
    return [
        Listed(row.cells["set"], row.cells["name"], workloads.of_row(row, workloads.for_columns(row.cells)))
        for row in rows(suite)
    ]
