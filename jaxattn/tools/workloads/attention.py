"""`flash_attention`, and what the other attention workloads take from it."""

import functools
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.configs.attention.portable import PortableAttention, PortableAttentionGrad
from jaxattn.lowering.runtime import target
from jaxattn.ops.attention.dense import flash_attention
from jaxattn.ops.quantize import quantize
from jaxattn.tools.sheet import Row, Unsupported
from jaxattn.tools.workloads.workload import Arrays, Example, Forward, Input, Peer, Workload

type Span = tuple[int, int]
"""The shortest and the longest of some random lengths."""


@dataclass(frozen=True)
class Attention(Workload):
    NAME = "attention"
    NEEDED = ("q_len", "q_heads", "head_dim")
    OPTIONAL = ("batch", "kv_len", "kv_heads", "value_dim", "dtype", "causal", "options", "grad")
    AXES: ClassVar[tuple[str, ...]] = ("batch", "q_len", "kv_len", "q_heads")
    DIFFERENTIABLE: ClassVar[tuple[str, ...]] = ("q", "k", "v", "bias", "sinks", "table")
    OPTIONS: ClassVar[tuple[str, ...]] = (
        "window", "softcap", "dropout", "sinks", "bias", "mask", "lengths", "segments", "fp8",
    )  # fmt: skip
    """What the column `options` may hold."""
    MARKS: ClassVar[tuple[str, ...]] = ()
    """The options that make a row a subclass's."""

    batch: int
    q_len: int
    kv_len: int
    q_heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    _: KW_ONLY
    dtype: str = "bfloat16"
    causal: bool = False
    window: int | None = None
    softcap: float | None = None
    dropout: float = 0.0
    sinks: bool = False
    bias: bool = False
    mask: bool = False
    """A causal one, as an array."""
    lengths: Span | None = None
    segments: Span | None = None
    fp8: str = ""
    """The operands that are FP8, as in `"kv"`."""
    head_scaled: str = ""
    """Those of them that have a scale for each head, and not for each token too."""
    functions: bool = False
    """A `mask_fn` that hides a third of the pairs, and a `score_fn` with a learned table."""
    own_cotangent: bool = False
    """Whether the result is its own cotangent. With a random one, a sink's gradient cancels too far to be checked."""

    @classmethod
    def claim(cls, row: Row) -> int:
        marked = _options(row).cells.keys() & cls.MARKS
        return 1 if marked else -1 if cls.MARKS else 0

    @classmethod
    def of(cls, row: Row) -> Self:
        options = _options(row)
        known = set(Attention.OPTIONS).union(*(kind.OPTIONS for kind in Attention.__subclasses__()))
        if unknown := sorted(options.cells.keys() - known):
            raise Unsupported(f"the option {unknown[0]!r} is none of {', '.join(sorted(known))}")
        others = sorted(options.cells.keys() - cls.OPTIONS)
        if row.flag("grad") and ("fp8" in options.cells or not cls.DIFFERENTIABLE):
            others.append("grad")
        if others:
            marks = [name for name in (*cls.MARKS, "fp8") if name in options.cells and name not in others]
            raise row.error(f"{others[0]} cannot go with {' '.join(marks)}")
        return cls(**cls.read(row, options))

    @classmethod
    def read(cls, row: Row, options: Row) -> dict[str, Any]:
        """The fields. `options` has that column's words as its cells."""
        q_len, q_heads, head_dim = row.size("q_len"), row.size("q_heads"), row.size("head_dim")
        kv_len = row.size("kv_len", q_len)
        if (lengths := options.span("lengths", least=0, single=False)) and lengths[1] > kv_len:
            raise row.error(f"lengths must end within the {kv_len} keys, got {options.cells['lengths']!r}")
        return {
            "batch": row.size("batch", 1),
            "q_len": q_len,
            "kv_len": kv_len,
            "q_heads": q_heads,
            "kv_heads": row.size("kv_heads", q_heads),
            "head_dim": head_dim,
            "value_dim": row.size("value_dim", head_dim),
            "dtype": row.dtype("dtype"),
            "causal": row.flag("causal"),
            "grad": row.flag("grad"),
            "window": options.size("window", least=0) if "window" in options.cells else None,
            "softcap": options.number("softcap"),
            "dropout": options.number("dropout") or 0.0,
            **{name: options.flag(name) for name in ("sinks", "bias", "mask")},
            "lengths": lengths,
            "segments": document_span(options, "segments", q_len, kv_len),
            "fp8": ("qkv" if q_len == kv_len else "kv") if options.flag("fp8") else "",
        }

    @property
    def options(self) -> list[str]:
        """Those that are on."""
        return [x.name for x in fields(self) if x.name in Attention.OPTIONS and getattr(self, x.name) != x.default]

    @functools.cached_property
    def kv_lengths(self) -> np.ndarray:
        low, high = self.lengths or (self.kv_len, self.kv_len)
        return np.random.default_rng(0).integers(low, high + 1, self.batch).clip(max=self.kv_len)

    @functools.cached_property
    def documents(self) -> list[list[int]]:
        """The lengths of the segments in each example. The last is cut off at the example's end."""
        low, high = self.segments or (self.q_len, self.q_len)
        drawn = np.random.default_rng(0).integers(low, high + 1, (self.batch, self.q_len // low + 1))
        return [np.diff(np.unique(ends), prepend=0).tolist() for ends in np.minimum(drawn.cumsum(1), self.q_len)]

    def inputs(self) -> dict[str, Input]:
        batch, q_len, kv_len = self.batch, self.q_len, self.kv_len

        def segment_ids() -> np.ndarray:
            return np.reshape([np.repeat(range(len(row)), row) for row in self.documents], (batch, q_len))

        def mask() -> np.ndarray:
            return np.tile(np.tri(q_len, kv_len, kv_len - q_len, bool), (batch, 1, 1, 1))

        d_out = Input((batch, q_len, self.q_heads, self.value_dim), self.dtype)
        optional = {
            "d_out": (self.grad and not self.own_cotangent, d_out),
            "bias": (self.bias, Input((1, self.q_heads, q_len, kv_len), self.dtype)),
            "sinks": (self.sinks, Input((self.q_heads,), self.dtype)),
            "table": (self.functions, Input((8, self.q_heads), jnp.float32)),
            "lengths": (self.lengths, Input((batch,), jnp.int32, lambda: self.kv_lengths)),
            "segment_ids": (self.segments, Input((batch, q_len), jnp.int32, segment_ids)),
            "mask": (self.mask, Input((batch, 1, q_len, kv_len), bool, mask)),
            "dropout_key": (self.dropout, Input((2,), jnp.uint32, lambda: [0, 0])),
        }
        return {
            "q": Input((batch, q_len, self.q_heads, self.head_dim), self.dtype),
            "k": Input((batch, kv_len, self.kv_heads, self.head_dim), self.dtype),
            "v": Input((batch, kv_len, self.kv_heads, self.value_dim), self.dtype),
            **{name: x for name, (wanted, x) in optional.items() if wanted},
        }

    def prepare(self, x: Arrays) -> Arrays:
        blocks = {name: (None, 1, None) if name in self.head_scaled else (None,) for name in self.fp8 if name in x}
        return x | {name: quantize(x[name], block, implementation="xla") for name, block in blocks.items()}

    def keywords(self, x: Arrays) -> dict[str, Any]:
        """Those that dense, packed and paged calls share."""
        window = None if self.window is None else (self.window, 0)
        return {"window": window, "softcap": self.softcap, "sinks": x.get("sinks")}

    def forward(self, x: Arrays, **how: Any) -> Any:
        arrays: Arrays = {name: x.get(name) for name in ("segment_ids", "mask", "bias", "dropout_key")}
        arrays |= {"q_lengths": x.get("lengths") if self.q_len == self.kv_len else None, "kv_lengths": x.get("lengths")}
        options = {"causal": self.causal, "dropout_rate": self.dropout, **arrays, **self.keywords(x)}
        if self.functions:
            options["mask_fn"] = lambda b, h, p, j: j // 48 % 3 != (p // 48 + 1) % 3
            options["score_fn"] = lambda s, b, h, p, j: s + x["table"][jnp.clip((p - j) // 4, 0, 7), h]
        return flash_attention(x["q"], x["k"], x["v"], **options, **how)

    def cotangent(self, x: Arrays, out: Any) -> Any:
        return x.get("d_out", out)

    @property
    def keys(self) -> int:
        """That all examples read."""
        return int(self.kv_lengths.sum())

    @property
    def rounds_to_fp8_inside(self) -> bool:
        """The weights, where p·v is in FP8."""
        return self.fp8 == "qkv" and "v" in self.head_scaled and target.current().likeliest.name == "sm90"

    def flops(self) -> float:
        """Of the visible pairs. The backward pass counts five products to the forward pass's two."""
        share = 0.5 if self.causal or self.mask else 1.0
        if self.q_len != self.kv_len:
            pairs = float(self.keys * self.q_len)
        elif self.window is not None:
            seen = min(self.window + 1, self.q_len)
            pairs = self.batch * seen * (self.q_len - seen / 2)
        else:
            sizes = np.concatenate(self.documents) if self.segments else self.kv_lengths
            pairs = share * float(np.square(sizes).sum())
        width = 4 * self.head_dim + 3 * self.value_dim if self.grad else self.head_dim + self.value_dim
        return 2 * pairs * self.q_heads * width

    def cache_bytes(self) -> int:
        """Of the keys and values that are read, without any scales."""
        width = self.head_dim + self.value_dim * ("v" in self.inputs())
        return self.keys * self.kv_heads * width * (1 if self.fp8 else jnp.dtype(self.dtype).itemsize)

    def bytes_moved(self) -> int:
        if self.grad or self.bias or self.mask:
            return super().bytes_moved()
        rows = self.batch * self.q_len * self.q_heads
        return self.cache_bytes() + rows * (self.head_dim + self.value_dim) * jnp.dtype(self.dtype).itemsize

    def cudnn(self) -> Peer:
        """Its fastest way to run the call. It goes without softcap and sinks, and draws another dropout mask."""
        if self.segments:
            return Peer("cuDNN, packed", self._cudnn_directly(**self.cudnn_packing()))
        if self.dropout or self.head_dim != self.value_dim:
            return Peer("cuDNN, direct", self._cudnn_directly(dropout_rate=self.dropout))
        lacking = "".join(f", no {name}" for name in ("softcap", "sinks") if name in self.options)
        return Peer(f"cuDNN{lacking}", self.jax_nn("cudnn"))

    def jax_nn(self, implementation: Any) -> Forward:
        """Its causal mask is top-left, so decoding goes without: the same work, and for one query the same result."""
        square = self.q_len == self.kv_len

        def attention(x: Arrays) -> jax.Array:
            mask, lengths = x.get("mask"), x.get("lengths")
            if "segment_ids" in x:
                mask = x["segment_ids"][:, None, :, None] == x["segment_ids"][:, None, None, :]
            return jax.nn.dot_product_attention(
                x["q"],
                x["k"],
                x["v"],
                x.get("bias"),
                mask,
                is_causal=self.causal and square,
                query_seq_lengths=lengths if square or lengths is None else jnp.full_like(lengths, self.q_len),
                key_value_seq_lengths=lengths,
                local_window_size=None if self.window is None else (self.window, 0),
                implementation=implementation,
            )

        return attention

    def cudnn_packing(self) -> dict[str, np.ndarray]:
        most = max(map(len, self.documents))
        lengths = np.array([row + [-1] * (most - len(row)) for row in self.documents], np.int32)
        # Starts only. JAX joins the examples' offsets, so an end would count as one more document.
        starts = [[0, *np.cumsum(row[:-1])] + [-1] * (most + 1 - len(row)) for row in self.documents]
        offsets = np.array(starts, np.int32)
        return {"q_seqlen": lengths, "kv_seqlen": lengths, "q_offsets": offsets, "kv_offsets": offsets}

    def _cudnn_directly(self, **options: Any) -> Forward:
        # Private: jax.nn has no packed sequences, dropout, or value dim that differs from the head dim.
        from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

        mask_type, scale = MaskType.CAUSAL if self.causal else MaskType.NO_MASK, self.head_dim**-0.5

        def attention(x: Arrays) -> Any:
            given = jax.tree.map(lambda value: jnp.asarray(value) if np.ndim(value) else value, options)
            return dot_product_attention(x["q"], x["k"], x["v"], scale=scale, mask_type=mask_type, **given)

        return attention


def _options(row: Row) -> Row:
    """Those that are on. A window of 0 is one key wide, and lengths and sizes of 0 are left to be refused."""
    return row.words("options", off_at_zero=("softcap", "dropout", "sinks", "bias", "mask", "fp8", "latent"))


def document_span(options: Row, name: str, q_len: int, kv_len: int) -> Span | None:
    if (span := options.span(name)) and q_len != kv_len:
        raise options.error(f"{name} needs kv_len to be q_len, got {kv_len} and {q_len}")
    if span and span[0] > q_len:
        raise options.error(f"{name} must start within the {q_len} tokens, got {options.cells[name]!r}")
    return span


_example = functools.partial(Example.of, causal=True, grad=True)
_MANY: dict[str, Any] = {"softcap": 20.0, "sinks": True, "bias": True, "own_cotangent": True}
_SWITCHES: dict[str, Any] = {"chiplets": 8, "paired": True, "reverse": True}
_FP8_TYPICAL, _FP8_SMALL = (1, 4096, 4096, 32, 8, 128, 128), (1, 150, 150, 1, 1, 64, 64)

EXAMPLES = (
    Example(
        "attention, options",
        Attention(4, 1024, 1024, 16, 16, 64, 64, window=512, lengths=(512, 1024), grad=True, **_MANY),
        Attention(2, 70, 70, 1, 1, 32, 32, window=35, lengths=(35, 70), grad=True, **_MANY),
    ),
    _example("attention, dropout", Attention, (4, 1024, 1024, 16, 16, 64, 64), (2, 40, 40, 1, 1, 32, 32), dropout=0.1),
    _example("attention, causal", Attention, (2, 4096, 4096, 32, 8, 128, 128), (1, 150, 150, 2, 1, 128, 128)),
    _example("attention, head dim 256", Attention, (1, 4096, 4096, 8, 4, 256, 256), (1, 70, 70, 1, 1, 256, 256)),
    Example.of("attention, split keys", Attention, (1, 128, 16384, 4, 4, 64, 64), (1, 40, 2100, 1, 1, 64, 64)),
    _example(
        "attention, every switch",
        Attention,
        (2, 2048, 2048, 8, 2, 64, 64),
        (1, 150, 150, 2, 1, 32, 32),
        (PortableAttention(**_SWITCHES), PortableAttentionGrad(**_SWITCHES)),
    ),
    Example.of("attention, fp8", Attention, _FP8_TYPICAL, _FP8_SMALL, causal=True, fp8="qkv"),
    Example.of(
        "attention, fp8 by head", Attention, _FP8_TYPICAL, _FP8_SMALL, causal=True, fp8="qkv", head_scaled="qkv"
    ),
    _example(
        "attention, functions", Attention, (2, 4096, 4096, 16, 4, 64, 64), (2, 70, 70, 2, 1, 32, 32), functions=True
    ),
)
