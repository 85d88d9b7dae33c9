"""The launches of the RoPE kernels. Each fills in `results`, the shapes of what its primitive gives."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn import formats
from jaxattn.configs.architectures import Architecture
from jaxattn.configs.rope import RopeConfig, RopeProblem, Tiling
from jaxattn.kernels.batch import Batched
from jaxattn.kernels.rope import Gradient, Result, Source, Tables, rope_backward, rope_forward
from jaxattn.lowering.quantize.operands import Quantized
from jaxattn.lowering.rope.operands import RopeOperands, RopeOptions
from jaxattn.lowering.runtime.batch import example_table
from jaxattn.lowering.runtime.launch import launch
from jaxattn.lowering.runtime.records import Output


@dataclass(frozen=True)
class RopeLauncher:
    operands: RopeOperands
    options: RopeOptions
    batch: tuple[int, ...]
    problem: RopeProblem
    config: RopeConfig
    arch: Architecture

    def forward(self, results: list[Any]) -> list[Any]:
        outputs = [
            Result(_output(y.values), _output(y.scales)) if isinstance(y, Quantized) else Result(_output(y), None)
            for y in results
        ]
        limit = {"maxnreg": 64} if self._nearly_fits_64_registers() else {}
        written = self._launch(rope_forward, outputs, limit, INVERSE=self.options.inverse)
        return jax.tree.unflatten(jax.tree.structure(results), written)

    def backward(self, results: list[Any]) -> list[Any]:
        outputs = []
        for (x, weight), tiling in zip(results, self._tilings(), strict=True):
            partial_sums = Output((*self.batch, tiling.programs(self.problem.length), x.shape[-1]), jnp.float32)
            outputs.append(Gradient(_output(x), None if weight is None else partial_sums))
        written = jax.tree.unflatten(jax.tree.structure(results), self._launch(rope_backward, outputs, {}))
        return [(x, None if partial_sums is None else partial_sums.sum(-2)) for x, partial_sums in written]

    def _nearly_fits_64_registers(self) -> bool:
        """Left alone, the assembler takes up to 70 for these, which costs an eighth of the threads in flight."""
        layout, config = self.problem.layout, self.config
        per_thread = config.rows * config.steps * layout.slots // (config.warps * self.arch.wave_size)
        regular = layout.slots == layout.dim and layout.span > 1 and not self.problem.quantised
        return self.arch.name == "sm90" and regular and self.problem.itemsize == 2 and per_thread == 32

    def _tilings(self) -> list[Tiling]:
        return [
            self.config.tiling(heads, self.problem.length)._replace(output=formats.of(scheme.dtype) if scheme else None)
            for heads, scheme in zip(self.problem.heads, self.options.schemes, strict=True)
        ]

    def _launch(self, kernel: Any, outputs: list[Any], limit: dict[str, int], **extra: Any) -> list[jax.Array]:
        problem, tilings, (streams, angles) = self.problem, self._tilings(), self.operands
        programs = [problem.examples * tiling.programs(problem.length) for tiling in tilings]
        cos, sin, positions = jax.tree.map(self._batched, tuple(angles))
        return launch(
            kernel,
            sum(programs),
            self.arch,
            {"num_warps": self.config.warps, **limit},
            **_q_and_k([Source(*jax.tree.map(self._batched, stream)) for stream in streams], "q", "k"),
            angles=Tables(cos, sin, angles.cos.shape[-2], positions),
            length=problem.length,
            eps=self.options.eps,
            q_programs=programs[0],
            **_q_and_k(outputs, "q_out", "k_out"),
            HEAD=problem.layout,
            **_q_and_k(tilings, "Q", "K"),
            **extra,
        )

    def _batched(self, x: jax.Array) -> Batched:
        if math.prod(x.shape[: len(self.batch)]) == 1:
            return Batched(x, 0, None)
        return Batched(x, 1, example_table(x.shape, self.batch))


def _output(like: Any) -> Output:
    return Output(like.shape, like.dtype)


def _q_and_k(items: list[Any], q: str, k: str) -> dict[str, Any]:
    return {q: items[0], k: items[1] if len(items) > 1 else None}
