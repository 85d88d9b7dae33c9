"""Lets the interpreter run inside a program that XLA's partitioner asks for.

That program is lowered in a module of its own while the outer one compiles, and a Python callback that is registered
there crashes the process. So the outer module gets one callback beforehand, which serves every launch by its number.
"""

import functools
import uuid
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxattn.lowering.runtime.imports import late

HOST: ContextVar["Host | None"] = ContextVar("host", default=None)
"""If set, `launch` hands its work to this."""


class Host:
    def __init__(self, outer: mlir.ModuleContext) -> None:
        self._launches: list[Any] = []
        outer.add_host_callback(self._serve)
        self._index = len(outer.host_callbacks) - 1

    def __call__(self, launch: Any, operands: Sequence[Any]) -> list[jax.Array]:
        self._launches.append(launch)
        return list(_call_p.bind(np.int32(len(self._launches) - 1), *operands, launch=launch, index=self._index))

    def serving[**P, T](self, function: Callable[P, T]) -> Callable[P, T]:
        """`function`, with its launches handed to this host."""

        @functools.wraps(function)
        def served(*args: P.args, **kwargs: P.kwargs) -> T:
            token = HOST.set(self)
            try:
                return function(*args, **kwargs)
            finally:
                HOST.reset(token)

        return served

    @staticmethod
    def uncached(ctx: mlir.LoweringRuleContext, values: Sequence[Any]) -> tuple[Any, ...]:
        """The same values, marked so that no cache has this program. A host learns its launches while XLA compiles."""

        def marked(x: jax.Array) -> jax.Array:
            with set_xla_metadata(jaxattn_host=str(uuid.uuid4())):
                return jax.lax.optimization_barrier(x)

        first = ctx.replace(avals_in=ctx.avals_in[:1], avals_out=ctx.avals_in[:1])
        return *mlir.lower_fun(marked, multiple_results=False)(first, values[0]), *values[1:]

    def _serve(self, number: np.ndarray, *operands: Any) -> tuple[np.ndarray, ...]:
        interpreter = late("jaxattn.lowering.runtime.interpreter")
        return tuple(interpreter.run(self._launches[int(number)], *operands))


def _lower(ctx: mlir.LoweringRuleContext, *values: Any, launch: Any, index: int) -> Any:
    return jax.ffi.ffi_lowering("xla_ffi_python_cpu_callback")(ctx, *values, index=np.uint64(index))


_call_p = Primitive("jaxattn_host_launch")
_call_p.multiple_results = True
_call_p.def_abstract_eval(lambda *_, launch, index: [jax.core.ShapedArray(b.shape, b.dtype) for b in launch.results])
mlir.register_lowering(_call_p, _lower)
