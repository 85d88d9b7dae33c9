"""Lowering and compiling for GPUs that are not here."""

import re

import jax
import pytest

import jaxattn
from jaxattn.configs.architectures import ARCHITECTURES
from jaxattn.lowering.runtime import compiler, target
from tests.attention.cases import CASES, program
from tests.attention.cases import case as make_case
from tests.targets import lowered_for, on

TRAINING = make_case(2, 4096, heads=(8, 2), dims=(128, 128), causal=True)


def abstract(case):
    run, arguments = program(case)
    return run, jax.eval_shape(lambda: arguments)


def lower(case, arch, monkeypatch):
    run, arguments = abstract(case)
    text = lowered_for(arch, jax.jit(run), arguments, monkeypatch).as_text()
    assert text.count("custom_call @triton_kernel_call") == len(jaxattn.explain(run, *arguments)) >= 4


@pytest.mark.parametrize("arch", on(*ARCHITECTURES))
def test_training_lowers_to_triton_calls(arch, monkeypatch):
    lower(TRAINING, arch, monkeypatch)


@pytest.mark.parametrize("arch", on("sm90", "gfx942"))
@pytest.mark.parametrize("name", ["everything-64", "everything-192", "packed-unequal", "key-bias"])
def test_every_option_lowers(name, arch, monkeypatch):
    lower(CASES[name], arch, monkeypatch)


@pytest.mark.parametrize("arch", on("gfx950"))
def test_a_mask_is_kept_out_of_the_pipeliner(arch, monkeypatch):
    lower(CASES["block-mask"], arch, monkeypatch)
    run, arguments = program(CASES["block-mask"], config=jaxattn.PortableAttention(stages=2))
    with pytest.raises(ValueError, match="with a mask, stages must be 1 on gfx950"):
        jaxattn.explain(run, *arguments)


@pytest.mark.parametrize("arch", on(*ARCHITECTURES))
def test_the_largest_tiles_fit_shared_memory(arch, monkeypatch):
    lower(CASES["float32-bias-256"], arch, monkeypatch)


@pytest.mark.lowering("cuda")
def test_lowering_with_no_target_says_how_to_name_one(monkeypatch):
    monkeypatch.setattr(target, "local_gpu", lambda: None)
    run, arguments = abstract(CASES["full"])
    with pytest.raises(ValueError, match="JAXATTN_ARCH=sm90"):
        jax.jit(run).trace(*arguments).lower(lowering_platforms=("cuda",))


@pytest.mark.lowering("cuda")
@pytest.mark.parametrize("dims", [(64, 64), (128, 128), (256, 256)])
def test_sm90_mmas_stay_asynchronous(dims):
    """When ptxas cannot keep them in flight it waits after each one, which halves the speed and nothing else shows."""
    run, arguments = abstract(make_case(2, 4096, heads=(8, 2), dims=dims, causal=True))
    for record in jaxattn.explain(run, *arguments, arch="sm90"):
        if record.kernel.endswith("sm90"):
            sass = compiler.compile_launch(record.launch).asm["sass"]
            assert 3 * len(re.findall("WARPGROUP.DEPBAR", sass)) < len(re.findall("HGMMA", sass)), record.kernel
