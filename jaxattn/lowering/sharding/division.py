"""Decides how an op's work is divided among devices, from the names of its arrays' axes and how they are sharded."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

type MeshAxes = tuple[Any, ...]
type Spec = tuple[MeshAxes, ...]
"""The mesh axes over which each axis of an array is sharded."""


@dataclass(frozen=True)
class Axes:
    """Names an array's axes after the batch axes. Axes of one name are cut alike, and None is never cut.

    An axis may be shorter than others of its name. Each of its entries then serves a run of theirs: one for all if it
    broadcasts, or a KV head for its query heads.
    """

    names: tuple[str | None, ...] = ()
    summed: tuple[str, ...] = ()
    """For a result: the names over which it is a sum. A batch axis of size 1 is always summed over."""
    grains: Mapping[str, int] = field(default_factory=dict)
    """What a shard's extent along a name must be a multiple of."""
    first: tuple[str, ...] = ()
    """Names that keep their mesh axes, whatever else lies over those."""


@dataclass(frozen=True)
class Signature:
    """The shapes and axes of an op's operands, and then of its results."""

    shapes: tuple[tuple[int, ...], ...]
    axes: tuple[Axes, ...]
    operand_count: int

    @classmethod
    def of(cls, operands: Any, results: Any, names: tuple[Any, Any], batch_rank: int) -> "Signature":
        """`names` has an `Axes` for each array, or for each subtree of arrays, of `(operands, results)`."""
        shapes = tuple(x.shape for x in jax.tree.leaves((operands, results)))
        batch = tuple(f"batch{axis}" for axis in range(batch_rank))

        def in_full(axes: Axes, shape: tuple[int, ...]) -> Axes:
            names = (*batch, *axes.names, *[None] * len(shape))[: len(shape)]
            return replace(axes, names=names, summed=(*batch, *axes.summed))

        axes = tuple(map(in_full, jax.tree.leaves(jax.tree.broadcast(names, (operands, results))), shapes))
        return cls(shapes, axes, len(jax.tree.leaves(operands)))

    def named(self) -> Iterator[tuple[str, int]]:
        """Each named axis, with its size."""
        for axes, shape in zip(self.axes, self.shapes, strict=True):
            yield from ((name, size) for name, size in zip(axes.names, shape, strict=True) if name)

    def size(self, name: str) -> int:
        sizes = [size for other, size in self.named() if other == name]
        return max(sizes, default=1) if all(sizes) else 0

    def grain(self, name: str) -> int:
        return math.lcm(*(axes.grains.get(name, 1) for axes in self.axes))

    def can_cut(self, name: str, parts: int) -> bool:
        return parts == 1 or self.size(name) % (parts * self.grain(name)) == 0

    def meet(self, name: str, other: str) -> bool:
        """Whether some array has both or sums over them, so that one mesh axis cannot cut both."""
        return any({name, other} <= {*axes.names, *axes.summed} for axes in self.axes)

    def sharded_axes(self, specs: Sequence[Spec]) -> list[tuple[str, int, MeshAxes]]:
        """How the arrays lie, from the first: the name, size and mesh axes of each sharded axis."""
        return [
            (name, size, over)
            for axes, shape, spec in zip(self.axes, self.shapes, specs, strict=False)
            for name, size, over in zip(axes.names, shape, spec, strict=True)
            if name and over
        ]


class Division:
    """Keeps each of the `sharded` axes so, as far as earlier ones allow. An array that lies otherwise is resharded."""

    def __init__(
        self, signature: Signature, mesh: jax.sharding.AbstractMesh, sharded: Iterable[tuple[str, int, MeshAxes]]
    ) -> None:
        self.signature, self.mesh = signature, mesh
        self._over: dict[str, MeshAxes] = {}
        self._given: dict[tuple[str, int], MeshAxes] = {}
        first = {name for axes in signature.axes for name in axes.first}
        for name, size, given in sorted(sharded, key=lambda axis: axis[0] not in first):
            self._given.setdefault((name, size), given)
            rivals = (over for other, over in self._over.items() if other != name and signature.meet(name, other))
            taken, granted = set[Any]().union(*rivals), tuple[Any, ...]()
            for axis in given:
                if axis not in taken and signature.can_cut(name, self._count((*granted, axis))):
                    granted += (axis,)
            if granted[: len(self.over(name))] == self.over(name):
                self._over[name] = granted
        self.specs: list[Spec] = [
            tuple(map(self._held, axes.names, shape))
            for axes, shape in zip(signature.axes, signature.shapes, strict=True)
        ]

    def over(self, name: str | None) -> MeshAxes:
        return self._over.get(name or "", ())

    def parts(self, name: str) -> int:
        return self._count(self.over(name))

    def shardings(self) -> tuple[list[jax.NamedSharding], list[jax.NamedSharding]]:
        """Of the operands, and of the results."""
        every = [jax.NamedSharding(self.mesh, jax.P(*(over or None for over in spec))) for spec in self.specs]
        return every[: self.signature.operand_count], every[self.signature.operand_count :]

    def select(self, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        """On a device: from an axis that is too short to shard, the entries that this shard needs."""
        selected = []
        for number, x in enumerate(arrays):
            for axis, entries in self._entries(number):
                x = jnp.take(x, entries, axis, mode="clip")
            selected.append(x)
        return selected

    def total(self, results: Sequence[jax.Array]) -> list[jax.Array]:
        """On a device: adds the other devices' shares to each result that is a sum, in fp32."""
        totals = []
        for number, x in enumerate(results, self.signature.operand_count):
            held = {axis for over in self.specs[number] for axis in over}
            over = [axis for name in self.signature.axes[number].summed for axis in self.over(name) if axis not in held]
            if self._count(tuple(over)) > 1:
                total = x.astype(jnp.float32)
                for axis, entries in self._entries(number):
                    size = self.signature.shapes[number][axis] // self._count(self.specs[number][axis])
                    zeros = jnp.zeros((*total.shape[:axis], size, *total.shape[axis + 1 :]), total.dtype)
                    total = zeros.at[(slice(None),) * axis + (entries,)].add(total)
                x = jax.lax.psum(total, tuple(over)).astype(x.dtype)
            totals.append(x)
        return totals

    def send(self, x: jax.Array, name: str, pairs: Iterable[tuple[int, int]]) -> jax.Array:
        """On a device: `ppermute` between the numbered parts of `name`."""
        over = self.over(name)
        # `ppermute` wants its axes in the mesh's order.
        ordered = tuple(axis for axis in self.mesh.axis_names if axis in over)
        places = np.arange(self.parts(name)).reshape([self.mesh.shape[axis] for axis in ordered])
        place = places.transpose([ordered.index(axis) for axis in over]).ravel().tolist()
        return jax.lax.ppermute(x, ordered, [(place[source], place[target]) for source, target in pairs])

    def _count(self, over: MeshAxes) -> int:
        return math.prod(self.mesh.shape[axis] for axis in over)

    def _held(self, name: str | None, size: int) -> MeshAxes:
        """A short axis that the devices do not divide stays as it lies, as far as that agrees with its name."""
        over = self.over(name)
        if name and size % self._count(over):
            given = self._given.get((name, size), ())
            while over != given[: len(over)] or size % self._count(over):
                over = over[:-1]
        return over

    def _entries(self, number: int) -> Iterator[tuple[int, jax.Array]]:
        """For each axis that a device holds more of than it needs: the entries that it does, in even runs."""
        names, shape = self.signature.axes[number].names, self.signature.shapes[number]
        for axis, (name, size, held) in enumerate(zip(names, shape, self.specs[number], strict=True)):
            rest = self.over(name)[len(held) :]
            if name and self._count(rest) > 1 and (present := size // self._count(held)) > 1:
                needed = present // math.gcd(present, self._count(rest))
                runs = jax.lax.axis_index(rest) * needed + jnp.arange(needed)
                yield axis, runs * present // (needed * self._count(rest))
