"""Wall time of calls that run back to back, as in a model, so that gaps, memsets and power limits count."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn.lowering.runtime import target
from jaxattn.tools.samples import size_in_bytes

SECONDS = 0.2
ROUNDS = 3
_ROTATED_BYTES = 2**29
"""Twice the largest cache of any chip."""
_MAX_COPIES = 16
_TURNS = 8


class Loop:
    """A function, compiled to pass several times over copies of its operands, which push each other out of the cache.

    One launch from the host then keeps the GPU busy for longer than the next launch takes.
    """

    def __init__(self, function: Callable[..., Any], like: Sequence[Any]) -> None:
        copies = min(math.ceil(_ROTATED_BYTES / max(size_in_bytes(like), 1)), _MAX_COPIES)
        self._copies, self._turns = (copies, _TURNS) if target.local_gpu() else (1, 1)
        call = jax.jit(lambda *arguments: function(*arguments))

        def loop(copies: list[Any]) -> Any:
            def turn(number: jax.Array, _: list[Any]) -> list[Any]:
                # The barriers hide that every turn does the same, and keep XLA from fusing one call with the next.
                results, last = [], number
                for arguments in copies:
                    hidden, last = jax.lax.optimization_barrier((arguments, last))
                    results.append(last)
                    last = call(*hidden)
                return [*results[1:], last]

            blank = jax.tree.map(lambda x: jax.lax.empty(x.shape, x.dtype), jax.eval_shape(call, *like))
            return jax.lax.fori_loop(0, self._turns, turn, [blank] * len(copies))

        self._compiled = jax.jit(loop).lower([tuple(like)] * self._copies).compile()

    def __call__(self, *arguments: Any) -> Any:
        return self._compiled([arguments] * self._copies)[0]

    def copies(self, arguments: Sequence[Any]) -> list[Any]:
        return [tuple(arguments), *(jax.tree.map(jnp.copy, tuple(arguments)) for _ in range(self._copies - 1))]

    def timer(self, copies: list[Any]) -> Callable[[float], float]:
        """From the least seconds to run for, to the microseconds of a call."""
        jax.block_until_ready(self._compiled(copies))

        def run(seconds: float) -> float:
            start, launches, running = time.perf_counter(), 1, self._compiled(copies)
            while time.perf_counter() - start < seconds:
                queued = self._compiled(copies)
                jax.block_until_ready(running)
                launches, running = launches + 1, queued
            jax.block_until_ready(running)
            return (time.perf_counter() - start) * 1e6 / (launches * self._turns * self._copies)

        return run


def race(calls: Sequence[tuple[Loop, Sequence[Any]]], rounds: int = ROUNDS, seconds: float = SECONDS) -> list[float]:
    """The median microseconds of each loop's function. They take turns, so that they share any drift in the clocks."""
    distinct = {id(arguments): (loop, arguments) for loop, arguments in calls}
    copies = {key: loop.copies(arguments) for key, (loop, arguments) in distinct.items()}
    timers = [loop.timer(copies[id(arguments)]) for loop, arguments in calls]
    times = [[timer(seconds if target.local_gpu() else 0) for timer in timers] for _ in range(rounds)]
    return [statistics.median(each) for each in zip(*times, strict=True)]
