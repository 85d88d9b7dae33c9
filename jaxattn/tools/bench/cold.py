"""Times several programs against each other, with their operands out of the cache."""

import itertools
import statistics
import timeit
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn.lowering.runtime import target
from jaxattn.lowering.runtime.launch import launch
from jaxattn.lowering.runtime.records import Output
from jaxattn.tools.bench import sustained
from jaxattn.tools.bench.sustained import Loop
from jaxattn.tools.bench.timing import on_cuda

ROUNDS = 9
_FLUSH_BYTES = 2**27
"""Over twice the L2 of any NVIDIA chip up to Hopper."""
_LOOP_SECONDS = 0.01


class Program:
    """A function, compiled for the shapes of `like` and for timing.

    On CUDA its time is the sum of its kernels, and elsewhere wall time. On ROCm that is of a `Loop`, since one call
    takes the host longer than it takes the GPU.
    """

    def __init__(self, function: Callable[..., Any], like: Sequence[Any], *, looped: bool | None = None) -> None:
        looped = target.local_gpu() is not None and not on_cuda() if looped is None else looped
        self._compiled: Any = (
            Loop(function, like) if looped else jax.jit(lambda *arguments: function(*arguments)).lower(*like).compile()
        )

    def __call__(self, *arguments: Any) -> Any:
        return self._compiled(*arguments)

    def wall_time(self, arguments: Sequence[Any], rounds: int) -> float:
        """In microseconds."""
        if isinstance(self._compiled, Loop):
            return sustained.race([(self._compiled, arguments)], rounds, _LOOP_SECONDS)[0]
        times = timeit.repeat(lambda: jax.block_until_ready(self(*arguments)), number=1, repeat=rounds)
        return statistics.median(times) * 1e6


def race(calls: Sequence[tuple[Program, Sequence[Any]]], rounds: int = ROUNDS) -> list[float]:
    """The median microseconds of each program on its arguments."""
    if not on_cuda():
        return [program.wall_time(arguments, rounds) for program, arguments in calls]
    from jax.experimental.mosaic.gpu import profiler

    kernels = profiler.Cupti(finalize=False).measure(_Rounds(calls, rounds), aggregate=False)()[1]
    groups = itertools.groupby(kernels, lambda kernel: kernel[0] == "flush_cache")
    times = [1e3 * sum(kernel[1] for kernel in group) for flushes, group in groups if not flushes]
    if len(times) != rounds * len(calls):
        raise RuntimeError(f"the profiler saw {len(times)} calls launch kernels, out of {rounds * len(calls)}")
    return [statistics.median(times[i :: len(calls)]) for i in range(len(calls))]


@jax.jit
def _flush(filler: jax.Array) -> jax.Array:
    from jaxattn.kernels.flush import flush_cache

    arch, (programs, size) = target.current().on("cuda"), filler.shape
    sums = Output((programs,), filler.dtype)
    return launch(flush_cache, programs, arch, {"num_warps": 4}, filler=filler, sums=sums, SIZE=size)[0]


class _Rounds:
    """The programs take turns, so that they share any drift in the clocks. Each starts with a cache full of filler."""

    lower = trace = staticmethod(lambda: None)  # The profiler jits a function that lacks these.

    def __init__(self, calls: Sequence[tuple[Program, Sequence[Any]]], rounds: int) -> None:
        self._filler = jnp.ones((_FLUSH_BYTES // 16384, 4096), jnp.int32)
        self._turns = iter([calls[:1], list(calls) * rounds])  # The profiler's first call is its warm-up.

    def __call__(self) -> None:
        for program, arguments in next(self._turns):
            jax.block_until_ready((_flush(self._filler), program(*arguments)))
