"""The primitive of `linear_cross_entropy`. Its only batch axes are those of `vmap`."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.loss import LossConfig, LossProblem, rule
from jaxattn.configs.selection import Family, Registry
from jaxattn.lowering.loss.chunks import Chunks, vocabulary_size
from jaxattn.lowering.loss.operands import LossOperands, LossOptions, LossResults
from jaxattn.lowering.loss.plain import PlainRows
from jaxattn.lowering.primitive import Call, Op, Run
from jaxattn.lowering.sharding.division import Axes, Division


class Loss(Op):
    """Gives each token's loss, and the gradients that its `LossOptions` ask for."""

    name = "linear_cross_entropy"
    registry = Registry([Family(LossConfig, rule, "jaxattn.lowering.loss.launches")])

    def results(self, operands: LossOperands, call: Call) -> LossResults:
        def like(x: jax.Array, wanted: bool = True) -> Any:
            shape = (*call.batch(operands), *x.shape[call.batch_rank :])
            return jax.ShapeDtypeStruct(shape, jnp.float32) if wanted else None

        w, x, labels, _ = operands
        return LossResults(like(labels), like(w, call.options.w_gradient), like(x, call.options.x_gradient))

    def problem(self, operands: LossOperands, call: Call) -> LossProblem:
        options: LossOptions = call.options
        return LossProblem(
            tokens=math.prod((*call.batch(operands), *operands.labels.shape[call.batch_rank :])),
            width=operands.x.shape[-1],
            vocabulary=operands.w.shape[options.vocabulary_axis],
            dtype=operands.x.dtype.name,
            transpose_w=options.transpose_w,
            softcap=options.softcap is not None,
            x_gradient=options.x_gradient,
            w_gradient=options.w_gradient,
        )

    def axes(self, operands: LossOperands, call: Call) -> tuple[Any, Any]:
        tokens = tuple(f"tokens{axis}" for axis in range(operands.x.ndim - call.batch_rank - 1))
        w = ("vocabulary", None) if call.options.transpose_w else (None, "vocabulary")
        given = LossOperands._make([Axes(w), Axes(tokens), Axes(tokens), Axes(tokens)])
        return given, LossResults(Axes(tokens), Axes(w, summed=tokens), Axes(tokens, summed=("vocabulary",)))

    def on_shard(self, operands: LossOperands, call: Call, division: Division, run: Run) -> LossResults:
        if division.parts("vocabulary") > 1:
            call = replace(call, options=replace(call.options, vocabulary_axes=division.over("vocabulary")))
        return run(operands, call)

    def plain(self, operands: LossOperands, call: Call) -> LossResults:
        rows = PlainRows(call.options, vocabulary_size(operands.w, call.options))
        return Chunks(call.options, call.batch(operands), rows, self.problem(operands, call).chunk)(operands)

    def kernels(self, operands: LossOperands, call: Call, config: LossConfig, arch: Architecture) -> LossResults:
        options, size = call.options, self.problem(operands, call).vocabulary
        rows = self.launches(config).KernelRows(options, vocabulary_size(operands.w, options), size, config, arch)
        return Chunks(options, call.batch(operands), rows, config.chunk, rows.padding, config.round_sums)(operands)


loss_op = Loss()
