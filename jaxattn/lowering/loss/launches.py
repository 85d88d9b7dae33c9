"""The launches of `linear_cross_entropy`."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.loss import LossConfig
from jaxattn.configs.tiles import cdiv
from jaxattn.kernels.loss import Objective, Walk, cross_entropy
from jaxattn.lowering.loss.operands import LossOptions, Statistics
from jaxattn.lowering.runtime.launch import launch
from jaxattn.lowering.runtime.records import Output, Updated


@dataclass(frozen=True)
class KernelRows:
    options: LossOptions
    vocabulary: int
    """Of all shards,"""
    size: int
    """and of this one."""
    config: LossConfig
    arch: Architecture

    @property
    def padding(self) -> int:
        """Rows that do not start on 16 bytes would slow the products as well as the kernel."""
        return -self.size % 64 if self.size % 8 else 0

    def statistics(self, logits: jax.Array, labels: jax.Array) -> Statistics:
        return Statistics(*jnp.split(self._launch(logits, labels, None, None)[0], 4, -1))

    def gradient(
        self, logits: jax.Array, labels: jax.Array, factors: jax.Array, known: Statistics | None
    ) -> tuple[Statistics, jax.Array]:
        results = self._launch(logits, labels, factors, None if known is None else jnp.concatenate(known, -1))
        return known or Statistics(*jnp.split(results[0], 4, -1)), results[-1]

    def _launch(self, logits: jax.Array, labels: jax.Array, factors: Any, known: Any) -> list[jax.Array]:
        (*tokens, pitch), options, loads = logits.shape, self.options, self.config.loads
        threads, vector = self.config.warps * self.arch.wave_size, 16 // logits.dtype.itemsize
        smoothing = options.label_smoothing
        # Unless told how many it may use, ptxas saves registers by issuing the loads one at a time.
        registers = (
            {"maxnreg": min(65536 // threads, 64 if loads <= 4 else 128)} if self.arch.platform == "cuda" else {}
        )
        return launch(
            cross_entropy,
            math.prod(tokens),
            self.arch,
            {"num_warps": self.config.warps, **registers},
            logits=logits if factors is None else Updated(logits),
            labels=labels,
            factors=factors,
            known=known,
            objective=Objective(options.softcap, options.z_loss, 1 - smoothing, smoothing / self.vocabulary or None),
            found=Output((*tokens, 4), jnp.float32) if known is None else None,
            WALK=Walk(self.size, pitch, threads, vector, loads, cdiv(pitch, threads * vector * loads)),
        )
