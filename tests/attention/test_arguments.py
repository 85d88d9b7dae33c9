"""Bad arguments are refused while tracing, by name."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattn
from jaxattn import HopperAttention, HopperAttentionGrad, PortableAttention, PortableAttentionGrad
from tests.attention.cases import ints


def zeros(*shape, dtype=jnp.bfloat16):
    return np.zeros(shape, dtype)


GOOD = {"q": zeros(2, 8, 4, 16), "k": zeros(2, 8, 2, 16), "v": zeros(2, 8, 2, 16)}
WIDE = dict.fromkeys("qkv", zeros(1, 8, 1, 256))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"q": zeros(8, 16)}, r"q must have shape \[\.\.\., Sq, Hq, D\], got \(8, 16\)"),
        ({"k": zeros(8, 2, 16)}, r"k must have shape \[2, Sk, Hkv, 16\]"),
        ({"k": zeros(2, 8, 2, 32)}, r"k must have shape .* got \(2, 8, 2, 32\)"),
        ({"v": zeros(2, 9, 2, 16)}, r"v must have shape \[2, 8, 2, Dv\]"),
        ({"q": zeros(2, 8, 3, 16)}, "q has 3 heads, which must be a multiple of the 2"),
        ({"v": zeros(2, 8, 2, 0)}, "v must have a head dim of at least 1"),
        ({"k": zeros(2, 8, 2, 16, dtype=np.float32)}, "k must have the dtype of q, bfloat16, got float32"),
        ({"q": zeros(2, 8, 4, 16, dtype=np.int32)}, "q must be of floating type, got int32"),
        ({"v": zeros(2, 8, 2, 16, dtype=jnp.float8_e4m3fn)}, "v is a bare float8_e4m3fn array.*Quantized"),
        ({"q": "text"}, "q must be an array"),
        ({"causal": 2}, "causal must be a static True or False"),
        ({"scale": zeros(2)}, "scale must be a scalar"),
        ({"scale": float("nan")}, "scale must be finite"),
        ({"window": 4}, r"window must be a pair.*\(W - 1, 0\)"),
        ({"window": (-1, 0)}, "window sizes must not be negative"),
        ({"window": (1.5, 0)}, "window must be of integer type"),
        ({"q_offset": ints(1, 2, 3)}, r"q_offset must be a scalar or have shape \(2,\)"),
        ({"kv_lengths": 3}, r"kv_lengths must have shape \(2,\)"),
        ({"causal": True, "q_lengths": ints(1, 2)}, "q_lengths without kv_lengths"),
        ({"causal": True, "kv_lengths": ints(1, 2)}, "kv_lengths without q_lengths"),
        ({"window": (2, None), "kv_lengths": ints(1, 2)}, "kv_lengths without q_lengths"),
        ({"alibi_slopes": zeros(4), "q_lengths": ints(1, 2)}, "q_lengths without kv_lengths"),
        ({"segment_ids": zeros(8, dtype=int)}, r"segment_ids must have shape \(2, 8\)"),
        ({"segment_ids": zeros(2, 4, dtype=int), "q": zeros(2, 4, 4, 16)}, "segment_ids must be a pair"),
        ({"mask": zeros(8, 8)}, "mask must be of boolean type"),
        ({"mask": zeros(4, 8, 8, dtype=bool)}, r"mask must have shape \(2, 4, 8, 8\) or \(8, 8\)"),
        ({"bias": zeros(2, 2, 8, 8)}, r"bias must have shape .* got \(2, 2, 8, 8\)"),
        ({"bias": zeros(8, 8, dtype=bool)}, "bias must be of floating type"),
        ({"sinks": zeros(2)}, r"sinks must have shape \(4,\)"),
        ({"softcap": 0}, "softcap must be positive"),
        ({"softcap": zeros()}, "softcap must be a static Python number"),
        ({"dropout_rate": 1.0}, "dropout_rate must be at least 0 and below 1"),
        ({"dropout_rate": 0.1}, "dropout_key must be given"),
        ({"dropout_rate": 0.1, "dropout_key": 3}, "dropout_key must be one JAX random key"),
        ({"implementation": "cudnn"}, "implementation must be None"),
        ({"implementation": "triton", "v": zeros(2, 8, 2, 300)}, "head dims up to 256, got 300"),
        ({"implementation": "xla", "config": PortableAttention()}, "config chooses a kernel"),
        ({"config": {"block_q": 64}}, "config must be one of"),
        ({"config": (PortableAttentionGrad(), None)}, "config must be one of DecodeAttention, HopperAttention, Port"),
        ({"config": PortableAttention(block_q=48)}, r"block_q must be one of \(16, "),
        ({"config": PortableAttention(256, 256, stages=4), **WIDE}, r"needs .* KiB of shared memory, and sm90 has 227"),
        ({"config": HopperAttention(), **WIDE}, "registers"),
        ({"config": HopperAttention(), **dict.fromkeys("qkv", zeros(8, 1, 20))}, "multiples of 8"),
        ({"config": HopperAttentionGrad(128), "deterministic_grad": True}, "fuse_dq adds in no fixed order"),
    ],
)
def test_flash_attention(bad, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxattn.explain(lambda: jaxattn.flash_attention(**GOOD | bad), arch="sm90")


def test_a_config_for_another_chip():
    with pytest.raises(ValueError, match="needs an sm90 GPU, and the target is gfx942"):
        jaxattn.explain(lambda: jaxattn.flash_attention(**GOOD, config=HopperAttention()), arch="gfx942")


def test_a_config_field_of_the_wrong_type():
    with pytest.raises(TypeError, match=r"PortableAttention\.block_q must be int, got 64\.0"):
        PortableAttention(block_q=64.0)


def test_static_options_cannot_be_traced():
    with pytest.raises(TypeError, match="causal must be a static"):
        jax.jit(jaxattn.flash_attention)(**GOOD, causal=True)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (GOOD, r"q must have shape \[T, Hq, D\]"),
        ({"cu_seqlens_q": ints()}, r"cu_seqlens_q must have shape \[B \+ 1\]"),
        ({"cu_seqlens_k": ints(0, 4, 8)}, r"cu_seqlens_k must have shape \(2,\)"),
    ],
)
def test_varlen(bad, message):
    good = {name: x[0] for name, x in GOOD.items()} | {"cu_seqlens_q": ints(0, 8), "cu_seqlens_k": ints(0, 8)}
    with pytest.raises(ValueError, match=message):
        jaxattn.flash_attention_varlen(**good | bad)


def test_bad_cu_seqlens_stay_in_bounds():
    q = np.ones((70, 1, 16), jnp.bfloat16)
    attend = jax.jit(lambda *bounds: jaxattn.flash_attention_varlen(q, q, q, *bounds, implementation="triton"))
    out = np.float32(attend(ints(-5, 60, 20, 999), ints(-9, 30, -1, 2**31 - 1)))
    assert (out[:60] == 1).all() and np.isnan(out[60:]).all()
