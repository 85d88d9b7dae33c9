"""Configs and rules for the portable attention kernels."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.attention import amd
from jaxattn.configs.attention.problem import MAX_SPLITS, AttentionProblem
from jaxattn.configs.selection import Choice, Config, over_shared_memory
from jaxattn.configs.tiles import Loop, amd_switches, cdiv, warp_counts

BLOCKS = (16, 32, 64, 128, 256)
STAGES = range(1, 6)
SPLITS = range(1, MAX_SPLITS + 1)
RELOADED_BYTES = 128
"""Of each row, at a time."""


@dataclass(frozen=True)
class PortableAttention(Config):
    """The portable forward kernel."""

    block_q: int = 64
    block_k: int = 64
    warps: int = 4
    stages: int = 2
    splits: int = 1
    """Cuts each query tile's keys into so many parts, to be merged afterwards."""
    waves_per_eu: int = 0
    """AMD only: the occupancy that the compiler should leave registers for. 0 leaves it free."""
    chiplets: int = 1
    """Numbers the programs so that those of one head share the cache of one of so many chiplets."""
    paired: bool = False
    """A program takes a light tile and a heavy one, which evens out causal work."""
    reverse: bool = False
    """Walks the keys from the diagonal down."""
    buffer_loads: bool = False
    """AMD only: reads and writes arrays under 2 GiB with 32-bit offsets."""
    matrix_side: int = 16
    """AMD only: the rows and columns of a matrix instruction. The Instinct chips with waves of 64 also have 32."""
    reload: bool = False
    """Loads the tile's own rows again at every step, a few channels at a time, where registers cannot hold them."""

    @property
    def loop(self) -> Loop:
        return Loop(self.block_q, self.block_k, self.warps, self.stages)

    def fp8_operands(self, problem: AttentionProblem, arch: Architecture) -> str:
        """Those of q, k and v that are multiplied in FP8. Any other FP8 operand is widened first."""
        return "qk" if problem.fp8 == arch.fp8 else ""

    def broken_limit(self, problem: AttentionProblem, arch: Architecture) -> str | None:
        return (
            problem.too_large()
            or self.outside(block_q=BLOCKS, block_k=BLOCKS, warps=_warps(arch), stages=STAGES, splits=SPLITS)
            or self.outside(matrix_side=_matrix_sides(arch), **amd_switches(arch))
            or _pipelined_mask(self.stages, problem, arch)
            or over_shared_memory(shared_memory(self.loop, problem, arch, False, self.reload), arch)
        )


@dataclass(frozen=True)
class PortableAttentionGrad(Config):
    """The portable backward kernels: one for dQ, and one for dK and dV."""

    dq_block_q: int = 64
    dq_block_k: int = 32
    dq_warps: int = 4
    dq_stages: int = 2
    dkdv_block_k: int = 64
    dkdv_block_q: int = 32
    dkdv_warps: int = 4
    dkdv_stages: int = 2
    splits: int = 1
    """Cuts each key tile's queries into so many parts, to be summed afterwards."""
    waves_per_eu: int = 0
    separate_dv: bool = False
    """dK and dV get a launch each, for head dims at which both would not fit in registers."""
    # As in `PortableAttention`. Only the dQ kernel walks keys, so `reverse` is for that one.
    chiplets: int = 1
    paired: bool = False
    reverse: bool = False
    buffer_loads: bool = False
    matrix_side: int = 16
    reload: bool = False

    @property
    def dq(self) -> Loop:
        return Loop(self.dq_block_q, self.dq_block_k, self.dq_warps, self.dq_stages)

    @property
    def dkdv(self) -> Loop:
        return Loop(self.dkdv_block_k, self.dkdv_block_q, self.dkdv_warps, self.dkdv_stages)

    def broken_limit(self, problem: AttentionProblem, arch: Architecture) -> str | None:
        return (
            problem.too_large()
            or self.outside(dq_block_q=BLOCKS, dq_block_k=BLOCKS, dq_warps=_warps(arch), dq_stages=STAGES)
            or self.outside(dkdv_block_k=BLOCKS, dkdv_block_q=BLOCKS, dkdv_warps=_warps(arch), dkdv_stages=STAGES)
            or self.outside(splits=SPLITS, matrix_side=_matrix_sides(arch), **amd_switches(arch))
            or over_shared_memory(shared_memory(self.dq, problem, arch, True, self.reload), arch)
            or over_shared_memory(shared_memory(self.dkdv, problem, arch, True, self.reload), arch)
        )


def _warps(arch: Architecture) -> tuple[int, ...]:
    return tuple(warps for warps in warp_counts(arch) if warps <= 16)


def _matrix_sides(arch: Architecture) -> tuple[int, ...]:
    return (16, 32) if arch.wave_size == 64 or arch.platform == "cpu" else (16,)


def _pipelined_mask(stages: int, problem: AttentionProblem, arch: Architecture) -> str | None:
    if problem.mask and stages > 1 and arch.name == "gfx950":
        return f"with a mask, stages must be 1 on gfx950, where Triton's pipeliner fails on it; got {stages}"
    return None


def _padded(width: int) -> int:
    return cdiv(width, 16) * 16


def shared_memory(loop: Loop, problem: AttentionProblem, arch: Architecture, backward: bool, reload: bool) -> int:
    """An estimate of what Triton allocates. Lowering checks the real figure."""
    qk, value = (_padded(width) * problem.itemsize for width in (problem.head_dim, problem.value_dim))
    resident = loop.own * (qk + value * backward)
    pairs = loop.own * loop.step
    per_row = 16 if backward or problem.irregular or problem.dropout or problem.key_group else 0
    stage = loop.step * (qk + value + per_row) + pairs * (problem.bias_itemsize + problem.mask)
    # Asynchronous MMAs read from shared memory, so the stage in use takes a buffer too. So it does where
    # AMD's chips copy straight into LDS.
    asynchronous = arch.name in ("sm90", "sm100")
    buffers = loop.stages if asynchronous or arch.name in ("gfx950", "gfx1250") else max(1, loop.stages - 1)
    # On AMD the weights stay in registers if each warp has whole rows of them.
    in_registers = asynchronous or (arch.platform == "rocm" and loop.own >= 16 * loop.warps)
    scratch = pairs * max(problem.bias_itemsize, problem.itemsize * (not in_registers))
    if arch.platform == "rocm":  # Here a tile's own rows only pass through on their way to registers.
        own = loop.own * (RELOADED_BYTES if reload else max(qk, value))
        return max(own, buffers * stage + scratch)
    if problem.itemsize == 4 and not problem.exact:  # Each operand is also split into halves.
        scratch += loop.step * max(qk, value)
    return resident + buffers * stage + scratch


class _Preferred(NamedTuple):
    forward: Loop
    dq: Loop
    dkdv: Loop
    separate_dv: bool = False


# For 16-bit inputs, by the largest head dim served. Only sm90's have been timed.
_SM90 = {
    64: _Preferred(Loop(64, 64, 4, 3), Loop(64, 64, 4, 3), Loop(64, 64, 4, 3)),
    128: _Preferred(Loop(64, 64, 4, 3), Loop(128, 64, 8, 3), Loop(64, 64, 4, 2)),
    160: _Preferred(Loop(128, 64, 8, 3), Loop(128, 64, 8, 3), Loop(64, 32, 4, 3)),
    256: _Preferred(Loop(128, 64, 8, 2), Loop(128, 32, 8, 3), Loop(128, 32, 8, 2), separate_dv=True),
}
_SM80 = {
    64: _Preferred(Loop(128, 64, 4, 3), Loop(128, 32, 4, 3), Loop(128, 32, 4, 3)),
    128: _Preferred(Loop(128, 64, 8, 3), Loop(128, 32, 8, 3), Loop(128, 32, 8, 3)),
    256: _Preferred(Loop(64, 32, 4, 2), Loop(64, 32, 4, 2), Loop(32, 32, 8, 2)),
}
_OTHER_NVIDIA = {
    128: _Preferred(Loop(64, 64, 4, 2), Loop(64, 32, 4, 2), Loop(64, 32, 4, 2)),
    256: _Preferred(Loop(64, 32, 4, 2), Loop(32, 32, 4, 2), Loop(32, 32, 8, 2)),
}
_TABLES = {
    "sm80": _SM80,
    "sm90": _SM90,
    # Few, large steps: each costs the interpreter about the same.
    "interpreter": {256: _Preferred(Loop(64, 64, 4, 1), Loop(64, 64, 4, 1), Loop(64, 64, 4, 1))},
}
_FEW_SCORES = Loop(32, 16, 8, 1)


def _crowded(problem: AttentionProblem, arch: Architecture) -> bool:
    """NVIDIA has no true fp32 MMA, so a thread holds whole rows for each of its scores. Long rows spill kilobytes."""
    return arch.platform == "cuda" and problem.exact and problem.widest > 128


def _preferred(problem: AttentionProblem, arch: Architecture) -> tuple[_Preferred, str]:
    table = _TABLES.get(arch.name, _OTHER_NVIDIA)
    # Latent attention's 192 and 128 take the registers of 160 and 160.
    size = 160 if (problem.head_dim, problem.value_dim) == (192, 128) else problem.widest
    width = min(width for width in table if width >= size)
    kind = f"{arch.name} tiling" if arch.name in _TABLES else "safe tiling"
    preferred = table[width]
    if arch.name == "sm90" and width == 128 and problem.group > 1:  # Larger tiles read a group's queries half as often.
        preferred = preferred._replace(dkdv=Loop(128, 64, 8, 3))
    return preferred, f"{kind} for head dims to {width}"


def _fitted(
    loop: Loop,
    tiles: Callable[[int], int],
    problem: AttentionProblem,
    arch: Architecture,
    backward: bool,
    reload: bool = False,
) -> Loop:
    """Shrinks a tiling to suit fp32, to give more units a program, and to fit shared memory."""
    if problem.itemsize == 4 and arch.platform != "cpu":
        own = 64 if problem.widest <= 128 and not problem.exact else 32
        loop = Loop(min(loop.own, own), min(loop.step, 16 if arch.radeon else 32), 4, min(loop.stages, 2))
    if _crowded(problem, arch):
        loop = _FEW_SCORES
    if loop.own > 64 and (tiles(loop.own) < arch.units or tiles(64) == tiles(loop.own)):
        loop = loop._replace(own=64, warps=4)
    while shared_memory(loop, problem, arch, backward, reload) > arch.shared_memory:
        if loop.stages > 2 or (loop.step == 16 and loop.stages > 1):
            loop = loop._replace(stages=loop.stages - 1)
        elif loop.step > 16:
            loop = loop._replace(step=loop.step // 2)
        elif loop.own > 16:
            loop = loop._replace(own=loop.own // 2, warps=4)
        else:
            break
    return loop


def _choose(config: Config, reason: str, problem: AttentionProblem, arch: Architecture) -> Choice:
    limit = config.broken_limit(problem, arch)
    return Choice(None, limit) if limit else Choice(config, reason)


def _amd_loop(
    choices: tuple[Loop, ...],
    tiles: Callable[[int], int],
    problem: AttentionProblem,
    arch: Architecture,
    backward: bool,
    reload: bool,
) -> Loop:
    return _fitted(amd.largest_that_fills(choices, tiles, arch), tiles, problem, arch, backward, reload)


def _amd_forward(problem: AttentionProblem, arch: Architecture) -> tuple[PortableAttention, str]:
    (choices, _, fields), reason = amd.tilings(problem, arch, backward=False)
    loop = _amd_loop(choices, problem.query_tiles, problem, arch, False, "reload" in fields)
    switches = amd.switches(problem.query_tiles(loop.own), problem.examples * problem.q_heads, problem, arch)
    config = PortableAttention(*loop, amd.forward_splits(loop, problem, arch), matrix_side=amd.matrix_side(loop, arch))
    return replace(config, **fields, **switches), reason


def _amd_backward(problem: AttentionProblem, arch: Architecture) -> tuple[PortableAttentionGrad, str]:
    (dq_choices, dkdv_choices, fields), reason = amd.tilings(problem, arch, backward=True)
    dq = _amd_loop(dq_choices, problem.query_tiles, problem, arch, True, "reload" in fields)
    dkdv = _amd_loop(dkdv_choices, problem.key_tiles, problem, arch, True, "reload" in fields)
    switches = amd.switches(problem.key_tiles(dkdv.own), problem.examples * problem.kv_heads, problem, arch)
    config = PortableAttentionGrad(*dq, *dkdv, problem.backward_splits(dkdv.own, arch))
    return replace(config, **fields, **switches), reason


def forward_rule(problem: AttentionProblem, arch: Architecture) -> Choice:
    if limit := problem.too_large():
        return Choice(None, limit)
    if arch.platform == "rocm":
        config, reason = _amd_forward(problem, arch)
    else:
        preferred, reason = _preferred(problem, arch)
        loop = _fitted(preferred.forward, problem.query_tiles, problem, arch, backward=False)
        config = PortableAttention(*loop, problem.forward_splits(loop.own, arch))
    if config.fp8_operands(problem, arch):
        reason = f"q·k in FP8; {reason}"
    load = problem.query_tiles(config.block_q) * config.splits / arch.units
    return _choose(config, f"{reason}; {load:.3g} programs a unit", problem, arch)


def backward_rule(problem: AttentionProblem, arch: Architecture) -> Choice:
    if limit := problem.too_large():
        return Choice(None, limit)
    if arch.platform == "rocm":
        config, reason = _amd_backward(problem, arch)
    else:
        preferred, reason = _preferred(problem, arch)
        dq = _fitted(preferred.dq, problem.query_tiles, problem, arch, backward=True)
        dkdv = _fitted(preferred.dkdv, problem.key_tiles, problem, arch, backward=True)
        splits = problem.backward_splits(dkdv.own, arch)
        config = PortableAttentionGrad(*dq, *dkdv, splits, separate_dv=preferred.separate_dv)
    load = problem.key_tiles(config.dkdv_block_k) * config.splits / arch.units
    return _choose(config, f"{reason}; {load:.3g} dK programs a unit", problem, arch)


def block_loop(problem: AttentionProblem, arch: Architecture) -> Loop:
    """For the kernels that reload all four operands for every block, such as that of a bias's gradient."""
    if _crowded(problem, arch):
        return _FEW_SCORES._replace(own=16)
    row_bytes = (_padded(problem.head_dim) + _padded(problem.value_dim)) * problem.itemsize
    stages = 2 if arch.platform == "cuda" and problem.itemsize == 2 else 1
    block = 32 if problem.itemsize == 4 and arch.platform != "cpu" else 64
    while block > 16 and (2 * stages + 1) * block * row_bytes + 4 * stages * block * block > arch.shared_memory:
        block, stages = (block, 1) if stages > 1 else (block // 2, 1)
    narrow_waves = arch.platform == "rocm" and arch.wave_size == 32  # Four would leave each thread too many scores.
    return Loop(block, block, 8 if narrow_waves and block == 64 else 4, stages)


def bias_splits(blocks: int, sharers: int, arch: Architecture) -> int:
    """Into how many parts to cut the examples and heads that share each block of a bias, to fill the chip."""
    wanted = min(4 * arch.units // blocks, sharers // 4)
    return cdiv(sharers, cdiv(sharers, max(wanted, 1)))
