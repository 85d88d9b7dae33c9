"""Compiled kernels from one process to the next: JAX's persistent cache, and `jaxattn precompile`."""

import hashlib
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
import triton
from typer.testing import CliRunner

import jaxattn
from jaxattn.configs.architectures import ARCHITECTURES
from jaxattn.lowering import binaries, code_objects, gpu, target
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


@pytest.mark.lowering("rocm")
def test_two_processes_make_the_same_program_and_each_launcher_finds_its_file(tmp_path):
    """Each compiles for itself, then does as jaxlib's launcher does: it reads the file and deletes it."""
    script = """
program = lowered("gfx942")
[path] = code_objects._written
print(digest(program.encode()), path, flush=True)
input()
print(digest(path.read_bytes()))
path.unlink()
"""
    both = [start(script, TRITON_CACHE_DIR=str(tmp_path / name), TMPDIR=str(tmp_path)) for name in "ab"]
    first, second = (process.stdout.readline().split() for process in both)
    contents = [process.communicate("\n")[0].strip() for process in both]
    assert first == second and contents == [Path(first[1]).stem] * 2
    assert [process.returncode for process in both] == [0, 0] and not list(tmp_path.glob("jaxattn-*"))


def test_other_code_has_another_path_and_so_has_a_process_whose_descriptor_is_taken():
    paths = [Path(code_objects.staged(code)) for code in (b"old", b"new")]
    assert [path.read_bytes() for path in paths] == [b"old", b"new"]
    again = code_objects._folder.__wrapped__()
    assert again != paths[0].parent and list(again.iterdir()) == []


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


def test_the_key_follows_source_options_target_and_toolchain(monkeypatch):
    [record] = jaxattn.explain(product, X, X, arch="gfx942")
    launch = record.launch
    edited = triton.jit(launch.kernel.fn)
    edited._unsafe_update_src(edited.src.replace("acc = sums", "acc = sums[::1]"))
    others = [
        replace(launch, kernel=edited),
        replace(launch, options=tuple((dict(launch.options) | {"buffer_loads": False}).items())),
        replace(launch, arch=ARCHITECTURES["gfx950"]),
    ]
    keys = [gpu.key(each) for each in (launch, *others)]
    assert gpu.key(replace(launch, kernel=triton.jit(launch.kernel.fn), programs=7)) == keys[0]
    monkeypatch.setattr("triton.runtime.cache.triton_key", lambda: "another build of Triton")
    assert len({*keys, gpu.key(launch)}) == 5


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
