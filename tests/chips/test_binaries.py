"""Compiled kernels from one process to the next: JAX's persistent cache, and `jaxattn precompile`."""

import hashlib
import os
import re
import subprocess
import sys
import zlib
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import triton
from typer.testing import CliRunner

import jaxattn
from jaxattn.configs.architectures import ARCHITECTURES
from jaxattn.lowering.runtime import binaries, compiler, target
from jaxattn.tools.cli import app
from tests.targets import on

SHAPE = "m=64,n=64,k=64"
X = jax.ShapeDtypeStruct((64, 64), jnp.bfloat16)


def product(a, b, **options):
    return jaxattn.gemm(a, b, implementation="triton", **options)


def lowered(arch, **options):
    """The program without its source locations, as JAX's persistent cache hashes it."""
    with target.assume(arch):
        traced = jax.jit(lambda a, b: product(a, b, **options)).trace(X, X)
    return traced.lower(lowering_platforms=(ARCHITECTURES[arch].platform,)).as_text()


def digest(data):
    return hashlib.sha256(data).hexdigest()


def start(script, *arguments, **environment):
    command = [sys.executable, "-c", f"from {__name__} import *\n{script}", *arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=os.environ | environment, cwd=Path(__file__).parents[2], **pipes)


def precompile(arch, folder, *more):
    return CliRunner().invoke(app, ["precompile", "--arch", arch, str(folder), "--workers", "1", *more])


def launch_on(arch):
    return jaxattn.explain(product, X, X, arch=arch)[0].launch


@pytest.mark.parametrize("arch", on("gfx942", "sm90"))
def test_a_program_carries_its_binary_and_names_no_file(arch):
    with target.assume(arch):
        traced = jax.jit(lambda a, b: product(a, b)).trace(X, X)
    module = traced.lower(lowering_platforms=(ARCHITECTURES[arch].platform,)).compiler_ir()
    [call] = (op for op in module.body.operations[0].regions[0].blocks[0] if "mhlo.backend_config" in op.attributes)
    proto, code = (
        zlib.decompress(call.attributes["mhlo.backend_config"]["opaque"].value_bytes),
        compiler.build(launch_on(arch)).code,
    )
    assert code.startswith(b"\x7fELF") and proto.endswith(code)
    rest = proto.removesuffix(code)
    assert digest(code).encode() in rest and b".version" not in rest and b".hsaco" not in rest


@pytest.mark.parametrize("arch", [*on("gfx942"), "sm90"])
def test_a_damaged_cache_is_compiled_again_to_the_same_binary(arch, tmp_path, monkeypatch):
    """So processes with caches of their own make the same program, and can share JAX's."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    launch, hits = launch_on(arch), []
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda cache_hit, **_: hits.append(cache_hit))
    whole = compiler.build(launch)
    assert compiler.build(launch) == whole
    for pattern in ("gemm*.json", "*.cubin" if arch == "sm90" else "*.hsaco"):
        [path] = tmp_path.rglob(pattern)
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
        assert compiler.build(launch) == whole
    assert hits == [False, True, False, False]


@pytest.mark.lowering("cuda")
def test_a_cuda_12_install_gets_code_from_the_cuda_12_assembler(monkeypatch):
    """Its driver would refuse any other."""
    launch, keys = launch_on("sm90"), set()
    for cuda_12, abi in ((True, 7), (False, 8)):
        monkeypatch.setattr(compiler, "for_cuda_12", lambda arch, answer=cuda_12: answer)
        assert compiler.build(launch).code[8] == abi  # The ELF header's ABI version
        keys.add(compiler.key(launch))
    assert len(keys) == 2


def test_first_calls_from_eight_threads():
    script = """
import sys, threading, numpy as np, jaxattn
from concurrent.futures import ThreadPoolExecutor
x, together = np.ones((1, 16, 1, 64), np.float16), threading.Barrier(8)
calls = [
    lambda: len(jaxattn.explain(jaxattn.flash_attention, x, x, x, arch="sm90")),
    lambda: jaxattn.flash_attention(x, x, x, implementation="triton").mean(),
    lambda: jaxattn.gemm(x[0, :, 0], x[0, :, 0].T, implementation="triton").mean() / 64,
    lambda: jaxattn.quantize(x, (None,), implementation="triton").dequantize().mean(),
]
assert "triton" not in sys.modules
def first(call):
    together.wait()
    return float(call())
np.testing.assert_allclose(list(ThreadPoolExecutor(8).map(first, calls * 2)), 1, rtol=1e-6)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.gpu
def test_an_exported_program_runs_in_a_process_with_no_triton(tmp_path):
    x = jax.random.normal(jax.random.key(0), (1, 256, 2, 64), jnp.bfloat16)
    attention = jax.jit(lambda x: jaxattn.flash_attention(x, x, x, causal=True).astype(jnp.float32))
    checks = [jax.export.DisabledSafetyCheck.custom_call("triton_kernel_call_ffi")]
    (tmp_path / "program").write_bytes(jax.export.export(attention, disabled_checks=checks)(x).serialize())
    np.save(tmp_path / "expected", attention(x))
    script = """
import sys, jax, numpy as np
sys.modules["triton"] = sys.modules["jaxattn"] = None
x = jax.random.normal(jax.random.key(0), (1, 256, 2, 64), "bfloat16")
got = jax.export.deserialize(bytearray(open("program", "rb").read())).call(x)
np.testing.assert_array_equal(got, np.load("expected.npy"))
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize("arch", on("gfx942", "sm90"))
def test_a_later_process_compiles_nothing(arch, tmp_path):
    folder = tmp_path / "built"
    assert "1 kernels are in" in precompile(arch, folder, "--shape", SHAPE).output
    assert "0 of them new" in precompile(arch, folder, "--shape", SHAPE).output
    folder = folder.rename(tmp_path / "moved")
    before = {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}
    for path in before:
        path.chmod(0o555)
    script = "triton.compile = None\nprint(digest(lowered(sys.argv[1]).encode()))"
    later = start(script, arch, JAXATTN_KERNEL_DIR=str(folder), TRITON_CACHE_DIR=str(tmp_path / "unused"))
    assert later.communicate()[0].strip() == digest(lowered(arch).encode())
    assert before == {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}
    assert not (tmp_path / "unused").exists()


@pytest.mark.lowering("rocm")
def test_the_key_follows_source_options_target_and_toolchain(monkeypatch):
    [record] = jaxattn.explain(product, X, X, arch="gfx942")
    launch = record.launch
    edited = triton.jit(launch.kernel.fn)
    edited._unsafe_update_src(edited.src + "    pass\n")
    others = [
        replace(launch, kernel=edited),
        replace(launch, options=tuple((dict(launch.options) | {"buffer_loads": False}).items())),
        replace(launch, arch=ARCHITECTURES["gfx950"]),
    ]
    keys = [compiler.key(each) for each in (launch, *others)]
    assert compiler.key(replace(launch, kernel=triton.jit(launch.kernel.fn), programs=7)) == keys[0]
    monkeypatch.setattr("triton.runtime.cache.triton_key", lambda: "another build of Triton")
    assert len({*keys, compiler.key(launch)}) == 5


@pytest.mark.lowering("rocm")
def test_a_missing_kernel_is_compiled_and_a_bad_one_is_refused(tmp_path, monkeypatch):
    precompile("gfx942", tmp_path, "--shape", SHAPE)
    [path] = tmp_path.rglob("*.zip")
    monkeypatch.setenv("JAXATTN_KERNEL_DIR", str(tmp_path))
    with pytest.warns(UserWarning, match="has no gemm for this call on gfx942"):
        assert "triton_kernel_call" in lowered("gfx942", activation="relu")
    binaries.save(replace(binaries.load(path), shared_memory=65 * 1024), path)
    with pytest.raises(ValueError, match=r"65\.0 KiB of shared memory, and gfx942 has 64"):
        lowered("gfx942")
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(ValueError, match=re.escape(f"{path} is damaged")):
        lowered("gfx942")
    assert "1 of them new" in precompile("gfx942", tmp_path, "--shape", SHAPE).output
    assert "triton_kernel_call" in lowered("gfx942")
    monkeypatch.setenv("JAXATTN_KERNEL_DIR", str(tmp_path / "absent"))
    with pytest.raises(ValueError, match="JAXATTN_KERNEL_DIR must be a folder"):
        lowered("gfx942")
