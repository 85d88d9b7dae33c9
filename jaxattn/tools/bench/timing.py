"""Times a jitted function, and the copy that memory-bound ones are measured against."""

import statistics
import time
import timeit
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn.lowering.runtime import target
from jaxattn.tools.samples import noise

RUNS = 11


@dataclass(frozen=True)
class Timing:
    """Milliseconds a call."""

    time: float
    """On CUDA, the median over `RUNS` calls of the summed time of all kernels. Elsewhere, `wall`."""
    wall: float
    """By the host's clock, over calls queued back to back."""


def on_cuda() -> bool:
    gpu = target.local_gpu()
    return gpu is not None and gpu.platform == "cuda"


def untuned() -> dict[str, Any] | None:
    """XLA's options for a reference that is not timed. Autotuning would be most of its cost."""
    return {"xla_gpu_autotune_level": 0} if on_cuda() else None


def device_name() -> str:
    return str(jax.local_devices()[0].device_kind)


def measure(function: Callable[..., Any], *inputs: Sequence[Any], runs: int = RUNS) -> Timing:
    """Times a jitted or compiled `function`. Calls rotate through `inputs`: give several to keep them out of L2."""
    jax.block_until_ready(function(*inputs[0]))
    calls = [inputs[run % len(inputs)] for run in range(1, 1 + max(runs, len(inputs)))]
    start = time.perf_counter()
    for arguments in calls:
        result = function(*arguments)
    jax.block_until_ready(result)
    wall = (time.perf_counter() - start) * 1e3 / len(calls)
    return Timing(statistics.median(_kernel_times(function, calls)) if on_cuda() else wall, wall)


def copy_bandwidth() -> float:
    """GB/s, read plus written, of copying an array far larger than any cache, by the faster of two means."""
    x: Any = noise(jax.ShapeDtypeStruct((2**30 if target.local_gpu() else 2**24,), jnp.bfloat16))()
    copy = jax.jit(jnp.copy)

    def copies() -> None:
        for _ in range(RUNS):
            y = copy(x)
        y.block_until_ready()

    # The driver's copy is not a kernel, so only the host's clock sees it. XLA's own kernel falls far short on an H200.
    seconds = min(min(timeit.repeat(copies, number=1, repeat=3)) / RUNS, measure(jax.jit(jnp.negative), [x]).time / 1e3)
    return 2 * x.nbytes / seconds / 1e9


def _kernel_times(function: Callable[..., Any], calls: list[Sequence[Any]]) -> list[float]:
    from jax.experimental.mosaic.gpu import profiler

    rotation: Any = _Rotation(function, calls)
    return list(profiler.Cupti(finalize=False).measure(rotation, iterations=len(calls))()[1])


class _Rotation:
    """The profiler repeats one call and keeps every result. This one rotates inputs, and lets results go."""

    lower = trace = staticmethod(lambda: None)  # The profiler jits a function that lacks these.

    def __init__(self, function: Callable[..., Any], calls: list[Sequence[Any]]) -> None:
        self._function, self._calls = function, iter([calls[-1], *calls])  # The first call is its warm-up.

    def __call__(self) -> None:
        jax.block_until_ready(self._function(*next(self._calls)))
