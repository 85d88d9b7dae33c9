"""Turns an op's description into a JAX primitive: abstract evaluation, batching, and lowering for each platform.

An op's operands are a pytree of arrays that all start with the same number of batch axes. On each of those axes an
operand has the full size, or size 1 if every example shares it. `vmap` adds one more in front and copies nothing.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NoReturn

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.selection import Choice, Config, Registry
from jaxattn.lowering import target
from jaxattn.lowering.launch import Launch, launches_in

OPS: dict[Primitive, "Op"] = {}

OBSERVER: ContextVar[Callable[["Op", Sequence[jax.Array], "Call"], None] | None] = ContextVar("observer", default=None)
"""Is shown the operands of every op that runs eagerly. That is how the tuner gets real ones."""


@dataclass(frozen=True)
class Call:
    """Everything about one use of an op, apart from its arrays."""

    structure: Any
    options: Any
    batch_rank: int
    kernels_only: bool
    config: Config | None
    target: target.Target
    mapped_rank: int = 0
    """How many of the batch axes `vmap` added."""

    def __repr__(self) -> str:
        return repr(self.options)

    def batch(self, operands: Any) -> tuple[int, ...]:
        return np.broadcast_shapes(*(x.shape[: self.batch_rank] for x in jax.tree.leaves(operands)))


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
        """The results, from `launch` and whatever JAX code goes around it."""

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
        self, operands: Any, options: Hashable, *, batch_rank: int, kernels_only: bool, config: Config | None
    ) -> Any:
        arrays, structure = jax.tree.flatten(operands)
        call = Call(structure, options, batch_rank, kernels_only or config is not None, config, target.current())
        if call.kernels_only:
            # Now, so that a bad config fails at the caller's line and not inside the compiler.
            self.choose(operands, call, call.target.likeliest)
        results = self.primitive.bind(*arrays, call=call)
        return jax.tree.unflatten(jax.tree.structure(self.results(operands, call)), results)

    def choose(self, operands: Any, call: Call, arch: Architecture, *, interpreted: bool = False) -> Choice:
        if any(x.size == 0 for x in jax.tree.leaves(operands)):
            return Choice(None, "an operand is empty")
        problem, no_gpu = self.problem(operands, call), interpreted or arch.platform == "cpu"
        if call.config is None:
            for choice in call.target.tables.choices(self.name, self.registry, problem, arch):
                if choice.config is None:
                    usable = not call.kernels_only
                else:
                    usable = (call.kernels_only and choice.config.portable) or not no_gpu
                if usable:
                    return choice
        if not call.kernels_only:
            if no_gpu:
                return Choice(None, "there is no GPU")
            if self.registry.prefer_plain and (reason := self.registry.prefer_plain(problem, arch)):
                return Choice(None, reason)
        choice = self.registry.select(problem, arch, call.config, portable_only=interpreted)
        if choice.config is None and call.kernels_only:
            raise ValueError(f'implementation="triton" cannot run this call: {choice.reason}')
        return choice

    def plan(self, avals: Sequence[Any], call: Call) -> tuple[Choice, list[Launch]]:
        """What lowering will do with this call on its likeliest architecture."""
        operands = call.structure.unflatten([jax.ShapeDtypeStruct(x.shape, x.dtype) for x in avals])
        arch = call.target.likeliest
        choice = self.choose(operands, call, arch)
        program = jax.make_jaxpr(functools.partial(self.run, call=call, choice=choice, arch=arch))(operands)
        return choice, launches_in(program.jaxpr)

    def run(self, operands: Any, call: Call, choice: Choice, arch: Architecture) -> list[jax.Array]:
        if choice.config is None:
            return jax.tree.leaves(self.plain(operands, call))
        return jax.tree.leaves(self.kernels(operands, call, choice.config, arch))

    def _abstract_eval(self, *avals: Any, call: Call) -> list[Any]:
        # Results vary over the same `shard_map` axes as the operands, which `vary_together` has made to agree.
        like = avals[0]
        sharding = like.sharding.update(spec=jax.P())
        return [
            like.update(shape=x.shape, dtype=x.dtype, weak_type=False, sharding=sharding)
            for x in jax.tree.leaves(self.results(call.structure.unflatten(avals), call))
        ]

    def _eager(self, *arrays: jax.Array, call: Call) -> Any:
        if observe := OBSERVER.get():
            observe(self, arrays, call)
        with jax.disable_jit(False):
            return self._jitted(*arrays, call=call)

    def _batch(self, arrays: Sequence[jax.Array], axes: Sequence[int | None], *, call: Call) -> Any:
        arrays = [
            x[None] if axis is None else jax.numpy.moveaxis(x, axis, 0) for x, axis in zip(arrays, axes, strict=True)
        ]
        wider = replace(call, batch_rank=call.batch_rank + 1, mapped_rank=call.mapped_rank + 1)
        results = self.primitive.bind(*arrays, call=wider)
        return results, [0] * len(results)

    def _refuse_derivative(self, *_: Any, call: Call) -> NoReturn:
        raise TypeError(f'the {self.name} kernels have no second-order derivative; use implementation="xla"')

    def _lower(self, platform: str, ctx: mlir.LoweringRuleContext, *values: Any, call: Call) -> Any:
        def local(*arrays: jax.Array) -> list[jax.Array]:
            operands = call.structure.unflatten(arrays)
            arch = call.target.likeliest if platform == "cpu" else call.target.on(platform)
            return self.run(operands, call, self.choose(operands, call, arch, interpreted=platform == "cpu"), arch)

        def bare(avals: Sequence[Any]) -> list[Any]:
            return [jax.core.ShapedArray(x.shape, x.dtype) for x in avals]

        ctx = ctx.replace(avals_in=bare(ctx.avals_in), avals_out=bare(ctx.avals_out))
        return mlir.lower_fun(local, multiple_results=True)(ctx, *values)


def _instance(kind: type[Op]) -> Op:
    return next(op for op in OPS.values() if type(op) is kind)


def vary_together[T](operands: T) -> T:
    """Inside `shard_map`, marks each operand as varying over every mesh axis that any does.

    Call it outside the op's gradient rule: JAX then sums the gradient of a replicated operand over those axes.
    The primitives cannot be partitioned, so it also gathers what is sharded over Explicit axes, as XLA does for Auto.
    """

    def gathered(x: jax.Array) -> jax.Array:
        sharding = jax.typeof(x).sharding
        return jax.reshard(x, sharding.update(spec=jax.P())) if any(sharding.spec) else x

    def varying(x: jax.Array) -> frozenset[Any]:
        return frozenset(jax.typeof(x).manual_axis_type.varying)

    operands = jax.tree.map(gathered, operands)
    axes = frozenset[Any]().union(*map(varying, jax.tree.leaves(operands)))
    return jax.tree.map(
        lambda x: jax.lax.pcast(x, tuple(axes - varying(x)), to="varying") if axes - varying(x) else x, operands
    )
