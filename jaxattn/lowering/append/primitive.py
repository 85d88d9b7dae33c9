"""The `rope_append` primitive."""

import math
from typing import Any

import jax

from jaxattn.configs.append import AppendConfig, AppendProblem, rule
from jaxattn.configs.architectures import Architecture
from jaxattn.configs.rope import head_layout
from jaxattn.configs.selection import Family, Registry
from jaxattn.lowering.append import plain
from jaxattn.lowering.append.operands import AppendOperands, Held, query_like
from jaxattn.lowering.attention.paged import PAGES, ServingOp, for_each_example
from jaxattn.lowering.primitive import Call
from jaxattn.lowering.sharding.division import Axes


class RopeAppend(ServingOp):
    """Gives the queries, and the new `Held`."""

    name = "rope_append"
    registry = Registry([Family(AppendConfig, rule, "jaxattn.lowering.append.launches")])

    def results(self, operands: AppendOperands, call: Call) -> tuple[Any, Held]:
        batch, q = call.batch(operands), query_like(operands)
        held = jax.tree.map(lambda x: jax.ShapeDtypeStruct((*batch, *x.shape[len(batch) :]), x.dtype), operands.held)
        return jax.ShapeDtypeStruct((*batch, *q.shape), q.dtype), held

    def problem(self, operands: AppendOperands, call: Call) -> AppendProblem:
        sequences, length, q_heads, dim = query_like(operands).shape
        pairs = 0 if operands.frequencies is None else operands.frequencies.shape[-1]
        return AppendProblem(
            sequences=math.prod(call.batch(operands)) * sequences,
            length=length,
            q_heads=q_heads,
            kv_heads=operands.held.keys.rows.shape[-2],
            layout=head_layout(dim, 0, 2 * pairs, call.options.interleaved or not pairs, dim),
            itemsize=operands.qkv[0].dtype.itemsize,
            invariant=call.options.invariant,
        )

    def axes(self, operands: AppendOperands, call: Call) -> tuple[Any, Any]:
        """The sequences share their pages, so only heads are divided."""
        q = Axes((None, None, "q_heads"))
        qkv: tuple[Axes, ...] = q, PAGES, PAGES
        if len(operands.qkv) == 1:
            q, qkv = Axes(PAGES.names, grains={"heads": operands.qkv[0].shape[-2] - 2}), (PAGES,)
        held = Held._make([PAGES, PAGES, Axes(), Axes()])
        return AppendOperands._make([qkv, held, *[Axes()] * 5]), (q, held)

    def plain(self, operands: AppendOperands, call: Call) -> Any:
        return for_each_example(lambda one: plain.append(one, call.options), operands, call.batch_rank)

    def kernels(self, operands: AppendOperands, call: Call, config: AppendConfig, arch: Architecture) -> Any:
        problem, batch = self.problem(operands, call), call.batch(operands)
        return self.launches(config).append(operands, call.options, batch, problem, config, arch)


append_op = RopeAppend()
