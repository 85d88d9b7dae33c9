"""One workload for each op. A module here is found by its `EXAMPLES`, and needs no other registration."""

import functools
import importlib
import pkgutil
from collections.abc import Collection

from jaxattn.tools.sheet import Row
from jaxattn.tools.workloads.workload import Example, Workload


@functools.cache
def examples() -> tuple[Example, ...]:
    """Between them they reach every kernel."""
    names = [module.name for module in pkgutil.iter_modules(__path__) if module.name != "workload"]
    return tuple(example for name in names for example in importlib.import_module(f"{__name__}.{name}").EXAMPLES)


def kinds() -> list[type[Workload]]:
    return list(dict.fromkeys(type(example.typical) for example in examples()))


def named(only: str | None, kind: type[Workload] | None = None) -> list[Example]:
    """Of the examples that the rules decide, those whose name holds `only`."""
    ruled = [x for x in examples() if x.config is None and kind in (None, type(x.typical))]
    if not (chosen := [example for example in ruled if (only or "").lower() in example.name]):
        raise ValueError(f"--only must be part of one of these: {'; '.join(x.name for x in ruled)}; got {only!r}")
    return chosen


def for_columns(names: Collection[str]) -> list[type[Workload]]:
    """The workloads that a header means: of those whose needed columns it has, the ones that need the most."""
    present = set(names)
    fitting = [kind for kind in kinds() if present.issuperset(kind.NEEDED)]
    needed = max((kind.NEEDED for kind in fitting), key=len, default=None)
    return [kind for kind in fitting if needed == kind.NEEDED]


def of_row(row: Row, among: Collection[type[Workload]]) -> Workload:
    return max(among, key=lambda kind: kind.claim(row)).of(row)
