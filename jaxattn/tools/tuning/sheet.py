"""Reads a CSV file as people save it. Every error names the file and the line."""

import csv
import io
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import charset_normalizer

MAX_BYTES = 2**24

_FLAGS = dict.fromkeys(("true", "yes", "y", "1", "1.0"), True) | dict.fromkeys(("false", "no", "n", "0", "0.0"), False)

_COMMENT = re.compile(r"#(?!(n/a|[a-z/0]+[!?])$)")
"""A spreadsheet's error, such as #N/A or #VALUE!, stands for a value, and its row must not vanish."""


@dataclass(frozen=True)
class Row:
    place: str
    cells: Mapping[str, str]
    """By column name. Both are in lower case, and empty cells are left out."""

    def error(self, message: str) -> ValueError:
        return ValueError(f"{self.place}: {message}")

    def size(self, name: str, default: int | None = None) -> int:
        if name not in self.cells and default is not None:
            return default
        # 4096.0 is a spreadsheet's doing. 4.096 and 4,096 could mean two things.
        digits = re.fullmatch(r"\+?(\d{1,12})(?:[.,]00?)?", text := self.cells.get(name, ""))
        if not digits or not int(digits[1]):
            raise self.error(f"{name} must be a positive whole number, in digits alone, got {text!r}")
        return int(digits[1])

    def flag(self, name: str, default: bool = False) -> bool:
        if (text := self.cells.get(name)) not in (None, *_FLAGS):
            raise self.error(f"{name} must be true or false, got {text!r}")
        return default if text is None else _FLAGS[text]


def column_name(text: str) -> str:
    return re.sub(r"[\s-]+", "_", text.strip().lower())


def read(path: Path, is_header: Callable[[Collection[str]], bool], expected: str) -> tuple[list[str], list[Row]]:
    """The column names, and the rows below them. Empty rows, `#` comments and repeats of the header are left out."""
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"{path} is over {MAX_BYTES >> 20} MiB, the limit for a shape file")
    if (text := charset_normalizer.from_bytes(data).best()) is None:
        raise ValueError(f"{path} is not a text file; save it as CSV")
    lines = io.StringIO(str(text), newline=None).readlines()
    try:
        for start, line in enumerate(lines):
            for delimiter in ",;\t|":
                names = [
                    column_name(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                ]
                if is_header(names) and not line.lstrip().startswith("#"):
                    return names, _rows(path, lines, start, names, delimiter)
    except csv.Error as error:
        raise ValueError(f"{path}, line {start + 1}: {error}") from None
    first = next((number for number, line in enumerate(lines, 1) if line.strip()), 1)
    raise ValueError(f"{path}, line {first}: neither this line nor any below is a header with {expected}")


def _rows(path: Path, lines: list[str], start: int, names: list[str], delimiter: str) -> list[Row]:
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"{path}, line {start + 1}: there are two columns named {twice[0]}")
    reader, rows = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True, strict=True), []
    try:
        for raw in reader:
            cells = [cell.strip().lower() for cell in raw]
            if not any(cells) or _COMMENT.match(cells[0]) or list(map(column_name, cells)) == names:
                continue
            row = Row(
                f"{path}, line {start + 1 + reader.line_num}", {n: c for n, c in zip(names, cells, strict=False) if c}
            )
            if any(cells[len(names) :]):
                raise row.error(f"there are {len(cells)} cells, and the header has {len(names)}")
            if cells[0].rstrip(":") in ("total", "totals", "grand total", "sum"):
                raise row.error("this is a row of totals, not a shape; delete it")
            rows.append(row)
    except csv.Error as error:
        raise ValueError(f"{path}, line {start + 1 + reader.line_num}: {error}") from None
    if not rows:
        raise ValueError(f"{path}, line {start + 1}: there are no rows below this header")
    return rows
