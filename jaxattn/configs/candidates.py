"""What the tuner tries for a problem."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import chain, zip_longest
from typing import Any

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.selection import Config, Registry


def candidates(registry: Registry, problem: Any, arch: Architecture) -> list[Config]:
    """Legal configs, the rule's own first and then the most promising."""
    chosen = registry.rule_configs(problem, arch)
    if registry.candidates:
        configs = [*chosen[:1], *registry.candidates(problem, arch)]
    else:
        configs = [*chosen, *chain.from_iterable(_neighbours(config, problem, arch) for config in chosen)]
    return list(dict.fromkeys(configs))


def _neighbours(config: Config, problem: Any, arch: Architecture) -> Iterator[Config]:
    """Legal configs that differ in one field. Every field gets a turn before any gets a second."""
    by_field = [
        [
            other
            for new in _near(name, value, arch)
            if not (other := replace(config, **{name: new})).broken_limit(problem, arch)
        ]
        for name, value in asdict(config).items()
    ]
    return filter(None, chain.from_iterable(zip_longest(*by_field)))


def _near(name: str, value: int, arch: Architecture) -> list[Any]:
    if name == "chiplets":
        return [count for count in {1, arch.chiplets} if count != value]
    if isinstance(value, bool):
        return [not value]
    values = (value + 1, value - 1) if name.endswith("stages") or value < 2 else (value * 2, value // 2, value * 3 // 2)
    return [new for new in values if new > 0]
