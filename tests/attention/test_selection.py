"""Which kernel runs where."""

import subprocess
import sys

import hypothesis
import jax
import jax.numpy as jnp
import pytest
from hypothesis import strategies as st

import jaxattn
from jaxattn.configs.architectures import ARCHITECTURES, architecture
from jaxattn.configs.attention.problem import AttentionProblem
from jaxattn.lowering.attention import families
from jaxattn.lowering.runtime import target


def explain(batch=2, size=4096, heads=8, dim=128, dtype=jnp.bfloat16, arch="sm90", q_size=None, **options):
    k = jax.ShapeDtypeStruct((batch, size, heads, dim), dtype)
    q = k.update(shape=(batch, q_size or size, heads, dim))
    gradient = jax.grad(lambda *x: jaxattn.flash_attention(*x, **options).sum(), (0, 1, 2))
    return jaxattn.explain(gradient, q, k, k, arch=arch)


@st.composite
def problems(draw):
    kv_heads, sizes, dims = draw(st.integers(1, 64)), st.integers(1, 200_000), st.integers(1, 256)
    dims |= st.integers(1, 32).map(lambda x: 8 * x)
    return AttentionProblem(
        *(draw(st.integers(1, 300)), draw(sizes), draw(sizes), kv_heads * draw(st.integers(1, 8)), kv_heads),
        *(draw(dims), draw(dims), draw(st.sampled_from([2, 4]))),
        upper=draw(st.none() | st.integers(-100, 100)),
        lower=draw(st.none() | st.integers(-5000, 0)),
        bias_itemsize=draw(st.sampled_from([0, 2, 4])),
        **{flag: draw(st.booleans()) for flag in ("exact", "irregular", "mask", "dropout", "deterministic")},
    )


@hypothesis.settings(max_examples=300)
@hypothesis.given(problems())
def test_every_rule_gives_a_legal_config(problem):
    for arch in map(architecture, [*ARCHITECTURES, "sm75", "sm121", "gfx908", "gfx1151"]):
        for registry in (families.FORWARD, families.BACKWARD):
            config = registry.select(problem, arch).config
            if config is None:  # Plain JAX, where even the smallest tiles are too large.
                assert arch.shared_memory <= 99 * 1024 and problem.itemsize == 4 and problem.widest > 128
            else:
                assert config.broken_limit(problem, arch) is None


def test_sm90_runs_its_own_kernels_where_they_can():
    assert explain()[0].kernel == "attention_forward_sm90"
    for record in [*explain(dtype=jnp.float32), *explain(dim=20), *explain(arch="sm80"), *explain(arch="gfx950")]:
        assert record.config.portable and record.source == "rule"
    assert "multiples of 8" in explain(dim=20)[0].reason


def test_head_dims_over_256_go_to_plain_jax():
    assert [(record.kernel, record.config) for record in explain(dim=512)] == [("xla", None)] * 2


@pytest.mark.parametrize("arch", ["sm80", "sm90", "gfx942"])
def test_keys_are_split_only_when_units_would_idle(arch):
    assert explain(arch=arch)[0].config.splits == 1
    record = explain(batch=1, size=65536, q_size=64, heads=4, arch=arch)[0]
    assert ARCHITECTURES[arch].units / 2 < record.programs <= ARCHITECTURES[arch].units


def test_a_forced_config_is_reported_as_such():
    config = jaxattn.PortableAttention(32, 32)
    forward, *backward = explain(config=config)
    assert (forward.config, forward.source) == (config, "forced") and {r.source for r in backward} == {"rule"}


def test_explain_prints_as_a_table():
    explanation = explain()
    assert "attention_forward_sm90" in repr(explanation) and "attention_forward_sm90" in explanation._repr_html_()


def test_architecture_names():
    assert architecture("gfx942:sramecc+:xnack-") == ARCHITECTURES["gfx942"]
    assert architecture("gfx942", units=228).units == 228
    with pytest.raises(ValueError, match="'h100' is not a GPU architecture"):
        explain(arch="h100")


def test_the_environment_names_the_target_where_there_is_no_device(monkeypatch):
    monkeypatch.setattr(target, "local_gpu", lambda: None)
    assert explain(arch=None)[0].kernel == "xla"
    monkeypatch.setenv("JAXATTN_ARCH", "gfx1201")
    assert explain(arch=None)[0].arch == "gfx1201"
    monkeypatch.setenv("JAXATTN_ARCH", "hopper")
    with pytest.raises(ValueError, match="JAXATTN_ARCH: 'hopper'"):
        explain(arch=None)


def test_explain_reaches_a_function_that_was_already_jitted():
    attend, x = jax.jit(jaxattn.flash_attention), jax.ShapeDtypeStruct((1, 256, 2, 64), jnp.bfloat16)
    assert [jaxattn.explain(attend, x, x, x, arch=arch)[0].arch for arch in ("sm90", "gfx942")] == ["sm90", "gfx942"]


def test_import_starts_no_backend_and_the_cpu_needs_no_triton():
    script = """
import sys
sys.modules.update(triton=None, jax_triton=None, flax=None)
import jaxattn, jax._src.xla_bridge as bridge
assert not bridge.backends_are_initialized()
import jax
jax.config.update("jax_platforms", "cpu")
x = jax.numpy.ones((8, 1, 8))
jax.grad(lambda q: jaxattn.flash_attention(q, x, x, causal=True).sum())(x)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
