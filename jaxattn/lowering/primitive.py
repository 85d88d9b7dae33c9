"""Turns an op's description into a JAX primitive: abstract evaluation, batching, partitioning and lowering.

An op's operands are a pytree of arrays that all start with the same number of batch axes. On each of those axes an
operand has the full size, or size 1 if every example shares it. `vmap` adds one more in front and copies nothing.
"""

import contextlib
import functools
import hashlib
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, ClassVar, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.selection import Choice, Config, Registry
from jaxattn.lowering.runtime import target
from jaxattn.lowering.runtime.host import Host
from jaxattn.lowering.runtime.imports import late
from jaxattn.lowering.runtime.launch import launches_in
from jaxattn.lowering.runtime.records import Launch
from jaxattn.lowering.sharding import partition
from jaxattn.lowering.sharding.division import Axes, Division, Signature
from jaxattn.version import VERSION

OPS: dict[Primitive, "Op"] = {}

OBSERVER: ContextVar[Callable[["Op", Sequence[jax.Array], "Call"], None] | None] = ContextVar("observer", default=None)
"""Is shown the operands of every op that runs eagerly. That is how the tuner gets real ones."""


@dataclass(frozen=True)
class Call:
    """Everything about one use of an op, apart from its arrays."""

    structure: Any
    options: Any
    batch_rank: int
    implementation: str | None
    """None, "triton" or "portable"."""
    config: Config | None
    target: target.Target
    mapped_rank: int = 0
    """How many of the batch axes `vmap` added."""

    def __repr__(self) -> str:
        return repr(self.options)

    @property
    def kernels_only(self) -> bool:
        return self.implementation is not None or self.config is not None

    def batch(self, operands: Any) -> tuple[int, ...]:
        return np.broadcast_shapes(*(x.shape[: self.batch_rank] for x in jax.tree.leaves(operands)))


@contextlib.contextmanager
def own_rules() -> Iterator[None]:
    """JAX's strict modes are for the caller's code. Ours broadcasts and promotes at will, and hides keys with -inf."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"), jax.debug_infs(False):
        yield


type Run = Callable[[Any, Call], Any]


class Op(ABC):
    """Subclass this and make one instance. Calling the instance binds its primitive."""

    name: ClassVar[str]
    registry: ClassVar[Registry]
    any_values: ClassVar[bool] = False
    """Whether random numbers make operands as good as any for tuning. Lengths, indices and residuals do not."""

    @abstractmethod
    def results(self, operands: Any, call: Call) -> Any:
        """A pytree of `ShapeDtypeStruct`s, each starting with the batch axes."""

    @abstractmethod
    def problem(self, operands: Any, call: Call) -> Hashable:
        """What selection needs to know."""

    @abstractmethod
    def plain(self, operands: Any, call: Call) -> Any:
        """The results, from plain JAX."""

    @abstractmethod
    def kernels(self, operands: Any, call: Call, config: Any, arch: Architecture) -> Any:
        """The results, from `self.launches(config)` and whatever JAX code goes around those."""

    def launches(self, config: Config) -> ModuleType:
        return late(self.registry.family(config).launches)

    def comparable(self, call: Call) -> Call:
        """A call of the same problem whose backends differ only by rounding. The tuner checks and times that one."""
        return call

    def axes(self, operands: Any, call: Call) -> tuple[Any, Any]:
        """What devices may divide: `Axes` for the operands and for the results. Batch axes they always may."""
        return Axes(), Axes()

    def on_shard(self, operands: Any, call: Call, division: Division, run: Run) -> Any:
        """One device's results. `run` gives those of a call on its operands, with the sums over devices done."""
        return run(operands, call)

    def __init__(self) -> None:
        self.primitive = primitive = Primitive(f"jaxattn_{self.name}")
        primitive.multiple_results = True
        primitive.def_abstract_eval(self._abstract_eval)
        primitive.def_impl(self._eager)
        self._jitted = jax.jit(primitive.bind, static_argnames="call")
        batching.primitive_batchers[primitive] = self._batch
        ad.primitive_jvps[primitive] = self._refuse_derivative
        mlir.register_lowering(primitive, functools.partial(self._lower, "cpu"))
        for platform in ("cuda", "rocm"):
            mlir.register_lowering(primitive, functools.partial(self._lower, platform), platform=platform)
        OPS[primitive] = self

    def __reduce__(self) -> Any:
        return _instance, (type(self),)

    def __call__(
        self, operands: Any, options: Hashable, *, batch_rank: int, implementation: str | None, config: Config | None
    ) -> Any:
        structure = jax.tree.structure(operands)
        call = Call(structure, options, batch_rank, implementation, config, target.current())
        self._refuse_symbolic(jax.tree.leaves(operands))
        if call.kernels_only:
            # Now, so that a bad config fails at the caller's line and not inside the compiler.
            self.choose(operands, call, call.target.likeliest)
        return self.bind(operands, call)

    def bind(self, operands: Any, call: Call) -> Any:
        arrays, structure = jax.tree.flatten(operands)
        return self._like_results(self.primitive.bind(*arrays, call=replace(call, structure=structure)), operands, call)

    @own_rules()
    def unbound[T](self, function: Callable[[Any], T], operands: Any, options: Hashable, *, batch_rank: int) -> T:
        """Runs plain JAX in place of the primitive, and shards the results as the primitive would.

        Over Explicit axes JAX refuses most reshapes and gathers, so XLA partitions them as it does over Auto ones.
        """
        avals = [jax.typeof(x) for x in jax.tree.leaves(operands)]
        mesh = partition.mesh_of(avals)
        if not mesh.explicit_axes:
            return function(operands)
        call = Call(jax.tree.structure(operands), options, batch_rank, None, None, target.Target(()))
        shardings = partition.by_types(self._signature(avals, call), avals).shardings()[1]
        results = self._like_results(shardings, operands, call)
        function = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=results)
        if mesh.manual_axes:  # `shard_map` cannot hand the backward pass a residual whose axes have other types.
            function = jax.checkpoint(function)
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.jit(function)(operands)

    def choose(self, operands: Any, call: Call, arch: Architecture, *, interpreted: bool = False) -> Choice:
        if any(x.size == 0 for x in jax.tree.leaves(operands)):
            return Choice(None, "an operand is empty")
        problem, no_gpu = self.problem(operands, call), interpreted or arch.platform == "cpu"
        portable_only = interpreted or call.implementation == "portable"
        if call.config is None and not getattr(call.options, "invariant", False):  # Tables choose by the batch's size.
            for choice in call.target.tables.choices(self.name, self.registry, problem, arch):
                if choice.config is None:
                    usable = not call.kernels_only
                else:
                    usable = call.kernels_only and choice.config.portable if no_gpu or portable_only else True
                if usable:
                    return choice
        if not call.kernels_only:
            if no_gpu:
                return Choice(None, "there is no GPU")
            if self.registry.prefer_plain and (reason := self.registry.prefer_plain(problem, arch)):
                return Choice(None, reason)
        choice = self.registry.select(problem, arch, call.config, portable_only=portable_only)
        if choice.config is None and call.kernels_only:
            raise ValueError(f'implementation="{call.implementation}" cannot run this call: {choice.reason}')
        return choice

    def plan(self, avals: Sequence[Any], call: Call) -> tuple[Choice, tuple[int, ...], list[Launch]]:
        """What lowering will do on the likeliest architecture: its choice, the first operand's shape and the launches.

        They are those of one shard, as far as types tell the sharding.
        """
        arch, division = call.target.likeliest, partition.by_types(self._signature(avals, call), avals)
        plans = []

        def run(operands: Any, call: Call) -> Any:
            plans.append((self.choose(operands, call, arch), jax.tree.leaves(operands)[0].shape))
            return self._like_results(self.run(operands, call, plans[0][0], arch), operands, call)

        shards = [
            jax.ShapeDtypeStruct(partition.shard_shape(x.shape, spec, division.mesh), x.dtype)
            for x, spec in zip(avals, division.specs, strict=False)
        ]
        with jax.sharding.use_abstract_mesh(partition.NO_MESH):
            shard = functools.partial(self._shard, run, call, division)
            program = jax.make_jaxpr(shard, axis_env=list(division.mesh.shape.items()))(shards)
        return *plans[0], launches_in(program.jaxpr)

    @own_rules()
    def run(self, operands: Any, call: Call, choice: Choice, arch: Architecture) -> list[jax.Array]:
        if choice.config is None:
            return jax.tree.leaves(self.plain(operands, call))
        return jax.tree.leaves(self.kernels(operands, call, choice.config, arch))

    def _like_results(self, leaves: Sequence[Any], operands: Any, call: Call) -> Any:
        return jax.tree.unflatten(jax.tree.structure(self.results(operands, call)), leaves)

    def _signature(self, avals: Sequence[Any], call: Call) -> Signature:
        operands = call.structure.unflatten([jax.ShapeDtypeStruct(x.shape, x.dtype) for x in avals])
        return Signature.of(operands, self.results(operands, call), self.axes(operands, call), call.batch_rank)

    @own_rules()
    def _shard(self, run: Run, call: Call, division: Division, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        def summed(operands: Any, call: Call) -> Any:
            leaves, structure = jax.tree.flatten(run(operands, call))
            return jax.tree.unflatten(structure, division.total(leaves))

        return jax.tree.leaves(self.on_shard(call.structure.unflatten(division.select(arrays)), call, division, summed))

    def _abstract_eval(self, *avals: Any, call: Call) -> list[Any]:
        self._refuse_symbolic(avals)
        results = jax.tree.leaves(self.results(call.structure.unflatten(avals), call))
        shardings = partition.by_types(self._signature(avals, call), avals).shardings()[1]
        # Results vary over the same `shard_map` axes as the operands, which `vary_together` has made to agree.
        return [
            avals[0].update(shape=x.shape, dtype=x.dtype, weak_type=False, sharding=sharding)
            for x, sharding in zip(results, shardings, strict=True)
        ]

    def _eager(self, *arrays: jax.Array, call: Call) -> Any:
        if observe := OBSERVER.get():
            observe(self, arrays, call)
        with jax.disable_jit(False):
            return self._jitted(*arrays, call=call)

    def _batch(self, arrays: Sequence[jax.Array], axes: Sequence[int | None], *, call: Call) -> Any:
        arrays = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(arrays, axes, strict=True)]
        wider = replace(call, batch_rank=call.batch_rank + 1, mapped_rank=call.mapped_rank + 1)
        results = self.primitive.bind(*arrays, call=wider)
        return results, [0] * len(results)

    def _refuse_symbolic(self, arrays: Sequence[Any]) -> None:
        for shape in (x.shape for x in arrays if any(map(jax.export.is_symbolic_dim, x.shape))):
            raise ValueError(
                f"{self.name} chooses its kernels by shape, so it cannot take the symbolic shape {shape}; "
                'export it for each shape, or with implementation="xla"'
            )

    def _refuse_derivative(self, *_: Any, call: Call) -> NoReturn:
        raise TypeError(f'the {self.name} kernels have no second-order derivative; use implementation="xla"')

    def _lower(self, platform: str, ctx: mlir.LoweringRuleContext, *values: Any, call: Call) -> Any:
        def local(operands: Any, call: Call) -> Any:
            arch = call.target.likeliest if platform == "cpu" else call.target.on(platform)
            choice = self.choose(operands, call, arch, interpreted=platform == "cpu")
            if choice.unsupported:
                _warn_of_no_kernel(self.name, choice.reason)
            return self._like_results(self.run(operands, call, choice, arch), operands, call)

        if partition.is_local(ctx):
            return partition.lower_bare(
                lambda *x: jax.tree.leaves(local(call.structure.unflatten(x), call)), ctx, values
            )
        signature = self._signature(ctx.avals_in, call)
        if not partition.needs_partitioner(partition.mesh_of(ctx.avals_in)):
            return partition.lower_mapped(functools.partial(self._shard, self.bind, call), signature, ctx, values)
        run = local
        if platform == "cpu" and call.kernels_only:
            host = Host(ctx.module_context)
            run, values = host.serving(local), host.uncached(ctx, values)
        shard = functools.partial(self._shard, run, call)
        return partition.lower_partitioned(shard, signature, self._fingerprint(call), ctx, values)

    def _fingerprint(self, call: Call) -> str:
        """It reaches the shard's collectives, which only meet if it is the same in every process."""
        fields = vars(call) | {"target": call.target.architectures}  # The tables are known by their files.
        return hashlib.sha256(repr((VERSION, self.name, fields)).encode()).hexdigest()


@functools.cache
def _warn_of_no_kernel(op: str, reason: str) -> None:
    warnings.warn(f'{op} runs as plain JAX: {reason}. Pass implementation="xla" to silence this', stacklevel=1)


def _instance(kind: type[Op]) -> Op:
    return next(op for op in OPS.values() if type(op) is kind)


def varying_axes(arrays: Any) -> frozenset[Any]:
    """The `shard_map` axes over which any of a pytree's arrays varies."""
    return frozenset[Any]().union(*(jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves(arrays)))


def vary_together[T](operands: T) -> T:
    """Inside `shard_map`, marks each operand as varying over every mesh axis that any does.

    Call it outside the op's gradient rule: JAX then sums the gradient of a replicated operand over those axes.
    """
    axes = varying_axes(operands)
    return jax.tree.map(
        lambda x: jax.lax.pcast(x, tuple(missing), to="varying") if (missing := axes - varying_axes(x)) else x, operands
    )


def sum_to(gradient: jax.Array, operand: Any) -> jax.Array:
    """A gradient as JAX wants it: summed over the examples that share the operand, and in its dtype and sharding."""
    like = jax.typeof(operand).to_ct_aval() if isinstance(operand, jax.Array) else operand
    if shared := [axis for axis, size in enumerate(like.shape) if size != gradient.shape[axis]]:
        gradient = gradient.sum(shared, jnp.float32, keepdims=True)
    gradient, sharding = gradient.astype(like.dtype), jax.typeof(gradient).sharding
    spec = like.sharding.spec
    return gradient if spec == sharding.spec else jax.reshard(gradient, sharding.update(spec=spec))
