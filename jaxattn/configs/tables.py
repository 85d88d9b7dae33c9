"""Looks a problem up in the tuned tables: the user's first, and then the one that ships with the package."""

import functools
import json
import os
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxattn.configs import table_file
from jaxattn.configs.architectures import Architecture
from jaxattn.configs.selection import Choice, Config, Registry
from jaxattn.configs.table_file import Entry

SHIPPED = Path(__file__).with_name("tuned")

SMALLEST_TILE = 16
"""Fewer rows than this cost as much."""
LARGE = 4096
"""From here on the chip is full, and the best tiling no longer changes much."""

_warned: set[tuple[Path, str]] = set()


def user_folder() -> Path:
    if folder := os.environ.get("JAXATTN_CONFIG_DIR"):
        return Path(folder).expanduser().absolute()
    return _default_folder()


@functools.cache
def _default_folder() -> Path:
    """Users' tables are here, so it must never move. `platformdirs` differs on macOS, where it follows XDG too."""
    home = os.path.expanduser("~")
    if sys.platform.startswith("win"):
        return Path(os.environ.get("APPDATA", home), "jaxattn")
    if sys.platform == "darwin":
        return Path(home, "Library", "Application Support", "jaxattn")
    return Path(os.environ.get("XDG_CONFIG_HOME", os.path.join(home, ".config")), "jaxattn")


@dataclass(frozen=True)
class Tables:
    """Names the tables as they stand. A change to a file makes a new value, so this can key JAX's caches."""

    folder: Path | None = None
    revision: tuple[int, ...] = ()

    @classmethod
    def current(cls, arch: Architecture) -> "Tables":
        folder = user_folder()
        try:
            status = os.stat(os.path.join(folder, table_file.file_name(arch)))
        except FileNotFoundError:
            return cls(folder)
        except OSError as error:
            if not os.environ.get("JAXATTN_CONFIG_DIR"):  # A service may run with no home of its own.
                return cls()
            raise ValueError(f"JAXATTN_CONFIG_DIR must be a folder that can be read: {error}") from None
        return cls(folder, (status.st_ino, status.st_size, status.st_mtime_ns))

    def choices(self, op: str, registry: Registry, problem: Any, arch: Architecture) -> Iterator[Choice]:
        """What the tables say, most binding first. Where plain JAX won, it comes ahead of the best kernel."""
        wanted = table_file.problem_fields(problem)
        size = wanted.pop(registry.bucketed) if registry.bucketed else None
        for folder, whose, revision in ((self.folder, "your", self.revision), (SHIPPED, "the shipped", ())):
            if folder is None:
                continue
            path = folder / table_file.file_name(arch)
            entries = _index(path, revision, op, registry.bucketed).get(table_file.key(op, wanted), {})
            reasons = {
                tuned: f"{whose} table" + ("" if tuned == size else f", at {registry.bucketed} = {tuned}")
                for tuned in _serving(size, entries)
            }
            for tuned, reason in reasons.items():
                # Part-filled tiles can undo a kernel's lead, so between tuned sizes it must have won on both sides.
                for witness in [tuned] if size in entries else reasons:
                    if entries[witness].get("use") == "xla":
                        yield Choice(None, f"{reasons[witness]}: plain JAX is faster", "tuned")
                entry = entries[tuned]
                if "config" in entry:
                    try:
                        config = stored_config(entry, registry, problem, arch)
                        near = folder == SHIPPED and tuned != size
                        yield Choice(registry.retiled(config, problem, arch) if near else config, reason, "tuned")
                    except (TypeError, ValueError) as error:
                        _warn_once(path, entry, str(error))


@functools.lru_cache(maxsize=64)
def _index(path: Path, revision: tuple[int, ...], op: str, bucketed: str | None) -> dict[str, dict[Any, Entry]]:
    """One op's entries: by their problem apart from the `bucketed` field, and then by that."""
    index: dict[str, dict[Any, Entry]] = {}
    for entry in table_file.read(path)["entries"]:
        if entry.get("op") != op:
            continue
        problem = entry.get("problem")
        if not isinstance(problem, dict) or (bucketed and type(problem.get(bucketed)) is not int):
            _warn_once(path, entry, "its problem is incomplete")
        elif "failure" not in entry:
            rest = {name: value for name, value in problem.items() if name != bucketed}
            index.setdefault(table_file.key(op, rest), {})[problem.get(bucketed)] = entry
    return index


def _serving(size: int | None, entries: dict[Any, Entry]) -> list[Any]:
    """The tuned sizes that may stand for `size`, best first: those within a factor of two, the larger first."""
    if size is None:
        return list(entries)
    larger = [tuned for tuned in entries if size <= tuned <= max(2 * size, SMALLEST_TILE)]
    smaller = [tuned for tuned in entries if tuned < size and (2 * tuned > size or tuned >= LARGE)]
    return sorted(larger) + sorted(smaller, reverse=True)


def stored_config(entry: Entry, registry: Registry, problem: Any, arch: Architecture) -> Config:
    """Raises `TypeError` or `ValueError` if the entry's config does not exist any more, or cannot run the problem."""
    values = dict(entry["config"])
    name = values.pop("kernel", None)
    kinds = {type(config).__name__: type(config) for config in registry.rule_configs(problem, arch)}
    if name not in kinds:
        raise ValueError(f"no kernel named {name!r} can run it")
    config = kinds[name](**values)
    if limit := config.broken_limit(problem, arch):
        raise ValueError(limit)
    return config


def _warn_once(path: Path, entry: Entry, why: str) -> None:
    if (seen := (path, json.dumps(entry))) not in _warned:
        _warned.add(seen)
        which = f"{entry['op']} {json.dumps(entry.get('problem'))}"
        warnings.warn(f"{path}: skipping the entry for {which}, which is no longer legal: {why}", stacklevel=1)
