"""Chooses a config for a problem on an architecture. A rule is a pure function of those two records."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Literal, Self

from jaxattn.configs.architectures import KIB, Architecture


@dataclass(frozen=True)
class Config(ABC):
    """A kernel and its tiling. The type names the kernel."""

    portable: ClassVar[bool] = True
    """Whether the kernel is plain Triton, which every architecture and the interpreter can run."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if type(value) is not field.type:
                expected = getattr(field.type, "__name__", field.type)
                raise TypeError(f"config: {type(self).__name__}.{field.name} must be {expected}, got {value!r}")

    @abstractmethod
    def broken_limit(self, problem: Any, arch: Architecture) -> str | None:
        """The first limit that this config breaks, in words, or None if it is legal."""

    def improved(self, problem: Any, arch: Architecture, *changes: dict[str, Any]) -> Self:
        """With each of the changes, in order, that leaves it legal."""
        config = self
        for change in changes:
            if not replace(config, **change).broken_limit(problem, arch):
                config = replace(config, **change)
        return config

    def outside(self, **allowed: tuple[int, ...] | range) -> str | None:
        """The first of the named fields that holds none of its `allowed` values, as a broken limit."""
        for name, values in allowed.items():
            if getattr(self, name) not in values:
                expected = f"from {values[0]} to {values[-1]}" if isinstance(values, range) else f"one of {values}"
                return f"{name} must be {expected}, got {getattr(self, name)}"
        return None


def over_shared_memory(needed: int, arch: Architecture) -> str | None:
    if needed <= arch.shared_memory:
        return None
    return f"it needs {needed / KIB:.1f} KiB of shared memory, and {arch.name} has {arch.shared_memory // KIB} KiB"


@dataclass(frozen=True)
class Choice:
    config: Config | None
    """None stands for plain JAX."""
    reason: str
    source: Literal["tuned", "rule", "forced"] = "rule"
    unsupported: bool = False
    """Whether plain JAX runs only because no kernel can."""


type Rule = Callable[[Any, Architecture], Choice]


@dataclass(frozen=True)
class Family:
    """A kernel family: all that dispatch, the tuner and lowering know of it."""

    config: type[Config]
    rule: Rule
    """It may decline a problem with a `Choice` of no config, whose reason `explain` shows."""
    launches: str
    """The module that turns a config into launches. It needs Triton, so it is imported when it is first used."""
    eligible: Callable[[Any, Architecture], bool] = lambda problem, arch: True
    """Whether to ask its rule at all."""


@dataclass(frozen=True)
class Registry:
    """One op's kernel families, the fastest first. The last is portable, and eligible everywhere."""

    families: Sequence[Family]
    prefer_plain: Callable[[Any, Architecture], str | None] | None = None
    """Why plain JAX is likely to beat the rule's kernel, if it is."""
    candidates: Callable[[Any, Architecture], Sequence[Config]] | None = None
    """What the tuner should try, the most promising first. The default is to vary what the rules choose."""
    bucketed: str | None = None
    """A field of the problem whose tuned values also serve the values near them."""
    retiled: Callable[[Config, Any, Architecture], Config] = lambda config, problem, arch: config
    """What to run at such a value, given the shipped table's config for its neighbour."""

    def family(self, config: Config) -> Family:
        return next(family for family in self.families if isinstance(config, family.config))

    @property
    def configs(self) -> tuple[type[Config], ...]:
        return tuple(family.config for family in self.families)

    def select(
        self, problem: Any, arch: Architecture, forced: Config | None = None, *, portable_only: bool = False
    ) -> Choice:
        if forced is not None:
            limit = forced.broken_limit(problem, arch)
            if portable_only and not forced.portable:
                limit = limit or 'only the portable kernels run under the interpreter or implementation="portable"'
            if limit:
                raise ValueError(f"config: {forced} cannot run this call: {limit}")
            return Choice(forced, "the caller's config", "forced")
        declined: list[str] = []
        for choice in self._choices(problem, arch, portable_only):
            if choice.config:
                return replace(choice, reason="; ".join([*declined, choice.reason]))
            declined.append(choice.reason)
        return Choice(None, declined[-1], unsupported=True)

    def rule_configs(self, problem: Any, arch: Architecture) -> list[Config]:
        """One config for each family that can run the problem, the fastest first."""
        return [choice.config for choice in self._choices(problem, arch, False) if choice.config]

    def _choices(self, problem: Any, arch: Architecture, portable_only: bool) -> Iterator[Choice]:
        for family in self.families:
            if (family.config.portable or not portable_only) and family.eligible(problem, arch):
                yield family.rule(problem, arch)


def on_sm90(problem: Any, arch: Architecture) -> bool:
    return arch.name == "sm90"
