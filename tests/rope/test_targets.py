"""Selection and compilation of the RoPE and quantising kernels for each architecture, and the benchmark command."""

import csv
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from jaxattn import explain, qk_norm_rope_quant, quantize
from jaxattn.configs import quantize as quantize_configs
from jaxattn.configs import rope as rope_configs
from jaxattn.configs.architectures import ARCHITECTURES
from jaxattn.lowering.runtime import compiler, target
from jaxattn.tools.bench import rope as bench
from jaxattn.tools.cli import app
from tests.rope.oracle import E4M3, E8M0, FNUZ
from tests.targets import on

TARGETS = ("sm80", "sm90", "gfx90a", "gfx942", "gfx950", "gfx1250", "gfx1100", "gfx1201")


@st.composite
def layouts(draw):
    dim = draw(st.integers(2, 130) | st.sampled_from([64, 80, 96, 128, 192, 256, 512, 576, 4095, 4096]))
    divisors = [n for n in range(1, dim + 1) if dim % n == 0]
    rotary = 2 * draw(st.integers(1, dim // 2) | st.sampled_from([max(n // 2, 1) for n in divisors]))
    start = draw(st.sampled_from([0, dim - rotary]))
    return rope_configs.head_layout(dim, start, rotary, draw(st.booleans()), draw(st.sampled_from(divisors)))


@given(layouts())
def test_a_layout_keeps_groups_together_and_pairs_a_span_apart(head):
    channel = np.arange(head.dim)
    slot = channel // head.run * head.pitch + channel % head.run
    assert slot[-1] < head.slots and head.slots.bit_count() == head.group_slots.bit_count() == 1
    blocks = (slot // head.group_slots).reshape(-1, head.group)
    assert (blocks == blocks[:, :1]).all() and len(set(blocks[:, 0])) == len(blocks)
    if head.span:
        turning = slot[head.start : head.start + head.rotary]
        first, second = turning.reshape(-1, 2).T if head.interleaved else turning.reshape(2, -1)
        np.testing.assert_array_equal(first ^ head.span, second)


@given(layouts(), st.integers(1, 2**20), st.integers(1, 200), st.sampled_from([2, 4]), st.booleans())
def test_the_rope_rule_is_always_legal(head, length, heads, itemsize, quantised):
    problem = rope_configs.RopeProblem(1, length, (heads, 1), head, itemsize, quantised)
    for arch in ARCHITECTURES.values():
        config = rope_configs.rule(problem, arch).config
        assert config.broken_limit(problem, arch) is None if config else not head.span and head.dim > 512


@given(st.integers(1, 2**33), st.none() | st.tuples(st.integers(1, 128), st.integers(1, 256)))
def test_the_quantize_rule_is_always_legal(size, block):
    problem = quantize_configs.QuantizeProblem(size, 256, block)
    for arch in ARCHITECTURES.values():
        assert quantize_configs.rule(problem, arch).config.broken_limit(problem, arch) is None


def shaped(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def every_kernel(q, k, weight, table):
    """Each writes both flavours of FP8, if it writes any."""
    fused = functools.partial(qk_norm_rope_quant, cos=table, sin=table)
    results, pull = jax.vjp(lambda q, weight: fused(q, k, q_weight=weight, interleaved=True)[0], q, weight)
    return [
        fused(q, k, k_weight=weight, q_dtype=E4M3, k_dtype=FNUZ, group_size=32, scale_dtype=E8M0),
        pull(results),
        [quantize(k, block, dtype=dtype) for block in ((32,), (None,) * 3) for dtype in (E4M3, FNUZ)],
    ]


SHAPES = shaped(16, 8, 128), shaped(16, 2, 128), shaped(128), shaped(64, 32, dtype=jnp.float32)


@pytest.mark.lowering("cuda")
@pytest.mark.parametrize("arch", TARGETS)
def test_every_kernel_compiles_without_spills(arch):
    records = explain(every_kernel, *SHAPES, arch=arch)
    assert {record.kernel for record in records} == {
        "rope_forward",
        "rope_backward",
        "quantize_blocks",
        "quantize_scaled",
    }
    for record in records:
        code = compiler.compile_launch(record.launch).asm
        assert code["cubin"] if arch.startswith("sm") else ".vgpr_spill_count: 0" in code["amdgcn"]


@pytest.mark.parametrize("arch", on(*TARGETS[1:]))
def test_lowering(arch):
    platform = ARCHITECTURES[arch].platform
    with target.assume(arch):
        text = jax.jit(every_kernel).trace(*SHAPES).lower(lowering_platforms=(platform,)).as_text()
    assert len(re.findall(r"custom_call @\w*triton", text)) == 7


@pytest.mark.lowering("cuda")
@pytest.mark.parametrize(("name", "wide"), [("dsv4-h16-g64-e8m0", [".v4.b32"]), ("qwen3-8b", [".v4.b32", ".v2.b32"])])
def test_stores_are_wide_and_tiles_stay_in_registers(name, wide):
    """16 bytes a thread, or 8 for an FP8 k next to a plain q."""
    call = next(case.call for case in bench.cases(8192) if case.name == name)
    [record] = explain(call.forward, call.like(), arch="sm90")
    compiled = compiler.compile_launch(record.launch)
    stores = re.findall(r"st\.global(\S+)", compiled.asm["ptx"])
    steps = [tiling.steps for tiling in record.launch.arguments[-3:-1]]
    scale_stores = sum(count for count, operand in zip(steps, "qk", strict=True) if operand in call.fp8)
    assert len([store for store in stores if store not in wide]) == scale_stores < len(stores)
    assert compiled.metadata.shared <= 256  # Only scales pass through it.


def test_bench_command(tmp_path):
    path = tmp_path / "rows.csv"
    result = CliRunner().invoke(app, ["bench", "rope", "--tokens", "4", "--only", "llama", "--csv", str(path)])
    assert result.exit_code == 0 and "Copy bandwidth" in result.output and "over jnp: geomean" in result.output
    rows = list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))
    assert [row["case"] for row in rows] == ["llama", "llama-backward"] and float(rows[0]["GB/s"]) > 0
    assert CliRunner().invoke(app, ["bench", "rope", "--only", "gpt"]).exit_code == 2
