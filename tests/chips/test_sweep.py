"""Every kernel that the rules choose for the benchmarks' shapes and the typical calls, on chips that are not here.

CI takes a sample. `make sweep` sets SWEEP=all.
"""

import functools
import inspect
from dataclasses import replace
from pathlib import Path

import jax
import pytest

import jaxattn
from jaxattn import DecodeAttention, PortableAttention, PortableAttentionGrad, PortableGemm
from jaxattn.kernels.attention.decode import cache
from jaxattn.kernels.attention.portable.rows import read
from jaxattn.kernels.gemm.portable import loader as gemm_loader
from jaxattn.kernels.gemm.portable import ragged
from jaxattn.lowering.runtime import compiler, target
from jaxattn.tools.bench import decode, listed
from jaxattn.tools.chips import survey
from jaxattn.tools.chips.resources import resources
from jaxattn.tools.tuning import shapes
from tests.accuracy import assert_accurate
from tests.attention.cases import case, check
from tests.gemm import oracle
from tests.sampling import WHOLE, sample
from tests.serving.cases import Batch

INSTINCT = ("gfx942", "gfx950", "gfx1250")
AMD = (*INSTINCT, "gfx90a", "gfx1100", "gfx1201")
OPERAND_LOADERS = (read, gemm_loader.load_stored, ragged._rows, cache.load_piece)
"""As against what loads scales, row statistics, masks and lists of blocks."""


def shape_file(name, **columns):
    path = listed.path(name)
    return functools.partial(survey.file_calls, path, {n: [value] for n, value in columns.items()}, lambda _: None)


def serving_calls():
    cases = [each for each in listed.cases("decode") if each.set != "small"]
    ways = {f"{each.name} {name}": way for each in cases for name, way in decode.ways(each.call).items()}
    return [(name, job) for name, way in ways.items() for job in shapes.jobs(way)]


CALLS = {
    "attention": shape_file("attention", grad="1"),
    "gemm": shape_file("gemm"),
    "swiglu": shape_file("gemm", activation="swiglu", bias="1"),
    "fp8": shape_file("gemm", scaling="block"),
    "serving": serving_calls,
    "typical": survey.typical_calls,
}


def loads_operands(load):
    for loader in OPERAND_LOADERS:
        lines, first = inspect.getsourcelines(loader.fn)
        if Path(load.file).name == Path(inspect.getfile(loader.fn)).name and first <= load.line < first + len(lines):
            return True
    return False


def streams(kernel):
    """Some kernels only list blocks or count slots, and a launch of a few rows spreads them over more threads."""
    listing = kernel.name.startswith(("list_", "attention_blocks", "count_slots"))
    return not listing and kernel.launch().programs >= kernel.arch.units


def faults(kernel):
    compiled = compiler.compile_launch(kernel.launch())  # Raises unless it fits.
    if kernel.arch.platform != "rocm":
        return
    used = resources(compiled, kernel.arch)
    if "tt.dot" in compiled.asm["ttir"]:
        if not used.matrix_instructions:
            yield "uses no matrix instruction"
        if (sizes := {load.width for load in used.loads if loads_operands(load)}) != {16}:
            yield f"loads its operands {sorted(sizes)} bytes at a time"
    elif streams(kernel) and (size := max(load.width for load in used.loads)) < 16:
        yield f"loads at most {size} bytes at a time"
    if used.spilled:
        yield f"spills {used.spilled} bytes"


def any_head_counts(kernel):
    """Head counts are compiled in and so move registers about, but they change nothing in shared memory."""
    launch = kernel.launch()
    named = {p.name: value for p, value in zip(launch.kernel.params, launch.arguments, strict=True)}
    if kernel.name not in ("attention_forward", "attention_statistics", "attention_dq", "attention_dkdv"):
        return kernel.key
    spec, tiling = named.pop("spec")._replace(q_heads=0, kv_heads=0), named.pop("tiling", None)
    dtypes = tuple(buffer.dtype for buffer in launch.buffers)
    return kernel.name, launch.options, spec, tiling and tiling._replace(sharing=0), jax.tree.structure(named), dtypes


def assert_faultless(kernels):
    assert kernels
    assert not [f"{kernel.name} for {kernel.label}: {fault}" for kernel in kernels for fault in faults(kernel)]


@pytest.mark.skipif(not WHOLE, reason="`make sweep` runs this test")
@pytest.mark.parametrize("calls", CALLS)
@pytest.mark.parametrize("arch", [*AMD, "sm80", "sm89", "sm100", "sm120"])
def test_every_kernel(arch, calls):
    kernels = survey.kernels(arch, None, CALLS[calls], pytest.fail)
    assert_faultless(kernels if arch in INSTINCT else list({any_head_counts(x): x for x in kernels}.values()))


@pytest.mark.lowering("rocm")
@pytest.mark.skipif(WHOLE, reason="the whole sweep covers it")
@pytest.mark.parametrize("calls", ["attention", "gemm", "fp8"])
@pytest.mark.parametrize("arch", INSTINCT)
def test_a_sample_of_kernels(arch, calls):
    """For the other chips, the tests of each op's lowering are the sample."""
    kernels = survey.kernels(arch, None, CALLS[calls], pytest.fail)
    assert_faultless(sample(kernels, 4, lambda kernel: f"{kernel.label} {kernel.name}"))


@pytest.mark.lowering("rocm")
@pytest.mark.parametrize("arch", INSTINCT)
def test_fp8_attention_has_registers_for_its_scales(arch):
    kernels = survey.kernels(arch, None, CALLS["typical"], pytest.fail)
    assert_faultless([kernel for kernel in kernels if kernel.label == "attention, fp8"])


@pytest.mark.lowering("rocm")
def test_the_sweep_finds_spills_and_narrow_loads():
    [kernel] = survey.kernels("gfx942", None, lambda: survey.shape_calls("m=128,n=129,k=63", {}, pytest.fail), print)
    greedy = replace(kernel.job.call, config=PortableGemm(128, 128, 16, 4, 1, waves_per_eu=8))
    found = " ".join(faults(replace(kernel, job=replace(kernel.job, call=greedy))))
    assert "loads its operands [2] bytes" in found and "spills" in found


@functools.cache
def amd_configs(kind):
    """Those that the rules choose on any AMD chip, less what makes no difference to the interpreter."""
    configs = set()
    for calls in {PortableGemm: ("gemm", "fp8"), DecodeAttention: ("serving",)}.get(kind, ("attention",)):
        with target.assume("gfx942"):
            jobs = [job for _, job in CALLS[calls]()]
        for arch in (target.architecture(name) for name in AMD):
            configs |= {job.op.registry.select(job.problem, arch).config for job in jobs}
    unseen = {"waves_per_eu": 0, "buffer_loads": False}
    if kind is DecodeAttention:  # The number of shares follows the shape, and is an argument at run time.
        unseen |= {"shares": 3, "splits": 0, "warps": 4, "stages": 1}
    elif not WHOLE:
        unseen |= {"splits": 2, "chiplets": 8}
    if kind in (PortableAttention, PortableAttentionGrad):
        unseen |= {"matrix_side": 16}
        unseen |= {} if WHOLE else {"paired": True, "reverse": True}
        unseen |= {name: getattr(kind, name) for name in vars(kind) if name.endswith(("warps", "stages"))}
    return sorted({replace(config, **unseen) for config in configs if type(config) is kind}, key=repr)


@pytest.mark.slow
def test_attention_tilings_give_right_numbers():
    """In the sample every block size still runs, but only with all switches on."""
    forward, backward = amd_configs(PortableAttention), amd_configs(PortableAttentionGrad)
    # The largest tiles are 256 queries and 128 keys, and both get a ragged one at the end.
    call = case(1, 280, 300, heads=(2, 1), dims=(64, 64), causal=True)
    for i in range(max(len(forward), len(backward))):
        check(call, config=(forward[i % len(forward)], backward[i % len(backward)]))


@pytest.mark.slow
def test_decode_tilings_give_right_numbers():
    batch, configs = Batch((150, 0, 37), q_size=2, heads=(40, 1)), amd_configs(DecodeAttention)
    assert len(configs) >= 4
    for config in configs:
        run, arguments = batch.call(config=config)
        batch.check(jax.jit(run)(*arguments))


@pytest.mark.slow
def test_gemm_tilings_give_right_numbers():
    seen = set()
    for config in amd_configs(PortableGemm):
        tile = config.block_m, config.block_n, config.block_k, config.slices, config.splits, config.chiplets
        if tile in seen:
            continue
        seen.add(tile)
        m, n, k = config.block_m + 3, config.block_n + 5, config.splits * config.step + 7
        a, b = oracle.operand(0, (m, k)), oracle.operand(1, (k, n), size=k**-0.5)
        plain = jaxattn.gemm(a, b, implementation="xla")
        assert_accurate(str(config), jaxattn.gemm(a, b, config=config), plain, oracle.gemm(a, b))
    assert len(seen) >= 8
