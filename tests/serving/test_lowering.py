"""Lowering and compiling the serving kernels for GPUs that are not here."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest

import jaxattn
from jaxattn.configs.architectures import ARCHITECTURES
from jaxattn.lowering.runtime import compiler, target
from jaxattn.tools.bench import decode, listed
from tests.serving.cases import E8M0, FNUZ
from tests.serving.test_write import decode_loop
from tests.targets import lowered_for, on

SHAPES = {case.name: case.call for case in listed.cases("decode")}


def lowered(function, arguments, arch, monkeypatch, **jit):
    return lowered_for(arch, jax.jit(lambda *x: function(*x), **jit), arguments, monkeypatch).as_text()


def loop_arguments(**scheme):
    pages, x = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((4096, 16, 2, 64), (3, 2, 64)))
    if scheme:
        pages = jax.eval_shape(lambda x: jaxattn.quantize(x, (None,), **scheme), pages)
    return pages, x, jax.ShapeDtypeStruct((3, 64), jnp.int32)


@pytest.mark.parametrize("arch", on(*ARCHITECTURES))
def test_a_decode_loop_lowers_to_two_kernels(arch, monkeypatch):
    assert lowered(decode_loop, loop_arguments(), arch, monkeypatch).count("@triton_kernel_call") == 2


@pytest.mark.parametrize("arch", on("sm90", "gfx950"))
def test_only_kernels_touch_the_cache_and_they_write_it_in_place(arch, monkeypatch):
    """Even in a flavour of FP8 that the chip lacks."""
    text = lowered(decode_loop, loop_arguments(dtype=FNUZ, scale_dtype=E8M0), arch, monkeypatch, donate_argnums=0)
    users = [line for line in text.splitlines() if "4096x16x2x" in line and " = stablehlo." in line]
    free = {"while", "reshape", "optimization_barrier"}
    assert {re.search(r"stablehlo\.(\w+)", line)[1] for line in users} <= {"custom_call", *free}
    [write] = (line for line in users if "custom_call" in line)
    assert len(re.findall("stablehlo.output_operand_alias", write)) == 2 and text.count("tf.aliasing_output") == 2


def launch_of(name, way, arch, **how):
    with target.assume(arch):
        serving = decode.ways(SHAPES[name])[way]
        return jaxattn.explain(functools.partial(serving.forward, **how), serving.like(), arch=arch)[0].launch


@pytest.mark.lowering("cuda")
@pytest.mark.parametrize(
    ("name", "way", "loads"),
    [("batch", "ours", 16), ("batch", "page16", 16), ("batch", "fp8_page64", 16), ("gpt-oss", "fp8_page16", 8)],
)
def test_sm90_fetches_blocks_ahead_in_16_byte_loads(name, way, loads):
    """Small changes make Triton lose track of alignment or give up pipelining, and nothing else shows it."""
    compiled = compiler.compile_launch(launch_of(name, way, "sm90"))
    sass = compiled.asm["sass"]
    copies = re.findall(r"LDGSTS\.E\.BYPASS(?:\.LTC128B)?\.128", sass)
    assert len(copies) >= 3 * loads  # Two blocks or more before the loop, and one in it
    assert not re.search(r"\b(LDL|STL)\b", sass)


@pytest.mark.lowering("cuda")
@pytest.mark.parametrize("cuda_12", [False, True])
def test_copies_of_the_cache_take_a_policy_only_from_an_assembler_that_gets_it_right(cuda_12, monkeypatch):
    monkeypatch.setattr(compiler, "for_cuda_12", lambda arch: cuda_12)
    jax.clear_caches()
    code = compiler.compile_launch(launch_of("batch", "fp8_page16", "sm90")).asm
    jax.clear_caches()
    assert ("L2::cache_hint" in code["ptx"]) != cuda_12 and "desc[UR1]" not in code["sass"]


@pytest.mark.lowering("cuda")
def test_sm90_reads_narrow_fp8_rows_in_whole_lines_and_widens_them_cheaply():
    narrow, wide = (launch_of(name, "fp8_page16", "sm90") for name in ("gpt-oss", "batch"))
    code = compiler.compile_launch(narrow).asm["ptx"]
    assert code.count(".L2::128B") == code.count("cp.async.cg") > 0
    assert "L2::128B" not in compiler.compile_launch(wide).asm["ptx"]
    sass = compiler.compile_launch(narrow).asm["sass"]
    assert "LTC128B" in sass
    step = sass[sass.index("E4M3.UNPACK") : sass.rindex("E4M3.UNPACK")]  # Without the schedule and the merge
    assert step.count("LOP3") < step.count("E4M3.UNPACK")


@pytest.mark.lowering("cuda")
@pytest.mark.parametrize(("config", "loads"), [(None, 2 * 36), (jaxattn.DecodeAttention(64, 32, 8, 4), 3 * 9)])
def test_sm90_latent_mmas_stay_asynchronous(config, loads):
    sass = compiler.compile_launch(launch_of("mla", "ours", "sm90", config=config)).asm["sass"]
    assert sass.count("LDGSTS.E.BYPASS.128") >= loads
    assert 36 < sass.count("HGMMA") <= 44 and sass.count("WARPGROUP.DEPBAR") < 8  # q·k takes 36, and is done once.


@pytest.mark.parametrize("arch", on("sm90", "gfx942"))
def test_fp8_prefill_multiplies_in_fp8(arch):
    text, instruction = {"sm90": ("sass", "QGMMA"), "gfx942": ("amdgcn", "_fp8_fp8")}[arch]
    assert instruction in compiler.compile_launch(launch_of("b1-h32-s4096-d128", "fp8", arch)).asm[text]


@pytest.mark.parametrize("arch", on("sm86", "gfx1100"))
def test_latent_attention_fits_the_smallest_chips(arch):
    assert compiler.compile_launch(launch_of("mla", "ours", arch)).metadata.shared <= ARCHITECTURES[arch].shared_memory
