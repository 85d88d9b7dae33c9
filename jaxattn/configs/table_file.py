"""The file of a tuned table: JSON, with one entry on each line.

Every later release must open what this one writes. So fields are only ever added, a problem leaves out the fields that
hold their defaults, and whatever a reader does not understand it keeps as it is.
"""

import json
import os
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, asdict, fields
from pathlib import Path
from typing import Any

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.selection import Config

FORMAT = 1

type Entry = dict[str, Any]


def file_name(arch: Architecture) -> str:
    """Cards of one architecture differ in their units, and so in their best tilings."""
    return f"{arch.name}-{arch.units}.json"


def problem_fields(problem: Any) -> dict[str, Any]:
    values = ((field, getattr(problem, field.name)) for field in fields(problem) if field.metadata.get("keyed", True))
    return {field.name: value for field, value in values if field.default is MISSING or value != field.default}


def config_fields(config: Config) -> dict[str, Any]:
    return {"kernel": type(config).__name__, **asdict(config)}


def key(op: Any, problem: Any) -> str:
    return json.dumps([op, problem], sort_keys=True)


def entry_key(entry: Entry) -> str:
    return key(entry.get("op"), entry.get("problem"))


def read(path: Path) -> dict[str, Any]:
    """The whole table. A file that does not exist is an empty one."""
    try:
        table = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {"format": FORMAT, "setups": {}, "entries": []}
    except ValueError as error:
        raise _damaged(path, str(error)) from None
    if not isinstance(table, dict) or type(table.get("format")) is not int:
        raise _damaged(path, 'it has no "format" number')
    if table["format"] > FORMAT:
        raise ValueError(
            f"the tuned table {path} has format {table['format']}, and this release reads up to {FORMAT}: "
            "upgrade jaxattn, or move the file away"
        )
    if not isinstance(table.get("entries"), list) or not all(isinstance(entry, dict) for entry in table["entries"]):
        raise _damaged(path, '"entries" is not a list of objects')
    if not isinstance(table.setdefault("setups", {}), dict):
        raise _damaged(path, '"setups" is not an object')
    # Another number of units is allowed: that is how a table is lent to a like card.
    if table.get("arch", named := path.stem.rpartition("-")[0]) != named:
        raise ValueError(
            f"the tuned table {path} was measured on {table['arch']!r}, and its name says {named!r}: "
            "give it its own name back, or move it away"
        )
    return table


def _damaged(path: Path, why: str) -> ValueError:
    return ValueError(f"the tuned table {path} is damaged: {why}. Mend it, or move it away and tune again")


def save(path: Path, arch: Architecture, setup: Mapping[str, str], entries: Iterable[Entry]) -> None:
    """Adds `entries`, measured on `setup`, in place of any for the same problems. Other writers lose nothing."""
    from filelock import FileLock

    real = Path(os.path.realpath(path))  # Through any link, so that all who share the file share its lock too.
    with FileLock(real.with_suffix(".lock")):
        table = read(path)
        setups = table["setups"]
        unused = next(name for name in map(str, range(1, len(setups) + 2)) if name not in setups)
        name = next((name for name, known in setups.items() if known == setup), unused)
        setups[name] = dict(setup)
        new = {entry_key(entry): {**entry, "setup": name} for entry in entries}
        kept = [entry for entry in table["entries"] if entry_key(entry) not in new]
        table |= {"arch": arch.name, "units": arch.units, "entries": sorted([*kept, *new.values()], key=_order)}
        # A reader sees the old file or the new one, wherever this is interrupted.
        partial = real.with_suffix(".partial")
        with partial.open("w", encoding="utf-8") as file:
            file.write(_text(table))
            file.flush()
            os.fsync(file.fileno())
        if real.exists():
            shutil.copymode(real, partial)
        partial.replace(real)


def _order(entry: Entry) -> Any:
    """Like problems together, by size."""
    values = list(problem.values()) if isinstance(problem := entry.get("problem"), dict) else []
    sizes = [value for value in values if type(value) is int]
    return str(entry.get("op")), [str(value) for value in values if type(value) is not int], sizes[::-1]


def _text(table: dict[str, Any]) -> str:
    head = json.dumps({name: value for name, value in table.items() if name != "entries"}, indent=1)
    lines = ",\n".join(json.dumps(entry, separators=(",", ":")) for entry in table["entries"])
    return f'{head[:-2]},\n "entries": [\n{lines}\n ]\n}}\n'
