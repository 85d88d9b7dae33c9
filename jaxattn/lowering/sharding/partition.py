"""Runs an op's shards on a mesh: through `shard_map` where types tell the sharding, and else XLA's partitioner."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import ArrayMapping, CompoundFactor, SdyShardingRule, custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType

from jaxattn.lowering.sharding.division import Division, Signature, Spec

type Shard = Callable[[Division, Sequence[jax.Array]], list[jax.Array]]
"""One device's program."""

NO_MESH = AbstractMesh((), ())


def mesh_of(avals: Sequence[Any]) -> AbstractMesh:
    """The mesh in the arrays' types, or else the ambient one. It may be empty."""
    return next((x.sharding.mesh for x in avals if not x.sharding.mesh.empty), jax.sharding.get_abstract_mesh())


def _spec(aval: Any) -> Spec:
    parts = aval.sharding.spec.partitions
    return tuple(() if over is None else over if isinstance(over, tuple) else (over,) for over in parts)


def shard_shape(shape: tuple[int, ...], spec: Spec, mesh: AbstractMesh) -> tuple[int, ...]:
    # JAX 0.11's own fails inside `shard_map`.
    return tuple(size // math.prod(mesh.shape[axis] for axis in over) for size, over in zip(shape, spec, strict=True))


def local_shape(x: jax.Array) -> tuple[int, ...]:
    """As far as its type tells."""
    aval = jax.typeof(x)
    return shard_shape(aval.shape, _spec(aval), aval.sharding.mesh)


def by_types(signature: Signature, avals: Sequence[Any]) -> Division:
    """The division over Explicit axes. Earlier operands have their way."""
    return Division(signature, mesh_of(avals), signature.sharded_axes(list(map(_spec, avals))))


def is_local(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether the code that is being lowered is one device's already."""
    context: Any = ctx.module_context.axis_context
    if hasattr(context, "manual_axes"):
        return set(context.manual_axes) == set(context.mesh.axis_names)
    return bool(context.num_devices == 1)


def needs_partitioner(mesh: AbstractMesh) -> bool:
    return mesh.empty or any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)


def may_outnumber(mesh: AbstractMesh, short: int, long: int) -> bool:
    """Whether some mesh axis could shard a `long` array axis and not a `short` one, as with few KV heads."""
    free = (size for axis, size in mesh.shape.items() if axis not in mesh.manual_axes)
    return any(long % size == 0 and short % size for size in free)


def outnumbered(short: jax.Array, long: jax.Array, axis: int) -> bool:
    """Whether devices seem to divide `long` along `axis`, while they surely leave `short` whole there."""
    mesh, few, many = mesh_of([jax.typeof(long)]), short.shape[axis], long.shape[axis]
    kept, shard = (local_shape(x)[axis] for x in (short, long))
    auto = [mesh.shape[name] for name in mesh.auto_axes if mesh.shape[name] > 1]
    if not (kept == few > 1 and many and all(few % size for size in auto)):
        return False
    return any(many % parts == 0 and few % parts for parts in (many // shard, *auto))


def lower_bare(function: Callable[..., Any], ctx: mlir.LoweringRuleContext, values: Sequence[Any]) -> Any:
    """Lowers `function` on arrays whose types say nothing of sharding."""

    def bare(avals: Sequence[Any]) -> list[Any]:
        return [jax.core.ShapedArray(x.shape, x.dtype) for x in avals]

    ctx = ctx.replace(avals_in=bare(ctx.avals_in), avals_out=bare(ctx.avals_out))
    return mlir.lower_fun(function, multiple_results=True)(ctx, *values)


def lower_mapped(shard: Shard, signature: Signature, ctx: mlir.LoweringRuleContext, values: Sequence[Any]) -> Any:
    division = by_types(signature, ctx.avals_in)
    mesh, (operands, results) = division.mesh, division.shardings()

    def mapped(*arrays: jax.Array) -> list[jax.Array]:
        return jax.shard_map(
            lambda arrays: shard(division, arrays),
            mesh=mesh,
            in_specs=([x.spec for x in operands],),
            out_specs=[x.spec for x in results],
            axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
            check_vma=False,
        )(jax.reshard(list(arrays), operands) if mesh.explicit_axes else list(arrays))

    return mlir.lower_fun(mapped, multiple_results=True)(ctx, *values)


def lower_partitioned(
    shard: Shard, signature: Signature, fingerprint: str, ctx: mlir.LoweringRuleContext, values: Sequence[Any]
) -> Any:
    """The partitioner calls back while it compiles, once it has settled how the arrays lie."""
    context: Any = ctx.module_context.axis_context
    if hasattr(context, "manual_axes"):
        mesh = context.mesh.abstract_mesh.update_axis_types(dict.fromkeys(context.manual_axes, AxisType.Manual))
    else:
        mesh = context.abstract_mesh or NO_MESH
        mesh = AbstractMesh((context.num_devices,), ("devices",)) if mesh.empty else mesh
        # `custom_partitioning` insists on devices, only to wrap them into the shardings that it passes on. A primitive
        # that asked JAX for the real ones could no longer be lowered for an abstract mesh.
        stand_ins = tuple(jax.local_devices()[:1]) * context.num_devices
        context = dataclasses.replace(context, device_assignment=stand_ins, abstract_mesh=None)
        ctx = ctx.replace(module_context=ctx.module_context.replace(axis_context=context))
    everything, free = _refined(mesh)

    def partition(_mesh: Any, operands: Any, results: Any) -> Any:
        sharded = signature.sharded_axes([_decoded(x, free) for x in (*operands, *results)])
        division = Division(signature, free, [axis for axis, _ in Counter(sharded).most_common()])

        def program(*arrays: jax.Array) -> list[jax.Array]:
            with jax.sharding.use_abstract_mesh(NO_MESH):
                return shard(division, arrays)

        operands, results = division.shardings()
        return everything, program, results, tuple(operands)

    # Only the shapes of this function's results are used.
    stand_in = custom_partitioning(lambda *_: [jnp.zeros(x.shape, x.dtype) for x in ctx.avals_out])
    stand_in.def_partition(partition, decode_shardings=False, sharding_rule=_rule(signature, mesh))

    def call(*arrays: jax.Array) -> Any:
        # The call itself shows only shapes and an address, which two different ops could share in JAX's cache.
        with set_xla_metadata(jaxattn=fingerprint):
            return stand_in(*arrays)

    return lower_bare(call, ctx, values)


def _refined(given: AbstractMesh) -> tuple[AbstractMesh, AbstractMesh]:
    """A mesh of the same devices with axes of prime size, and its part that is not manual.

    The partitioner may shard an array over a part of one of the user's axes, which has no name in the user's mesh.
    """
    axes = [(prime, name in given.manual_axes) for name, size in given.shape.items() for prime in _primes(size)]

    def mesh(numbers: Sequence[int]) -> AbstractMesh:
        sizes, names = tuple(axes[i][0] for i in numbers), tuple(f"jaxattn{i}" for i in numbers)
        return AbstractMesh(sizes, names, (AxisType.Auto,) * len(sizes))

    return mesh(range(len(axes))), mesh([i for i, (_, is_manual) in enumerate(axes) if not is_manual])


def _primes(n: int) -> list[int]:
    least = next((p for p in range(2, n + 1) if n % p == 0), None)
    return [] if least is None else [least, *_primes(n // least)]


def _decoded(x: jax.ShapeDtypeStruct, mesh: AbstractMesh) -> Spec:
    """How an array lies. This only steers the division: XLA reshards whatever does not match it."""
    # Private: under `shard_map` this sharding spans only some of its devices, which its public methods refuse.
    sharding = x.sharding._to_xla_hlo_sharding(x.ndim)
    if not sharding.is_tiled() or len(sharding.tile_assignment_devices()) != mesh.size:
        return ((),) * x.ndim
    tiles = np.unravel_index(np.argsort(sharding.tile_assignment_devices()), sharding.tile_assignment_dimensions())
    # The device that is one step along a mesh axis from the first.
    neighbours = {axis: math.prod(mesh.axis_sizes[i + 1 :]) for i, axis in enumerate(mesh.axis_names)}
    steps = ({axis: tile[device] for axis, device in neighbours.items() if tile[device]} for tile in tiles[: x.ndim])
    return tuple(tuple(sorted(step, key=step.__getitem__, reverse=True)) for step in steps)


def _rule(signature: Signature, mesh: AbstractMesh) -> SdyShardingRule:
    """Tells the partitioner which axes to shard alike. Query heads, for one, are KV heads times a group."""
    factors: dict[tuple[str | None, int], tuple[str, ...]] = {}
    ratios: dict[str, Any] = {}
    for name in dict(signature.named()):
        shorter, chain = 1, tuple[str, ...]()
        for size in sorted({size for other, size in signature.named() if other == name and size > 1}):
            if signature.grain(name) == 1 and may_outnumber(mesh, size, signature.size(name)):
                # Left as it lies. Sharded over a part of a mesh axis, its gradient would have to be gathered.
                factors[name, size] = (f"{name}_{size}",)
            elif size % shorter == 0 and signature.size(name) % size == 0:
                factors[name, size] = chain = (*chain, f"{name}_{size}")
                if len(chain) > 1:
                    ratios[chain[-1]] = size // shorter
                shorter = size
    whole: list[str] = []

    def factor(name: str | None, size: int) -> Any:
        if chain := factors.get((name, size)):
            return CompoundFactor(*chain) if len(chain) > 1 else chain[0]
        whole.append(f"whole{len(whole)}")
        return whole[-1]

    arrays = [ArrayMapping(*map(factor, a.names, s)) for a, s in zip(signature.axes, signature.shapes, strict=True)]
    count = signature.operand_count
    return SdyShardingRule(
        tuple(arrays[:count]), tuple(arrays[count:]), need_replication_factors=tuple(whole), **ratios
    )
