"""Reads a CSV file as people save it. Every error names the file and the line."""

import collections
import csv
import io
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import charset_normalizer

MAX_BYTES = 2**24
MAX_LINES = 100_000
MAX_COLUMNS = 16_384
"""As many as a spreadsheet has."""

FP8 = "fp8"
"""Stands for the device's own FP8 type."""

_YES, _NO = ("true", "yes", "y", "on"), ("false", "no", "n", "off", "none")
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "float": "float32"}

_COMMENT = re.compile(r"```|#(?!(n/a|[a-z/0]+[!?])$)")
"""Or a Markdown fence. A spreadsheet's error, such as #N/A, stands for a value, and its row must not vanish."""


class Unsupported(Exception):
    """The row is well formed, but asks for what no op here does. The other rows are still tuned."""


def _whole(text: str) -> int | None:
    """4096.0 is a spreadsheet's doing, and 4.096e+03 NumPy's. 4.096 and 4,096 could mean two things."""
    if digits := re.fullmatch(r"\+?(\d{1,12})(?:[.,]00?)?", text):
        return int(digits[1])
    if parts := re.fullmatch(r"\+?\d(?:\.(\d{1,30}))?e\+?(\d\d?)", text):
        rounded = parts[1] is not None and len(parts[1]) < int(parts[2])  # A spreadsheet shows 129280 as 1.29e+05.
        if not rounded and (value := Decimal(text)) == int(value) and value < 10**12:
            return int(value)
    return None


@dataclass(frozen=True)
class Row:
    place: str
    cells: Mapping[str, str]
    """By column name. Both are in lower case, and empty cells are left out."""

    def error(self, message: str) -> ValueError:
        return ValueError(f"{self.place}: {message}")

    def size(self, name: str, default: int | None = None, *, least: int = 1) -> int:
        if name not in self.cells and default is not None:
            return default
        if (value := _whole(text := self.cells.get(name, ""))) is None or value < least:
            kind = "a positive whole number" if least else "a whole number from 0 up"
            raise self.error(f"{name} must be {kind}, in digits alone, got {text!r}")
        return value

    def number(self, name: str) -> float | None:
        if (text := self.cells.get(name)) is not None and not re.fullmatch(r"\+?(\d+\.?\d*|\.\d+)(e[+-]?\d\d?)?", text):
            raise self.error(f"{name} must be a positive number, as in {name}=0.5, got {text!r}")
        return None if text is None else float(text)

    def span(self, name: str, *, least: int = 1, single: bool = True) -> tuple[int, int] | None:
        """A range such as `64..512`. If `single`, one number is a range too."""
        if (text := self.cells.get(name)) is None:
            return None
        first, dots, last = text.partition("..")
        low, high = _whole(first), _whole(first if single and not dots else last)
        if low is None or high is None or not least <= low <= high:
            raise self.error(f"{name} must be a rising range from {least} or more, as in {name}=64..512, got {text!r}")
        return low, high

    def flag(self, name: str, default: bool = False) -> bool:
        if (text := self.cells.get(name)) is None:
            return default
        if text not in (*_YES, *_NO, "") and _whole(text) not in (0, 1):
            raise self.error(f"{name} must be true or false, got {text!r}")
        return self.text(name) is not None

    def text(self, name: str) -> str | None:
        """None also for a cell that says no, such as `none`, `false` or `0`."""
        text = self.cells.get(name)
        return None if text is None or text in _NO or _whole(text) == 0 else text

    def one_of(self, name: str, allowed: Collection[str]) -> str | None:
        if (text := self.text(name)) not in (None, *allowed):
            raise self.error(f"{name} must be one of {', '.join(allowed)}, got {text!r}")
        return text

    def dtype(self, name: str, *, fp8: bool = False) -> str:
        """The default is bfloat16. If `fp8` allows them, all FP8 types are `FP8`."""
        text = self.cells.get(name, "bfloat16").rpartition(".")[2]  # torch.bfloat16
        if fp8 and re.fullmatch(r"fp8|float8_e4m3\w*", text):
            return FP8
        if re.fullmatch(r"u?i(nt)?[48]|fp4\w*|float4\w*|float8_e5m2\w*", text):
            raise Unsupported(f"there are no {text} kernels")
        if text not in (*_DTYPES, *_DTYPES.values()):
            allowed = "bfloat16, float16, float32 or fp8" if fp8 else "bfloat16, float16 or float32"
            raise self.error(f"{name} must be {allowed}, got {self.cells[name]!r}")
        return _DTYPES.get(text, text)

    def words(self, name: str, off_at_zero: Collection[str]) -> "Row":
        """A cell such as `window=7 sinks`, as a row. A bare word holds "", and one that is turned off is left out."""
        pairs = [word.partition("=") for word in re.sub(r"\s*=\s*", "=", self.cells.get(name, "")).split()]
        if twice := _repeated([word for word, _, _ in pairs]):
            raise self.error(f"the option {twice} is given twice")
        if unfinished := [word for word, sign, value in pairs if sign and not value]:
            raise self.error(f"the option {unfinished[0]} has no value after its =")
        on = {w: v for w, _, v in pairs if v not in _NO and not (w in off_at_zero and _whole(v) == 0)}
        return Row(self.place, on)


def column_name(text: str) -> str:
    return re.sub(r"[\s-]+", "_", text.strip().lower())


def check_columns(place: str, names: Sequence[str]) -> None:
    if twice := _repeated(names):
        raise ValueError(f"{place}: there are two columns named {twice}")


def _repeated(names: Sequence[str]) -> str | None:
    return next((name for name, count in collections.Counter(names).items() if name and count > 1), None)


def read(path: Path, is_header: Callable[[Collection[str]], object], expected: str) -> tuple[list[str], list[Row]]:
    """The column names, and the rows below them. Empty rows, `#` comments and repeats of the header are left out."""
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"{path} is over {MAX_BYTES >> 20} MiB, the limit for a shape file")
    if (text := charset_normalizer.from_bytes(data).best()) is None:
        raise ValueError(f"{path} is not a text file; save it as CSV")
    if len(lines := io.StringIO(str(text), newline=None).readlines()) > MAX_LINES:
        raise ValueError(f"{path} has {len(lines):,} lines, and the limit for a shape file is {MAX_LINES:,}")
    for start, names, delimiter in _possible_headers(path, lines):
        if is_header(names):
            return names, _rows(path, lines, start, names, delimiter)
    first = next((number for number, line in enumerate(lines, 1) if line.strip()), 1)
    raise ValueError(f"{path}, line {first}: neither this line nor any below is a header with {expected}")


def _possible_headers(path: Path, lines: list[str]) -> Iterator[tuple[int, list[str], str]]:
    """Comments come last: NumPy writes its header as one, but people also comment out an old header."""
    for start, line in sorted(enumerate(lines), key=lambda pair: pair[1].lstrip().startswith("#")):
        for delimiter in filter(line.__contains__, ",;\t|"):
            try:
                cells = next(csv.reader([line.lstrip("# ")], delimiter=delimiter, skipinitialspace=True))
            except csv.Error as error:
                raise ValueError(f"{path}, line {start + 1}: {error}") from None
            if len(cells) > MAX_COLUMNS:
                raise ValueError(
                    f"{path}, line {start + 1}: there are {len(cells):,} columns, and the limit is {MAX_COLUMNS:,}"
                )
            yield start, list(map(column_name, cells)), delimiter


def _rows(path: Path, lines: list[str], start: int, names: list[str], delimiter: str) -> list[Row]:
    check_columns(f"{path}, line {start + 1}", names)
    reader, rows = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True, strict=True), []
    try:
        for raw in reader:
            cells = [cell.strip().lower() for cell in raw]
            if not any(cells) or _COMMENT.match(cells[0]):
                continue
            if len(cells) >= len(names) and all(column_name(c) == n for n, c in zip(names, cells, strict=False)):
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
