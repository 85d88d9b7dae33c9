"""What selection knows about one attention call."""

from dataclasses import dataclass, field, replace

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.tiles import cdiv

MAX_HEAD_DIM = 256
MAX_LENGTH = 2**29
MAX_ROW = 2**22
"""Elements in one token's heads. A block of 256 such rows is addressed with 32 bits."""
MAX_SPLITS = 64


@dataclass(frozen=True)
class AttentionProblem:
    examples: int
    q_size: int
    kv_size: int
    q_heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    itemsize: int
    exact: bool = False
    """Whether fp32 products must be true fp32."""
    lower: int | None = None
    """Query `i` sees at most the keys from `i + lower` to `i + upper`. None if open, or not known until run time."""
    upper: int | None = None
    irregular: bool = False
    """Whether arrays decide which blocks are visible."""
    bias_itemsize: int = 0
    """Of a bias that has a number for every pair."""
    mask: bool = False
    dropout: bool = False
    deterministic: bool = False
    key_group: int = 0
    """The channels that share a scale in FP8 keys, else 0."""
    value_group: int = 0
    fp8: str = ""
    """The FP8 dtype of q and k, if they have the same one and a scale serves all their channels."""
    decode_itemsize: int = 0
    """Of q in the decode kernel, if that is not `itemsize`. Beside fp16, widened FP8 operands take fp32."""
    fp8_values: bool = False
    """Whether v has the dtype `fp8` too, and a scale serves a whole head."""
    score_fn: bool = False
    offsets: bool = field(default=False, metadata={"keyed": False})
    """Whether ALiBi or any bias is added to the scores. Tuned tables do not tell such calls apart."""

    @property
    def widest(self) -> int:
        return max(self.head_dim, self.value_dim)

    @property
    def group(self) -> int:
        return self.q_heads // self.kv_heads

    @property
    def uneven(self) -> bool:
        """Whether tiles may differ much in their work."""
        return self.irregular or self.lower is not None or self.upper is not None

    @property
    def band(self) -> int:
        lower = -self.q_size if self.lower is None else self.lower
        return max(1, (self.kv_size if self.upper is None else self.upper) - lower + 1)

    @property
    def mean_keys(self) -> int:
        """That a query sees, as far as is known before run time."""
        lower, upper = (
            -self.q_size if self.lower is None else self.lower,
            self.kv_size if self.upper is None else self.upper,
        )
        middle = self.q_size // 2
        return max(0, min(middle + upper + 1, self.kv_size) - max(middle + lower, 0))

    def of_any_batch(self) -> "AttentionProblem":
        """A problem that fills every chip, with sizes so odd that its config is legal for all others."""
        return replace(self, examples=63, q_size=4095, kv_size=4095, lower=None, upper=None, irregular=True)

    def query_tiles(self, rows: int) -> int:
        return self.examples * self.q_heads * cdiv(self.q_size, rows)

    def key_tiles(self, rows: int) -> int:
        return self.examples * self.kv_heads * cdiv(self.kv_size, rows)

    def too_large(self) -> str | None:
        """Why no kernel can run this, if so."""
        if self.widest > MAX_HEAD_DIM:
            return f"the kernels take head dims up to {MAX_HEAD_DIM}, got {self.widest}"
        if self.q_heads * self.widest > MAX_ROW:
            return f"the kernels take up to {MAX_ROW} elements a token, got {self.q_heads * self.widest}"
        return None

    def forward_splits(self, rows: int, arch: Architecture) -> int:
        """Into how many parts to cut each query tile's keys."""
        return _splits(self.query_tiles(rows), min(self.kv_size, self.band + rows), arch)

    def backward_splits(self, rows: int, arch: Architecture, share_heads: bool = True) -> int:
        """Into how many parts to cut each key tile's queries."""
        tiles, walked = self.key_tiles(rows), min(self.q_size, self.band + rows)
        return _splits(tiles, walked * self.group, arch) if share_heads else _splits(tiles * self.group, walked, arch)


def _splits(tiles: int, rows_walked: int, arch: Architecture) -> int:
    """Enough parts to give every unit a program, as long as each has work enough to pay for merging them."""
    parts = min(arch.units // tiles, rows_walked // 512, MAX_SPLITS)
    return parts if parts >= 2 and rows_walked >= 2048 else 1
