"""`rope_append`, against NumPy."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from jaxattn.lowering.append.operands import AppendOperands, AppendOptions, Held
from jaxattn.lowering.attention.operands import Cache
from jaxattn.ops.append import rope_append
from tests.accuracy import assert_accurate
from tests.rope import oracle


class Case(NamedTuple):
    lengths: tuple[int, ...]
    new: int
    group: int = 2
    kv_heads: int = 2
    dim: int = 16
    turned: int | None = None
    merged: bool = True
    interleaved: bool = False
    norm: bool = False
    fp8: bool = False
    dtype: type = jnp.bfloat16
    page: int = 4
    room: int = 22
    left: int | None = None
    counts: tuple[int, ...] | None = None
    holes: tuple[tuple[int, int], ...] = ()
    lost: tuple[int, ...] = ()


def on_gpu(*args, **kwargs):
    return pytest.param(Case(*args, **kwargs), marks=pytest.mark.gpu)


LLAMA = {"group": 4, "kv_heads": 8, "page": 64, "room": 20_000}
CASES = [
    Case((0, 21, 22, 9, 9, -1), 1, group=9, left=3, holes=((3, 1), (4, 0)), lost=(2, 3, 5)),
    Case(
        (2, 0, 17), 19, kv_heads=5, dim=24, turned=12, merged=False, norm=True, fp8=True, counts=(19, 0, 6), lost=(2,)
    ),
    on_gpu((19_999, 0, 8192, 19_000), 1, dim=128, holes=((3, 290),), lost=(3,), **LLAMA),
    on_gpu((1_000_000,), 2, kv_heads=1, page=1024, room=2**20, dtype=jnp.float16),
    on_gpu((5, 8000), 300, dim=64, counts=(300, 77), **LLAMA),
    on_gpu((5, 8000), 3, dim=128, norm=True, fp8=True, interleaved=True, **LLAMA),
    on_gpu((3, 1), 9, group=32, kv_heads=1, dim=80, turned=32, merged=False, dtype=jnp.float16),
    on_gpu((3, 1), 2, group=3, kv_heads=3, dim=20, turned=0, norm=True, dtype=jnp.float32),
]


@pytest.mark.parametrize("case", CASES)
def test_it_turns_the_tokens_and_writes_only_their_slots(case):
    random, batch, width = np.random.default_rng(0), len(case.lengths), -(-case.room // case.page)
    qkv = random.normal(size=(batch, case.new, case.kv_heads, case.group + 2, case.dim)).astype(case.dtype)
    q, k, v = qkv[..., :-2, :].reshape(batch, case.new, -1, case.dim), qkv[..., -2, :], qkv[..., -1, :]
    table = random.permutation(batch * width).astype(np.int32).reshape(batch, width)
    for hole in case.holes:
        table[hole] = batch * width if hole[0] % 2 else -1
    shape = batch * width, case.page, case.kv_heads, case.dim
    empty = Cache(np.full(shape, 7, case.dtype))
    if case.fp8:
        empty = Cache(np.full(shape, 7, jaxattn.fp8_dtype()), np.ones((*shape[:-1], 1), np.float32))
    frequencies = random.uniform(size=(case.dim if case.turned is None else case.turned) // 2).astype(np.float32)
    weights = tuple(random.normal(size=(2, case.dim)).astype(np.float32)) if case.norm else None
    lengths, counts = np.int32(case.lengths), np.int32(case.counts or [case.new] * batch)
    operands = AppendOperands(
        (qkv,) if case.merged else (q, k, v),
        Held(empty, empty, lengths),
        table,
        case.counts and counts,
        frequencies=frequencies if frequencies.size else None,
        weights=weights,
    )
    options = AppendOptions(case.room, case.left, interleaved=case.interleaved, eps=0.5 if case.norm else None)
    results = jax.jit(lambda x: [rope_append(x, options, implementation=how) for how in ("triton", "xla")])(operands)

    places = lengths[:, None] + np.arange(case.new)
    angles = np.float64(places.astype(np.float32).reshape(-1, 1) * frequencies)
    turning = {"positions": np.arange(places.size).reshape(places.shape), "interleaved": case.interleaved}
    q, k = (
        oracle.fused(x, weight, np.cos(angles), np.sin(angles), case.norm, 0.5, **turning)
        for x, weight in zip((q, k), weights or (None, None), strict=True)
    )
    q[list(case.lost)] = np.nan
    pages = np.full((2, *shape), 7.0)
    for (b, i), place in np.ndenumerate(places):
        if i < counts[b] and 0 <= place < case.room and (b, place // case.page) not in case.holes:
            pages[:, table[b, place // case.page], place % case.page] = k[b, i], v[b, i]

    stored = jaxattn.fp8_dtype() if case.fp8 else case.dtype
    for got, held in jax.device_get(results):
        assert_accurate("q", got, q.astype(case.dtype), q)
        for cache, exact in zip(held[:2], pages, strict=True):
            values = cache.rows.astype(np.float32) * (cache.scales if case.fp8 else 1)
            assert_accurate("pages", values, exact.astype(case.dtype), exact, dtype=stored)
        np.testing.assert_array_equal(held.lengths, np.where(lengths < 0, 2**30, lengths) + counts)
