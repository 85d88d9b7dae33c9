"""Paged batches whose unused rows hold NaN and whose unused table entries hold rubbish, and the right results."""

import contextlib
import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

import jaxattn
from jaxattn.lowering.runtime import target
from tests.accuracy import assert_accurate
from tests.attention import oracle

E4M3, FNUZ, E8M0 = jnp.float8_e4m3fn, jnp.float8_e4m3fnuz, jnp.float8_e8m0fnu


def chip(name):
    """On a CPU, interprets that chip's tilings and FP8 flavour. A GPU runs its own."""
    return target.assume(name) if jax.default_backend() == "cpu" else contextlib.nullcontext()


def quantised(x, block, dtype=E4M3, scale_dtype=np.float32):
    """In NumPy. Returns the `Quantized`, and the float64 numbers that it stands for. NaN stays, in its scale too."""
    x = np.asarray(x, np.float64)
    sizes = [size or n for size, n in zip((1,) * (x.ndim - len(block)) + block, x.shape, strict=True)]
    amax = np.abs(x)
    for axis, size in enumerate(sizes):
        amax = np.fmax.reduceat(amax, range(0, x.shape[axis], size), axis)
    scales = amax / float(jnp.finfo(dtype).max)
    scales = (2 ** np.ceil(np.log2(scales)) if scale_dtype == E8M0 else scales).astype(scale_dtype)
    spread = scales.astype(np.float64)[np.ix_(*(np.arange(n) // size for n, size in zip(x.shape, sizes, strict=True)))]
    values = (x / spread).astype(dtype)
    return jaxattn.Quantized(values, scales, block), values.astype(np.float64) * spread


def check_dense(got, q, k, v, options, dtype, keep=None):
    """Holds `(out, lse)` to the oracle. `q`, `k` and `v` are float64, with one batch axis."""
    zeros = np.zeros((*q.shape[:-1], v.shape[-1]))
    exact, _ = oracle.exact({"q": q, "k": k, "v": v}, options, zeros, zeros[..., 0], 1.0 if keep is None else keep)
    plain = jax.jit(lambda x: oracle.plain(x, options, keep))(
        {"q": q.astype(dtype), "k": k.astype(dtype), "v": v.astype(dtype)}
    )
    assert got[0].dtype == dtype and got[1].dtype == jnp.float32
    for name, x, yardstick in zip(("out", "lse"), got, plain, strict=True):
        assert_accurate(name, x, yardstick, exact[name])


@dataclass
class Batch:
    """`q_lengths` makes a padded batch, and `packed` one with `cu_seqlens_q`."""

    kv_lengths: tuple
    page_size: int = 16
    q_size: int = 1
    q_lengths: tuple | None = None
    packed: bool = False
    heads: tuple = (4, 2)
    dims: tuple = (32, 32)
    latent: bool = False
    dtype: type = jnp.bfloat16
    fp8: tuple = ()
    """The arguments of `quantised`, for the keys and for the values."""
    holes: tuple = ()
    """Entries of the table, in use, that point outside the cache."""
    options: dict | None = None

    def __post_init__(self):
        rng, lengths, size = np.random.default_rng(0), np.array(self.kv_lengths), self.page_size
        count, width = len(lengths), -(-lengths.max() // size) + 1
        self.options = self.options or {}
        self.counts = np.array(self.q_lengths or [self.q_size] * count)
        order = rng.permutation(count * width).reshape(count, width)
        order[-1, 0] = order[0, 0]  # A shared prefix
        keys = np.arange(width * size)
        first = lengths - self.counts - self.options.get("window", (10**6,))[0]
        used = (keys < lengths[:, None]) & (keys >= first[:, None])
        slots = np.repeat(order, size, 1) * size + keys % size
        self.table = np.where(
            used.reshape(count, width, size).any(-1), order, rng.integers(-(2**31), 2**31, order.shape)
        )
        self.table = self.table.astype(np.int32)
        for i, hole in enumerate(self.holes):
            self.table[hole] = (-1, order.size)[i % 2]
        self.mask = used & np.repeat(self.table == order, size, 1)

        self.pages, self.dense = [], []
        for dim, fp8 in zip(self.dims, self.fp8 or ((), ()), strict=True):
            rows = np.full((slots.size, self.heads[1], dim), np.nan)
            live = slots[self.mask]
            rows[live] = rng.normal(size=rows[live].shape) * rng.uniform(0.3, 2, (len(live), self.heads[1], 1))
            pages = rows.reshape(-1, size, *rows.shape[1:]).astype(self.dtype)
            pages, numbers = quantised(pages, *fp8) if fp8 else (pages, pages.astype(np.float64))
            self.pages.append(pages)
            self.dense.append(np.where(self.mask[..., None, None], numbers.reshape(rows.shape)[slots], 0))
        if self.latent:
            self.pages[1], self.dense[1] = None, self.dense[0][..., : self.dims[1]]
        self.real = np.arange(max(self.q_size, *self.counts)) < self.counts[:, None]
        self.q = rng.normal(size=(*self.real.shape, self.heads[0], self.dims[0])).astype(self.dtype)
        self.q[~self.real] = np.nan

    def call(self, **settings):
        """A function that gives `(out, lse)`, and its arguments."""
        q, traced = self.q, {}
        if self.packed:  # With a token before the first sequence, and three after the last
            q = np.pad(q[self.real], [(1, 3), (0, 0), (0, 0)], constant_values=np.nan)
            traced["cu_seqlens_q"] = np.cumsum([1, *self.counts], dtype=np.int32)
        elif self.q_lengths:
            traced["q_lengths"] = self.counts
        static = {**self.options, **settings, "value_dim": self.dims[1] if self.latent else None}
        tables = jax.tree.map(jnp.asarray, static.pop("tables", {}))
        static |= {
            name: functools.partial(static[name], jnp, tables) for name in static.keys() & {"mask_fn", "score_fn"}
        }

        def run(*arrays):
            return jaxattn.paged_attention(*arrays[:-1], **arrays[-1], **static, return_lse=True)

        return run, (q, *self.pages, self.table, np.array(self.kv_lengths, np.int32), traced)

    def check(self, got):
        got = [np.asarray(x) for x in got]
        if self.packed:
            for i, idle in enumerate((0, -np.inf)):
                assert np.all(got[i][[0, -3, -2, -1]] == idle)
                tokens, got[i] = got[i][1:-3], np.full((*self.real.shape, *got[i].shape[1:]), idle, got[i].dtype)
                got[i][self.real] = tokens
        lengths = {"q_lengths": self.counts, "kv_lengths": np.array(self.kv_lengths)}
        options = {**self.options, **lengths, "causal": True, "mask": self.mask[:, None, None]}
        check_dense(got, self.q.astype(np.float64), *self.dense, options, self.dtype)


def per_head(heads, low, high):
    return np.linspace(low, high, heads, dtype=np.float32)


def everything(heads):
    return {
        "window": (37, 0),
        "softcap": 5.0,
        "sinks": per_head(heads, -1, 3),
        "alibi_slopes": per_head(heads, 0.01, 0.2),
    }


def case(**fields):
    return functools.partial(Batch, **fields)


CASES = {
    "decode": case(kv_lengths=(150, 0, 1, 64, 77), holes=((0, 2), (4, 1))),
    "speculative": case(
        kv_lengths=(100, 2, 66, 30),
        q_size=4,
        q_lengths=(4, 3, 2, 0),
        page_size=5,
        heads=(6, 2),
        dims=(80, 24),
        options=everything(6),
    ),
    "mixed": case(
        kv_lengths=(90, 70, 9, 33),
        q_lengths=(1, 45, 0, 2),
        packed=True,
        page_size=1,
        dtype=jnp.float32,
        options={"sinks": per_head(4, -1, 3), "scale": -0.3},
    ),
    "fp8": case(
        kv_lengths=(130, 17), q_size=2, page_size=64, fp8=(((None,),), ((16,), FNUZ, E8M0)), options=everything(4)
    ),
    "fp8-whole-cache": case(
        kv_lengths=(70, 17), dtype=jnp.float16, fp8=(((None, None, 1, None), FNUZ), ((None,) * 4,))
    ),
    "latent": case(kv_lengths=(70, 33), heads=(20, 1), dims=(576, 512), latent=True, options={"scale": 0.05}),
    "latent-fp8": case(
        kv_lengths=(70, 33),
        heads=(4, 1),
        dims=(88, 48),
        latent=True,
        dtype=jnp.float16,
        fp8=(((32,),), ()),
        options={"scale": 0.1},
    ),
}
