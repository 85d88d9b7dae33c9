"""Tilings of the RoPE kernels, and the rule that chooses one."""

from dataclasses import dataclass
from typing import NamedTuple

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.selection import Choice, Config, over_shared_memory
from jaxattn.configs.tiles import cdiv, over_registers, power_of_two, powers_of_two, snug, warp_counts
from jaxattn.formats import Format

MAX_HEAD_DIM = 4096
MAX_GATHERED_DIM = 512
"""Triton's gather grows with the square of the axis, and would take minutes to compile."""
MAX_ROWS = 128
MAX_TOKEN_SIZE = 2**24
"""Heads times channels: offsets inside a tile have 32 bits."""


class HeadLayout(NamedTuple):
    """How a head's channels are dealt into a power-of-two number of slots.

    Each `run` of channels is padded to `pitch` slots. That puts every scale's group in an aligned block of slots and,
    where possible, the two channels of every pair `span` slots apart.
    """

    dim: int
    start: int
    """The first channel that turns,"""
    rotary: int
    """and how many do."""
    interleaved: bool
    group: int
    run: int
    pitch: int
    slots: int
    group_slots: int
    span: int
    """0 if pairs lie irregularly, so that the kernel has to gather."""


def head_layout(dim: int, start: int, rotary: int, interleaved: bool, group: int) -> HeadLayout:
    half, run, span = rotary // 2, group, 0
    if interleaved:
        span = int(start % 2 == 0 and (group % 2 == 0 or group in (1, dim)))
    elif start % rotary == 0:
        runs_in_group = group % half == 0 and (group // half).bit_count() == 1
        groups_in_run = half % group == 0 and group.bit_count() == 1
        if group == dim or runs_in_group or groups_in_run:
            run, span = half, power_of_two(half)
    pitch = power_of_two(run)
    slots = power_of_two(cdiv(dim, run)) * pitch
    group_slots = slots if group == dim else group // run * pitch or group
    return HeadLayout(dim, start, rotary, interleaved, group, run, pitch, slots, group_slots, span)


def oversize_head(layout: HeadLayout) -> str | None:
    if layout.dim > MAX_HEAD_DIM:
        return f"the head dimension is {layout.dim}, and the kernels take up to {MAX_HEAD_DIM}"
    if not layout.span and layout.dim > MAX_GATHERED_DIM:
        return f"the head dimension is {layout.dim}, and pairs this irregular allow up to {MAX_GATHERED_DIM}"
    return None


class Tiling(NamedTuple):
    """For q, or for k. A thread block takes `steps` tiles, each of `heads` more heads of the same `tokens` tokens."""

    all_heads: int
    tokens: int
    heads: int
    steps: int
    output: Format | None = None
    """Of its result, if that is quantised."""

    def programs(self, length: int) -> int:
        """For one example."""
        return cdiv(length, self.tokens) * cdiv(self.all_heads, self.steps * self.heads)


@dataclass(frozen=True)
class RopeProblem:
    examples: int
    length: int
    heads: tuple[int, ...]
    """Of q, and of k if there is one."""
    layout: HeadLayout
    itemsize: int
    quantised: bool
    """Whether q is, which is most of the work."""

    @property
    def oversize(self) -> str | None:
        if (size := max(self.heads) * self.layout.dim) > MAX_TOKEN_SIZE:
            return f"a token has {size} elements, and the kernels take up to {MAX_TOKEN_SIZE}"
        return oversize_head(self.layout)


@dataclass(frozen=True)
class RopeConfig(Config):
    """For `rope`, `qk_norm_rope_quant` and their gradients.

    A thread block of `warps` warps takes up to `steps` tiles of `rows` head vectors.
    """

    rows: int
    steps: int
    warps: int

    def tiling(self, all_heads: int, length: int) -> Tiling:
        """Heads fill the steps, which share a token's angles, and then the rows. Tokens fill the rows that are left."""
        total = snug(all_heads, self.rows * self.steps)
        heads = min(total, self.rows) if length == 1 else max(total // self.steps, 1)
        return Tiling(all_heads, self.rows // heads, heads, total // heads)

    def broken_limit(self, problem: RopeProblem, arch: Architecture) -> str | None:
        elements = self.rows * problem.layout.slots
        return (
            problem.oversize
            or self.outside(rows=powers_of_two(1, MAX_ROWS), steps=powers_of_two(1, 16), warps=warp_counts(arch))
            or over_registers(self.steps * elements, self.warps, arch)
            or over_shared_memory(0 if problem.layout.span else 4 * elements, arch)
        )


def rule(problem: RopeProblem, arch: Architecture) -> Choice:
    if problem.oversize:
        return Choice(None, problem.oversize)
    slots = problem.layout.slots
    # Enough for a 16-byte store, unless a gather would pay for each one.
    per_thread = 16 if problem.quantised and problem.layout.span else 8
    warps = min(max(4, slots // (per_thread * arch.wave_size)), 16)
    rows = min(max(per_thread * warps * arch.wave_size // slots, 1), MAX_ROWS)
    tiles = problem.examples * problem.length * sum(problem.heads) // rows
    if tiles < 16 * arch.units:
        return Choice(RopeConfig(rows, 1, warps), "few tokens: one tile a thread block spreads them over the chip")
    steps = 8 // problem.itemsize
    if per_thread == 16 and problem.layout.interleaved and problem.heads[0] >= 2 * steps * rows:
        return Choice(RopeConfig(rows, 2 * steps, warps), "many heads share angles that are loaded one by one")
    return Choice(RopeConfig(rows, steps, warps), "several 16-byte loads in flight for each thread")
