"""The tables in released/ were saved by the code of release 0.1.0, for `CALLS`. Never write them again.

Their configs are candidates that the rules do not choose, and their times are made up.
"""

import functools
import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import jaxattn
from jaxattn.configs import table_file
from jaxattn.configs.architectures import architecture
from jaxattn.lowering.runtime import target
from jaxattn.tools.tuning.jobs import jobs_of

RELEASED = sorted(Path(__file__).with_name("released").glob("*.json"))


def zeros(*shape, dtype=jnp.bfloat16):
    return jnp.zeros(shape, dtype)


def ints(*shape):
    return zeros(*shape, dtype=jnp.int32)


def fp8(x, *block):
    return jaxattn.quantize(x, block, implementation="xla")


def trained(function, *arrays, **options):
    out, pull = jax.vjp(functools.partial(function, **options), *arrays)
    return pull(out)


def qkv(size=1024, dim=128, dtype=jnp.bfloat16):
    return zeros(2, size, 8, dim, dtype=dtype), *[zeros(2, 1024, 2, dim, dtype=dtype)] * 2


def exactly(function, *arrays):
    with jax.default_matmul_precision("highest"):
        return function(*arrays)


def paged(q, k, v, page=16, **options):
    return jaxattn.paged_attention(q, k, v, ints(4, 2048 // page), ints(4), **options)


def turned(function, *heads, **options):
    table = zeros(256, 32, dtype=jnp.float32)
    return function(*heads, table, table, **options)


attention, gemm = jaxattn.flash_attention, jaxattn.gemm
fused = functools.partial(turned, jaxattn.qk_norm_rope_quant)

CALLS = {
    "causal": lambda: trained(attention, *qkv(), causal=True),
    "window": lambda: trained(attention, *qkv(dim=64), window=(255, 0), deterministic_grad=True),
    "lengths": lambda: attention(*qkv(), q_lengths=ints(2), kv_lengths=ints(2)),
    "bias": lambda: attention(*qkv(), bias=zeros(1, 8, 1024, 1024), mask=zeros(1024, 1024, dtype=bool)),
    "dropout": lambda: attention(*qkv(), dropout_rate=0.1, dropout_key=jax.random.key(0)),
    "float32": lambda: exactly(attention, *qkv(dim=64, dtype=jnp.float32)),
    "fp8 prefill": lambda: attention(*(fp8(x, None) for x in qkv()), causal=True),
    "varlen": lambda: jaxattn.flash_attention_varlen(*(x[0] for x in qkv()), ints(5), ints(5), causal=True),
    "dense decode": lambda: attention(*qkv(1), kv_lengths=ints(2)),
    "paged": lambda: paged(zeros(4, 1, 8, 128), *[zeros(512, 16, 2, 128)] * 2),
    "paged fp8": lambda: paged(zeros(4, 2, 8, 128), *[fp8(zeros(512, 16, 2, 128), 64)] * 2, window=(511, 0)),
    "paged packed": lambda: paged(zeros(24, 8, 64), *[zeros(512, 16, 2, 64)] * 2, cu_seqlens_q=ints(5)),
    "latent": lambda: paged(zeros(4, 1, 128, 576), zeros(128, 64, 1, 576), None, 64, value_dim=512, scale=0.1),
    "sparse": lambda: jaxattn.sparse_attention(zeros(8, 16, 128), zeros(4096, 128), ints(8, 256)),
    "write": lambda: jaxattn.write_pages(zeros(64, 16, 2, 128), zeros(32, 2, 128), ints(32)),
    "write fp8": lambda: jaxattn.write_pages(fp8(zeros(64, 16, 2, 128), 32), zeros(32, 2, 128), ints(32)),
    "gemm": lambda: trained(gemm, zeros(256, 512), zeros(512, 1152)),
    "gemm bias": lambda: gemm(zeros(64, 512), zeros(512, 640), bias=zeros(640), out_dtype=jnp.float32),
    "gemm gelu": lambda: gemm(zeros(64, 512), zeros(512, 640), bias=zeros(640), activation="gelu"),
    "gemm swiglu": lambda: gemm(zeros(64, 512), zeros(640, 512), transpose_b=True, activation="swiglu"),
    "gemm batch": lambda: jax.vmap(gemm)(zeros(3, 64, 512), zeros(3, 512, 640)),
    "gemm float32": lambda: exactly(gemm, zeros(64, 512, dtype=jnp.float32), zeros(512, 640, dtype=jnp.float32)),
    "gemm rows": lambda: gemm(fp8(zeros(64, 512), None), fp8(zeros(640, 512), None), transpose_b=True),
    "gemm blocks": lambda: gemm(fp8(zeros(64, 512), 128), fp8(zeros(640, 512), 128, 128), transpose_b=True),
    "gemm fp8 weights": lambda: gemm(zeros(64, 512), fp8(zeros(640, 512), 128), transpose_b=True),
    "rope": lambda: turned(jaxattn.rope, zeros(256, 8, 128), interleaved=True),
    "norm and rope": lambda: trained(fused, zeros(256, 8, 64), zeros(256, 2, 64), q_weight=zeros(64)),
    "rope to fp8": lambda: fused(
        zeros(256, 8, 128), zeros(256, 2, 128), rotate="last", k_dtype=jaxattn.fp8_dtype(), group_size=32
    ),
    "quantize rows": lambda: jaxattn.quantize(zeros(256, 1024), (128,)),
    "quantize blocks": lambda: jaxattn.quantize(zeros(256, 1024), (32, 32)),
    "quantize whole": lambda: jaxattn.quantize(zeros(256, 1024), (None, None)),
}


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: path.stem)
def test_every_entry_still_applies(path, folder):
    shutil.copy(path, folder)
    table = json.loads(path.read_text())
    entries, used = {table_file.entry_key(entry): entry for entry in table["entries"]}, set()
    with target.assume(table["arch"], table["units"]):
        for name, call in CALLS.items():
            keys = [job.key for job in jobs_of(call, ())]
            assert set(keys) <= entries.keys(), name
            used.update(keys)
            records = jaxattn.explain(call)
            assert {(record.source, record.reason[:10]) for record in records} == {("tuned", "your table")}, name
            chosen = [table_file.config_fields(record.config) if record.config else {} for record in records]
            for entry in map(entries.get, keys):
                stored = entry["config"] if entry["use"] == "config" else {}
                assert any(stored.items() <= fields.items() and bool(stored) == bool(fields) for fields in chosen), name
    assert used == {key for key, entry in entries.items() if "failure" not in entry}


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: path.stem)
def test_saving_keeps_all_of_it(path, folder):
    copy, before = Path(shutil.copy(path, folder)), json.loads(path.read_text())
    table_file.save(copy, architecture(before["arch"], before["units"]), before["setups"]["1"], [])
    after = json.loads(copy.read_text())
    assert sorted(map(json.dumps, after.pop("entries"))) == sorted(map(json.dumps, before.pop("entries")))
    assert after == before
