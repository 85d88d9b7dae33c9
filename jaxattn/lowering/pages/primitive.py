"""The `write_pages` primitive."""

import math
from typing import Any

import jax

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.pages import WritePagesConfig, WriteProblem, rule
from jaxattn.configs.selection import Family, Registry
from jaxattn.lowering.attention.operands import Cache
from jaxattn.lowering.attention.paged import PAGES, ServingOp, for_each_example
from jaxattn.lowering.pages import plain
from jaxattn.lowering.pages.operands import WriteOperands
from jaxattn.lowering.primitive import Call
from jaxattn.lowering.sharding.division import Axes


class WritePages(ServingOp):
    """Its option is the number of channels that share a scale."""

    name = "write_pages"
    registry = Registry([Family(WritePagesConfig, rule, "jaxattn.lowering.pages.launches")])

    def results(self, operands: WriteOperands, call: Call) -> Cache:
        if any(x.shape[: call.batch_rank] != call.batch(operands) for x in jax.tree.leaves(operands.pages)):
            raise ValueError(
                "write_pages cannot write to pages that the examples of a vmap share: "
                "map the pages too, or make one call with x [B, ..., Hkv, D] and slots [B, ...]"
            )
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), operands.pages)

    def problem(self, operands: WriteOperands, call: Call) -> WriteProblem:
        x = operands.x.rows
        rows = math.prod((*call.batch(operands), *x.shape[call.batch_rank : -1]))
        return WriteProblem(rows, x.shape[-1], call.options, x.dtype.itemsize, x.dtype != operands.pages.rows.dtype)

    def axes(self, operands: WriteOperands, call: Call) -> tuple[Any, Any]:
        tokens = operands.slots.ndim - call.batch_rank
        return WriteOperands._make([PAGES, Axes((*[None] * tokens, "heads")), Axes(), PAGES]), PAGES

    def plain(self, operands: WriteOperands, call: Call) -> Cache:
        return for_each_example(lambda one: plain.write(one, call.options), operands, call.batch_rank)

    def kernels(self, operands: WriteOperands, call: Call, config: WritePagesConfig, arch: Architecture) -> Cache:
        return self.launches(config).write(operands, call.batch(operands), self.problem(operands, call), config, arch)


write_op = WritePages()
