"""The process that compiles, checks and times candidates. It may hang or die at any point, and the tuner goes on."""

import os
import sys
import threading
from collections.abc import Sequence
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.selection import Choice, Config
from jaxattn.tools import samples
from jaxattn.tools.bench import sustained
from jaxattn.tools.tuning.jobs import Job

_SECONDS = 0.03
"""Of one turn. The turns follow without a pause, so the chip stays at its power limit."""


class Bench:
    """The methods are the tuner's requests. A config of None is plain JAX.

    Those from `load` to `unload` use the GPU, and come only while this worker has that GPU's turn.
    """

    def start(self) -> None:
        """Once this returns, the process has its device."""
        jax.local_devices()

    def open(self, job: Job, arch: Architecture) -> None:
        self._job, self._arch = replace(job, call=job.op.comparable(job.call)), arch
        self._programs: dict[Config | None, sustained.Loop] = {}
        operands = job.call.structure.unflatten(job.like)
        self._check = samples.checker(operands, jax.tree.leaves(job.op.results(operands, job.call)))
        floating = all(jnp.issubdtype(x.dtype, jnp.floating) for x in job.like)
        self._noise = samples.noise(job.like) if floating or job.op.any_values else None

    def compile(self, config: Config | None) -> None:
        op, call = self._job.op, self._job.call

        def run(*arrays: jax.Array) -> list[jax.Array]:
            return op.run(call.structure.unflatten(arrays), call, Choice(config, "a candidate"), self._arch)

        self._programs[config] = sustained.Loop(run, self._job.like)

    def load(self) -> None:
        operands = self._job.source() if self._job.source else None
        if operands is None and self._noise is None:
            raise ValueError("its lengths, masks or indices could not be recorded; tune it outside shard_map and cond")
        self._operands: Any = operands or self._noise()  # type: ignore[misc]
        self._expected = jax.block_until_ready(self._programs[None](*self._operands))

    def check(self, config: Config) -> str | None:
        return self._check(self._programs[config](*self._operands), self._expected)

    def race(self, configs: Sequence[Config | None], rounds: int) -> list[float]:
        return sustained.race([(self._programs[config], self._operands) for config in configs], rounds, _SECONDS)

    def unload(self) -> None:
        self._operands = self._expected = None


def _die_with_the_tuner() -> None:
    """Its end of standard input closes however it ends, also while the main thread is stuck in a kernel."""
    os.read(0, 1)
    os._exit(1)


def serve(connection: Connection, bench: object, longest_error: int = 300) -> None:
    threading.Thread(target=_die_with_the_tuner, daemon=True).start()
    reply: tuple[str | None, Any]
    while True:
        try:
            method, arguments = connection.recv()
            reply = None, getattr(bench, method)(*arguments)
        except Exception as error:
            reply = f"{type(error).__name__}: {' '.join(str(error).split())[:longest_error]}", None
        connection.send(reply)


if __name__ == "__main__":
    for platform in ("cuda", "rocm"):
        jax.config.update(f"jax_{platform}_visible_devices", sys.argv[2])
    serve(Connection(int(sys.argv[1])), Bench())
