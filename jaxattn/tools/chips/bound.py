"""The share of a chip's matrix peak that a loop cannot exceed. It is a bound, and no measurement.

A turn of the loop keeps each of four units busy for so many cycles. At best they all overlap and nothing ever waits,
and then the turn takes as long as the busiest unit does.
"""

import math
import re
from typing import NamedTuple

from jaxattn.tools.chips import isa


class Rates(NamedTuple):
    """AMD's published figures, for one compute unit and one clock cycle."""

    flops: int
    """Of dense 16-bit matrix instructions. Each halving of the operands' bits doubles it."""
    simds: int
    lanes: int
    """Of each SIMD."""
    transcendental_lanes: int
    lds_bytes: float = math.inf
    memory_bytes: float = math.inf
    """Between the unit and its caches."""


RATES = {
    "gfx90a": Rates(1024, 4, 16, 4, 128, 64),
    "gfx942": Rates(2048, 4, 16, 4, 128, 64),
    "gfx950": Rates(4096, 4, 16, 8, 256, 64),
    # Radeon's transcendentals have a pipeline of their own, and take the vector unit only to issue.
    "gfx1100": Rates(512, 2, 32, 32),
    "gfx1201": Rates(1024, 2, 32, 32),
}
_FP32_FLOPS = 256
_TRANSCENDENTAL = re.compile(r"v_(exp|log|rcp|rsq|sqrt|sin|cos)_")


class Cycles(NamedTuple):
    """That a unit is busy while every SIMD takes one wave through one turn."""

    matrix: int
    vector: int
    lds: int
    memory: int

    @property
    def bound(self) -> float:
        return self.matrix / max(self)


def cycles(loop: list[isa.Block], arch: str, wave_size: int) -> Cycles | None:
    """None if it is no loop that multiplies, or the chip's rates are not known."""
    products = isa.instructions(loop, "matrix")
    if not (rates := RATES.get(arch)) or not products or not all(block.loop for block in loop):
        return None
    sure = isa.unavoidable(loop)
    # A matrix instruction is issued as a vector one is, and then runs beside those that follow.
    issued = isa.instructions(sure, "matrix") + isa.instructions(sure, "vector")
    lanes = [rates.transcendental_lanes if _TRANSCENDENTAL.match(x.name) else rates.lanes for x in issued]
    threads = rates.simds * wave_size
    return Cycles(
        round(sum(rates.simds * _flops(x) / _flops_a_cycle(x, rates) for x in products)),
        sum(wave_size // each for each in lanes),
        round(threads * sum(x.width for x in isa.instructions(sure, "lds")) / rates.lds_bytes),
        round(threads * sum(x.width for x in isa.instructions(sure, "global")) / rates.memory_bytes),
    )


def _flops(product: isa.Instruction) -> int:
    return 2 * math.prod(map(int, re.findall(r"_(\d+)x(\d+)x(\d+)", product.name)[0]))


def _flops_a_cycle(product: isa.Instruction, rates: Rates) -> int:
    if "f8f6f4" in product.name:  # `cbsz` and `blgp` name its operands' formats, and those from 2 up are under 8 bits.
        return rates.flops * (4 if len(re.findall(r"(?:cbsz|blgp):[234]", product.operands)) == 2 else 2)
    if re.search(r"fp8|bf8|iu?8", product.name):
        return 2 * rates.flops
    return _FP32_FLOPS if re.search(r"x\d+_?f32$", product.name) else rates.flops
