"""What selection knows about one matrix product, and a rough model of its time."""

from dataclasses import dataclass

from jaxattn import formats
from jaxattn.configs.architectures import Architecture
from jaxattn.configs.tiles import cdiv

MAX_SIZE = 2**30
MAX_K = 2**28
MAX_SPLITS = 32
FEW_ROWS = 64
"""Up to so many, a product takes about as long as reading its weights, and one more launch shows."""
GATED = "swiglu"
"""The epilogue of every gated function, under the name by which tuned tables know it."""


@dataclass(frozen=True)
class GemmProblem:
    m: int
    n: int
    """Columns of the weights."""
    k: int
    dtype: str
    """Of `a`."""
    b_dtype: str | None = None
    """None stands for `dtype`, here and in `out_dtype`, where for FP8 it stands for bfloat16."""
    out_dtype: str | None = None
    examples: int = 1
    """Products that do not share their weights."""
    transpose_a: bool = False
    transpose_b: bool = False
    epilogue: str | None = None
    """`"bias"` alone, an elementwise `"activation"` or `GATED`. A bias next to those costs too little to count."""
    b_scales: str | None = None
    """A scale for each `"column"`, for each column's `"group"` along K, or for each larger `"block"`."""
    exact: bool = False
    """Whether fp32 products must be true fp32."""
    reads: int = 0
    """Tiles that the activation reads beside the product. A residual, like a bias, does not count."""
    extra_writes: int = 0
    """Tiles that it writes after the first."""
    b_group: int = formats.SCALE_BLOCK
    """Elements along K that share a scale of the weights, unless all do."""
    b_scale_dtype: str | None = None
    """If it has 16 bits."""
    b_zero_points: str | None = None
    """Their dtype."""
    normed: bool = False
    """Whether `a` goes through an RMS norm first."""
    invariant: bool = False
    """Whether a row's bits must not depend on `m`."""

    @property
    def dtypes(self) -> tuple[str, str]:
        return self.dtype, self.b_dtype or self.dtype

    @property
    def itemsizes(self) -> tuple[int, ...]:
        return tuple(formats.of(name).nbytes(1) for name in self.dtypes)

    @property
    def b_bits(self) -> int:
        return formats.of(self.dtypes[1]).bits

    @property
    def quantised(self) -> bool:
        return min(self.itemsizes) == 1

    @property
    def gated(self) -> bool:
        return self.epilogue == GATED

    @property
    def halves(self) -> int:
        """Columns of the weights for each column of the result."""
        return 1 + self.gated

    def native_fp8(self, arch: Architecture) -> bool:
        """Whether the matrix units take both operands as FP8."""
        return self.dtypes == (arch.fp8, arch.fp8)

    def sm90_heights(self, block_n: int) -> tuple[int, ...]:
        """That the sm90 kernel's tiles may have."""
        return (64, 128) if self.transpose_a else (16, 64, 128)

    def too_large(self) -> str | None:
        if max(self.m, self.n) > MAX_SIZE or self.k > MAX_K:
            return f"the kernels take M and N up to 2^30 and K up to 2^28, got {self.m}, {self.n} and {self.k}"
        return None

    def tiles(self, block_m: int, block_n: int) -> int:
        return self.examples * cdiv(self.m, block_m) * cdiv(self.n, block_n)

    def bad_splits(self, splits: int, step: int, in_cluster: bool = False) -> str | None:
        """A cluster adds up its own splits. Others need a second kernel."""
        most = min(cdiv(self.k, step), MAX_SPLITS, (2**31 - 1) // cdiv(self.k, step))
        return None if 1 <= splits <= most else f"splits must be from 1 to {most} for K = {self.k}, got {splits}"


# Rates for each nanosecond, fitted to the sm90 kernel's times on an H100. They only rank tilings, so they serve other
# chips too. L2's and memory's are one unit's share when all of them ask at once.
_UNIT_FLOPS = 6500
_UNIT_BYTES = 175
_L2_BYTES = 115
_MEMORY_BYTES = 22.7


def _slower(a: float, b: float) -> float:
    """Of two things that go on at once. They never overlap perfectly."""
    return float((a**4 + b**4) ** 0.25)


def estimate(
    problem: GemmProblem, arch: Architecture, block_m: int, block_n: int, splits: int, least_rows: int = 0
) -> float:
    """Nanoseconds, for a tiling that has one program on a unit at a time, and multiplies `least_rows` or more."""
    (a_size, b_size), m, n, k = problem.itemsizes, problem.m, problem.n, problem.k
    tiles, rows = problem.tiles(block_m, block_n) * splits, min(block_m, m)
    waves = cdiv(tiles, arch.units)
    multiply = max(block_m, least_rows) * block_n * max(a_size, b_size) / _UNIT_FLOPS
    load = (rows * a_size + block_n * b_size) / min(_UNIT_BYTES, _L2_BYTES * arch.units * waves / tiles)
    if block_n.bit_count() > 1:  # It takes two copies.
        load *= 1.22
    in_units = waves * (k / splits * _slower(multiply, load) + 500 + rows * block_n / 75)
    in_memory = problem.examples * k * (m * a_size + n * b_size) / (_MEMORY_BYTES * arch.units)
    summing = 1900 + problem.examples * splits * m * n / 840 if splits > 1 else 0
    return _slower(in_units, in_memory) + summing
