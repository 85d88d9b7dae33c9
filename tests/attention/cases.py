"""The one table of cases that every implementation must pass, and the check that it must pass."""

import functools
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

import jaxattn
from tests.accuracy import assert_accurate
from tests.attention import oracle

RANDOM = np.random.default_rng(0)


def normal(*shape, dtype=np.float32):
    return RANDOM.standard_normal(shape).astype(dtype)


def ints(*values):
    return np.array(values, np.int32)


def documents(*lengths, ids=None):
    return np.repeat(ints(*(ids or range(len(lengths)))), lengths)[None]


@dataclass(eq=False)
class Case:
    """Options that are NumPy arrays are traced, and the differentiable ones among them are differentiated.

    `mask_fn` and `score_fn` first take NumPy or `jnp`, and the option `tables`, whose arrays they may index.
    """

    batch: int = 1
    q_size: int = 130
    kv_size: int | None = None
    heads: tuple[int, int] = (2, 2)
    dims: tuple[int, int] = (64, 64)
    dtype: type = jnp.bfloat16
    options: dict = field(default_factory=dict)
    q_gain: float = 1.0
    lse_gradient: bool = False
    seed: int = 0

    def arrays(self):
        """q, k and v, and the cotangents. Whatever lies past a length is NaN."""
        random = np.random.default_rng(self.seed)
        kv_size = self.q_size if self.kv_size is None else self.kv_size
        _, _, real_q, real_k = oracle.geometry(self.batch, self.q_size, kv_size, self.options)

        def draw(real, *tail, gain=1.0, dtype=self.dtype):
            values = gain * random.standard_normal((*real.shape, *tail))
            return np.where(real.reshape(real.shape + (1,) * len(tail)), values, np.nan).astype(dtype)

        (q_heads, kv_heads), (head_dim, value_dim) = self.heads, self.dims
        q = draw(real_q, q_heads, head_dim, gain=self.q_gain)
        inputs = {"q": q, "k": draw(real_k, kv_heads, head_dim), "v": draw(real_k, kv_heads, value_dim)}
        d_lse = draw(real_q, q_heads, gain=float(self.lse_gradient), dtype=np.float32)
        return inputs, draw(real_q, q_heads, value_dim), d_lse


def case(batch=1, q_size=130, kv_size=None, **keywords):
    fields = {name: keywords.pop(name) for name in list(keywords) if name in Case.__dataclass_fields__}
    return Case(batch, q_size, kv_size, options=keywords, **fields)


KEY = np.array([0, 7], np.uint32)
NAN_PAST_LENGTHS = np.where((np.arange(200) < 70)[:, None] & (np.arange(200) < 150), normal(200, 200), np.nan)
BLOCKY = np.kron(RANDOM.random((2, 4, 3, 3)) < 0.6, np.ones((128, 128), bool))[..., :300, :300]


def prefix(xp, t, b, h, p, j):
    return (j <= p) | (j < t["prefix"][b])


def scattered(xp, t, b, h, p, j):
    """Intervals cannot follow this. It hides some blocks, rows and keys wholly."""
    return (((p // 64 ^ j // 64 ^ h) & 1 == 0) | (p ^ j < 16)) & (p % 50 != 7)


def bent(xp, t, s, b, h, p, j):
    """With reads of a few places, of one, of one for each key, and of many."""
    bias = t["buckets"][xp.clip((p - j) // 16, -2, 1) + 2, h] + t["keys"][j % 3] + t["many"][(p + j) % 66]
    return xp.where((p + j) % 11 == 0, -xp.inf, t["gain"][b] * xp.tanh(s / 2) * 2 + bias)


def decay(xp, t, s, b, h, p, j):
    return s - (h + b + 1) / 64 * xp.abs(p - j)


BENT = {"buckets": normal(4, 2), "keys": normal(3), "many": normal(66), "gain": np.float32([1.5, -0.5, 1])}

CASES = {
    "full": case(2, 256),
    "causal": case(1, 384, causal=True, dims=(128, 128)),
    **{f"length-{size}": case(1, size, causal=True) for size in (1, 127, 129, 192)},
    "float16": case(1, 200, causal=True, dtype=jnp.float16, dims=(128, 128)),
    "float32": case(causal=True, dtype=jnp.float32),
    "grouped": case(2, 150, heads=(6, 2), causal=True, dims=(128, 128)),
    "multi-query": case(heads=(4, 1)),
    "long": case(1, 130, 2200, heads=(2, 1), dims=(128, 128), q_gain=3),
    "more-keys": case(1, 70, 333, causal=True),
    "more-queries": case(1, 333, 70, causal=True),
    "one-query": case(2, 1, 300, heads=(4, 2), causal=True),
    "split-keys": case(1, 20, 2100, heads=(1, 1), sinks=normal(1), causal=True),
    "split-queries": case(1, 600, 40, heads=(4, 1)),
    **{
        f"dims-{d}-{dv}": case(1, 140, dims=(d, dv), causal=True, heads=(2, 1))
        for d, dv in [(1, 3), (20, 20), (32, 32), (72, 72), (80, 80), (96, 96), (192, 128), (256, 256)]
    },
    "wider-values": case(dims=(64, 128)),
    "narrower-values": case(dims=(128, 64), causal=True),
    "scale": case(scale=0.3),
    "negative-scale": case(scale=-0.2, causal=True),
    "zero-scale": case(scale=0.0, causal=True),
    "traced-scale": case(2, scale=np.array(0.2, np.float32), causal=True),
    "very-negative-scores": case(1, 130, 70, scale=1.0, bias=np.full((1, 1), -200, np.float32)),
    "lse-gradient": case(causal=True, lse_gradient=True),
    "window": case(1, 520, window=(200, 0), heads=(2, 1), dims=(128, 128)),
    "two-sided-window": case(1, 400, window=(20, 150), heads=(1, 1)),
    "open-window": case(1, 300, window=(40, None), heads=(1, 1)),
    "traced-window": case(2, 300, window=(np.array(50), np.array(2**31 - 1)), heads=(1, 1), causal=True),
    "offset": case(1, 100, 300, causal=True, q_offset=37),
    "traced-offset": case(3, 140, causal=True, q_offset=ints(-135, 3, 2**31 - 1), heads=(1, 1)),
    "empty-sequence": case(2, kv_lengths=ints(0, 130)),
    "cache": case(2, 4, 128, kv_lengths=ints(1, 77), causal=True),
    "query-lengths": case(2, 200, q_lengths=ints(0, 150), sinks=normal(2), lse_gradient=True),
    "both-lengths": case(
        3, 300, q_lengths=ints(300, 129, 5), kv_lengths=ints(200, 257, 5), causal=True, dims=(128, 128)
    ),
    "bad-lengths": case(2, q_lengths=ints(-3, 999), kv_lengths=ints(2**31 - 1, 999), causal=True),
    "no-limit": case(2, kv_lengths=ints(2**31 - 1, 131)),
    "segments": case(1, 600, segment_ids=documents(50, 300, 250), causal=True, heads=(2, 1), dims=(128, 128)),
    "unordered-segments": case(1, 400, segment_ids=documents(130, 20, 150, 100, ids=(7, -2, 2**31 - 1, 7))),
    "segment-pair": case(1, 100, 270, segment_ids=(documents(30, 40, 30), documents(140, 130, ids=(2, 0)))),
    "mask": case(2, 140, mask=RANDOM.random((2, 2, 140, 140)) < 0.5),
    "block-mask": case(2, 300, mask=BLOCKY, heads=(4, 2), causal=True),
    "key-mask": case(2, 33, mask=RANDOM.random((2, 1, 1, 33)) < 0.5),
    "query-mask": case(mask=RANDOM.random((130, 1)) < 0.5),
    "bias": case(2, 144, bias=normal(2, 2, 144, 144, dtype=jnp.bfloat16), causal=True),
    "shared-bias": case(3, bias=normal(1, 2, 130, 130)),
    "window-bias": case(11, 20, bias=normal(1, 1, 20, 20), heads=(1, 1), dims=(32, 32)),
    "rank-2-bias": case(2, 70, 150, bias=normal(70, 150), heads=(4, 2)),
    "key-bias": case(2, bias=normal(2, 1, 1, 130), causal=True),
    "query-bias": case(2, bias=normal(1, 2, 130, 1), lse_gradient=True),
    "infinite-bias": case(bias=np.where(np.tri(130, k=-1), normal(130, 130), -np.inf)),
    "bias-past-lengths": case(1, 200, bias=NAN_PAST_LENGTHS, q_lengths=ints(70), kv_lengths=ints(150)),
    "float32-bias-256": case(1, 256, dims=(256, 256), dtype=jnp.float32, bias=normal(1, 2, 256, 256)),
    "alibi": case(1, 100, 180, alibi_slopes=np.float32([0.5, 0.01])),
    "softcap": case(softcap=30.0, q_gain=50, causal=True),
    "gentle-softcap": case(softcap=50.0, dims=(256, 256), dtype=jnp.float16),
    "float32-softcap": case(softcap=2.0, dtype=jnp.float32),
    "sinks": case(2, 140, 100, sinks=np.float32([3, -1]), causal=True, lse_gradient=True),
    "dropout": case(2, 140, dropout_rate=0.25, dropout_key=KEY, heads=(4, 2), dims=(128, 128)),
    "prefix": case(2, 300, heads=(2, 1), dims=(128, 128), mask_fn=prefix, tables={"prefix": ints(5, 200)}),
    "scattered": case(1, 200, 270, heads=(2, 1), mask_fn=scattered, score_fn=decay),
    "bent": case(2, 70, 90, score_fn=bent, tables=BENT, causal=True, bias=normal(70, 90), softcap=4.0),
    "packed-functions": case(
        1,
        150,
        200,
        cu_seqlens=(ints(0, 10, 100, 140), ints(0, 50, 150, 190)),
        mask_fn=prefix,
        score_fn=bent,
        tables=BENT | {"prefix": ints(0, 80, 30)},
        deterministic_grad=True,
    ),
    "few-queries-functions": case(2, 3, 300, heads=(4, 2), mask_fn=scattered, score_fn=decay),
    "deterministic": case(1, 300, causal=True, deterministic_grad=True, heads=(4, 2), dims=(128, 128)),
    "deterministic-64": case(1, 300, deterministic_grad=True),
    "packed": case(1, 500, cu_seqlens=(ints(0, 1, 1, 300, 470),) * 2, causal=True, heads=(2, 1), dims=(128, 128)),
    "packed-long": case(
        1, 200, 1300, cu_seqlens=(ints(0, 70, 190), ints(0, 400, 1290)), causal=True, heads=(2, 1), dims=(128, 128)
    ),
    "packed-unequal": case(
        1,
        200,
        400,
        cu_seqlens=(ints(0, 10, 150, 160, 200), ints(0, 140, 200, 200, 390)),
        window=(30, 5),
        alibi_slopes=np.float32([0.1, 0.2]),
        sinks=normal(2),
    ),
    **{
        f"everything-{dims[0]}": case(
            2,
            150,
            280,
            heads=(4, 2),
            dims=dims,
            causal=True,
            scale=np.array(0.15, np.float32),
            window=(200, None),
            q_lengths=ints(150, 131),
            kv_lengths=ints(270, 140),
            segment_ids=(documents(20, 130).repeat(2, 0), documents(100, 180).repeat(2, 0)),
            mask=RANDOM.random((1, 4, 150, 280)) < 0.9,
            bias=normal(2, 1, 150, 280),
            alibi_slopes=np.float32([0.02, 0.01, 0, 0.03]),
            softcap=5.0,
            sinks=normal(4),
            dropout_rate=0.1,
            dropout_key=KEY,
            lse_gradient=True,
        )
        for dims in [(64, 64), (192, 128)]
    },
}


def attend(inputs, options, **how):
    """`(out, lse)` from the product."""
    options = {**options, **inputs, **how, "return_lse": True}
    q, k, v = (options.pop(name) for name in "qkv")
    tables = {name: jnp.asarray(options.pop(name, x)) for name, x in options.pop("tables", {}).items()}
    options |= {
        name: functools.partial(options[name], jnp, tables) for name in options.keys() & {"mask_fn", "score_fn"}
    }
    if "cu_seqlens" not in options:
        return jaxattn.flash_attention(q, k, v, **options)
    out, lse = jaxattn.flash_attention_varlen(q[0], k[0], v[0], *options.pop("cu_seqlens"), **options)
    return out[None], lse[None]


def dropout_mask(case, kv_size):
    """Read off the product: with equal weights, the identity for v returns them."""
    q = jnp.zeros((case.batch, case.q_size, case.heads[0], 1))
    v = jnp.broadcast_to(jnp.eye(kv_size)[:, None], (case.batch, kv_size, 1, kv_size))
    options = {name: case.options[name] for name in ("dropout_rate", "dropout_key")}
    out = jax.jit(functools.partial(jaxattn.flash_attention, **options, implementation="xla"))(q, v[..., :1], v)
    return (np.asarray(out) > 0).swapaxes(1, 2) / (1 - options["dropout_rate"])


def with_gradients(function, lse_gradient, inputs, d_out, d_lse):
    if lse_gradient:
        (out, lse), pull = jax.vjp(function, inputs)
        return {"out": out, "lse": lse, **pull((d_out, d_lse))[0]}
    out, pull, lse = jax.vjp(function, inputs, has_aux=True)
    return {"out": out, "lse": lse, **pull(d_out)[0]}


def program(case, arrays=None, **how):
    """A function that gives the product's results and gradients, and its arguments."""
    inputs, d_out, d_lse = arrays or case.arrays()
    traced = {n: x for n, x in case.options.items() if any(isinstance(y, np.ndarray) for y in jax.tree.leaves(x))}
    inputs = inputs | {name: traced.pop(name) for name in ("bias", "sinks", "scale") if name in traced}
    inputs |= {name: x for name, x in traced.get("tables", {}).items() if x.dtype.kind == "f"}

    def run(traced, *arrays):
        return with_gradients(lambda x: attend(x, case.options | traced, **how), case.lse_gradient, *arrays)

    return run, (traced, inputs, d_out, d_lse)


def references(case, arrays, precision):
    _, (_, inputs, d_out, d_lse) = program(case, arrays)
    keep = dropout_mask(case, inputs["k"].shape[1]) if case.options.get("dropout_rate") else None
    yardstick = functools.partial(with_gradients, lambda x: oracle.plain(x, case.options, keep), case.lse_gradient)
    with jax.default_matmul_precision(precision):
        plain = jax.jit(yardstick)(inputs, d_out, np.nan_to_num(d_lse))
    return plain, *oracle.exact(inputs, case.options, d_out, d_lse, 1.0 if keep is None else keep)


@functools.lru_cache(4)
def _usual_references(case, precision):
    return references(case, None, precision)


def check(case, arrays=None, precision="highest", **how):
    run, arguments = program(case, arrays, **how)
    with jax.default_matmul_precision(precision):
        got = jax.jit(run)(*arguments)
    plain, exact, sizes = references(case, arrays, precision) if arrays else _usual_references(case, precision)
    assert got["out"].dtype == case.dtype and got["lse"].dtype == jnp.float32
    for name, value in exact.items():
        dtype = jnp.float32 if name == "lse" else case.dtype
        assert_accurate(name, got[name], plain[name], value, dtype=dtype, **sizes.get(name, {}))
    return got
