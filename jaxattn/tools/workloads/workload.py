"""What the tools know about an op. A subclass describes the op, and an instance is one call of it."""

import functools
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxattn.tools import samples
from jaxattn.tools.sheet import Row

type Arrays = dict[str, Any]
type Forward = Callable[[Arrays], Any]


@dataclass(frozen=True)
class Input:
    """An array that is not made until it is drawn, so that listing or compiling a call takes no memory."""

    shape: tuple[int, ...]
    dtype: Any
    values: Callable[[], Any] | None = None
    """None stands for standard normal numbers."""


class Peer(NamedTuple):
    """Another way to the same result."""

    name: str
    forward: Forward
    operands: Callable[[Arrays, Arrays], Arrays] = lambda drawn, prepared: drawn
    """What it takes, from the inputs as they were drawn and as our op gets them."""


@dataclass(frozen=True)
class Workload(ABC):
    NAME: ClassVar[str]
    NEEDED: ClassVar[tuple[str, ...]]
    """The columns that make a shape file this op's,"""
    OPTIONAL: ClassVar[tuple[str, ...]]
    """and the others that `of` reads."""
    SWEPT: ClassVar[Mapping[str, Sequence[str]]] = {}
    """If a file lacks one of these columns, each row is repeated for its values."""
    AXES: ClassVar[tuple[str, ...]]
    """The fields that are sizes of axes. The first counts examples or tokens, and an export can leave it symbolic."""
    DIVIDED: ClassVar[str | None] = None
    """One that devices can divide, if they cannot divide the first."""
    DIFFERENTIABLE: ClassVar[tuple[str, ...]] = ()
    """The inputs that have gradients."""

    grad: bool = field(default=False, kw_only=True)

    @classmethod
    @abstractmethod
    def of(cls, row: Row) -> Self:
        """The call that a row of a shape file stands for."""

    @classmethod
    def claim(cls, row: Row) -> int:
        """Among workloads with the same columns, a row goes to the highest claim."""
        return 0

    @abstractmethod
    def inputs(self) -> dict[str, Input]: ...

    def prepare(self, x: Arrays) -> Arrays:
        """Puts drawn inputs in the op's own format, such as pages or FP8. It is never timed."""
        return x

    @abstractmethod
    def forward(self, x: Arrays, **how: Any) -> Any:
        """Calls the op on prepared inputs. `how` is `implementation` and `config`."""

    def cotangent(self, x: Arrays, out: Any) -> Any:
        return out

    def peer(self) -> Peer:
        return Peer("jnp", functools.partial(self.forward, implementation="xla"), lambda drawn, prepared: prepared)

    @property
    def rounds_to_fp8_inside(self) -> bool:
        """Whether it does so between products. Two right answers then differ, where a value lay near a boundary."""
        return False

    def flops(self) -> float | None:
        """Of `run`, if the op multiplies matrices."""
        return None

    def bytes_moved(self) -> int:
        """By `run`, at the least."""
        like = self.like()
        return samples.size_in_bytes([like, jax.eval_shape(self.run, like)])

    def run(self, x: Arrays, **how: Any) -> Arrays:
        return self.step(functools.partial(self.forward, **how), x)

    def step(self, forward: Forward, x: Arrays) -> Arrays:
        """The result as `"out"`, and with `grad` each gradient under its input's name."""
        if not self.grad:
            return {"out": forward(x)}
        out, pull = jax.vjp(lambda y: forward(x | y), {name: x[name] for name in self.DIFFERENTIABLE if name in x})
        return {"out": out, **pull(self.cotangent(x, out))[0]}

    def draw(self) -> Arrays:
        """The same arrays each time. So are inputs of one name and shape in different workloads."""
        return {
            name: jnp.asarray(x.values(), x.dtype)
            if x.values
            else samples.normal(zlib.crc32(name.encode()) >> 1, x.shape, x.dtype)
            for name, x in self.inputs().items()
        }

    def sample(self) -> Arrays:
        """Inputs for `run`."""
        return dict(jax.jit(self.prepare)(self.draw()))

    def drawn_like(self) -> Arrays:
        return {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in self.inputs().items()}

    def like(self) -> Arrays:
        """The shapes of `sample`, for the architecture in force."""
        return dict(jax.eval_shape(self.prepare, self.drawn_like()))


class Example(NamedTuple):
    """The tests put a workload's first through every transform, so it should combine many options, but no dropout."""

    name: str
    typical: Workload
    """With sizes as in a real model,"""
    small: Workload
    """and with ragged ones that the interpreter gets through quickly."""
    config: Any = None
    """For a kernel that some chips' rules never choose."""

    @classmethod
    def of(
        cls,
        name: str,
        kind: Callable[..., Workload],
        typical: Sequence[Any],
        small: Sequence[Any],
        config: Any = None,
        **options: Any,
    ) -> Self:
        """From two sets of sizes, and the options that they share."""
        return cls(name, kind(*typical, **options), kind(*small, **options), config)
