"""Tilings of the RMS norm kernels, and the rule that chooses one."""

from dataclasses import dataclass
from typing import NamedTuple

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.selection import Choice, Config, over_shared_memory
from jaxattn.configs.tiles import cdiv, power_of_two, powers_of_two, snug, warp_counts

MAX_WIDTH = 2**22
MAX_ROWS = 256
"""Offsets inside a tile have 32 bits."""
MAX_PIECES = 16


class RowTiling(NamedTuple):
    """A tile is `pieces` blocks of `[rows, columns]` side by side, so its width need not be a power of two."""

    width: int
    rows: int
    columns: int
    pieces: int
    across: int
    """The tiles that cover a row. If it takes several, its sums are found beforehand."""


@dataclass(frozen=True)
class NormProblem:
    examples: int
    height: int
    """Rows in an example."""
    width: int
    loaded: int
    """Bytes that are read for each element."""
    group: int
    """Elements that share an FP8 scale, or 0."""
    backward: bool
    invariant: bool = False
    """Whether a row's bits must not depend on how many rows there are."""

    @property
    def oversize(self) -> str | None:
        if self.width > MAX_WIDTH:
            return f"the last axis has {self.width} elements, and the kernels take up to {MAX_WIDTH}"
        return None

    @property
    def most_per_thread(self) -> int:
        """Elements of a tile. For each, the backward kernel also holds a cotangent, a weight and its gradient."""
        return 32 if self.backward else 64


@dataclass(frozen=True)
class NormConfig(Config):
    """For `rms_norm` and its gradient. A thread block of `warps` warps takes `rows` rows, in pieces of `columns`.

    The backward kernel runs `blocks` thread blocks for each SM or CU, which load `stages - 1` tiles ahead.
    """

    rows: int
    columns: int
    warps: int
    blocks: int = 1
    stages: int = 1

    def tiling(self, problem: NormProblem, arch: Architecture) -> RowTiling:
        needed = cdiv(problem.width, self.columns)
        across = cdiv(needed, self._most_pieces(problem, arch))
        return RowTiling(problem.width, self.rows, self.columns, cdiv(needed, across), across)

    def broken_limit(self, problem: NormProblem, arch: Architecture) -> str | None:
        if limit := problem.oversize or self.outside(
            rows=powers_of_two(1, MAX_ROWS),
            columns=powers_of_two(1, 16384),
            warps=warp_counts(arch),
            blocks=range(1, 17),
            stages=range(1, 9),
        ):
            return limit
        if not self._most_pieces(problem, arch):
            return f"rows * columns must be at most {problem.most_per_thread} for each thread"
        return over_shared_memory(self.shared_memory(problem, arch), arch)

    def shared_memory(self, problem: NormProblem, arch: Architecture) -> int:
        ahead = (self.stages - 1) * self.rows * self.columns * self.tiling(problem, arch).pieces
        return ahead * problem.loaded + 4096 if problem.backward else 0

    def _most_pieces(self, problem: NormProblem, arch: Architecture) -> int:
        return min(problem.most_per_thread * self.warps * arch.wave_size // (self.rows * self.columns), MAX_PIECES)


def rule(problem: NormProblem, arch: Architecture) -> Choice:
    if problem.oversize:
        return Choice(None, problem.oversize)
    config = (_backward if problem.backward else _forward)(problem, arch)
    if config.tiling(problem, arch).across > 1:
        if problem.invariant:
            return Choice(None, f"batch_invariant needs a row to fit in registers, and it has {problem.width} elements")
        return Choice(config, "a row does not fit in registers: its sums come first")
    return Choice(config, "a tile holds whole rows: one pass")


def _forward(problem: NormProblem, arch: Architecture) -> NormConfig:
    """About four 16-byte loads for each thread."""
    whole = power_of_two(problem.width)
    columns = snug(problem.width, min(max(whole // 4, 128), 4096))
    if problem.group < problem.width and problem.group in powers_of_two(1, 1024):
        columns = max(columns, problem.group)
    threads = min(max(power_of_two(problem.width // 40), 4 * arch.wave_size), 512)
    return NormConfig(_rows(problem, columns, threads, 32, arch), columns, threads // arch.wave_size)


def _backward(problem: NormProblem, arch: Architecture) -> NormConfig:
    """Two or three pieces, and few thread blocks, since each writes a row of partial sums."""
    whole = power_of_two(problem.width)
    columns = whole if whole <= 128 else min(whole // (4 if 4 * problem.width <= 3 * whole else 2), 4096)
    threads = 256 if columns <= 2048 else 512
    shape = _rows(problem, columns, threads, 16, arch), columns, threads // arch.wave_size
    if arch.platform != "cuda":  # With no asynchronous copies, other thread blocks have to hide the loads.
        return NormConfig(*shape, 1024 // threads)
    blocks = 2 if shape[0] * whole <= 4096 else 1  # As many as have registers.
    deepest = (NormConfig(*shape, blocks, stages) for stages in (3, 2))
    room = 3 * arch.shared_memory // (4 * blocks)  # The rest serves as L1.
    return next((config for config in deepest if config.shared_memory(problem, arch) <= room), NormConfig(*shape))


def _rows(problem: NormProblem, columns: int, threads: int, per_thread: int, arch: Architecture) -> int:
    """Enough for `per_thread` elements, and for eight in each piece, unless that would leave SMs idle."""
    pieces = cdiv(problem.width, columns)
    wanted = max(per_thread // power_of_two(pieces), 8 if 8 * pieces <= problem.most_per_thread else 1) * threads
    available = min(problem.height, cdiv(problem.examples * problem.height, arch.units))
    if problem.invariant:  # A tile's shape decides the order of its sums.
        available = MAX_ROWS
    return max(min(wanted // columns, power_of_two(available), MAX_ROWS), 1)
