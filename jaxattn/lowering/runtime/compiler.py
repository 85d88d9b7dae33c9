"""Compiles a launch to machine code. That needs no GPU, no JAX plugin and no CUDA or ROCm toolkit."""

import contextlib
import functools
import hashlib
import importlib.util
import re
import threading
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import triton
from triton import knobs

# Private, like `get_cache_key`: Triton has no public way to name a binary without compiling it.
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel, make_backend
from triton.experimental.gluon import GluonASTSource
from triton.runtime.cache import get_cache_key, get_cache_manager

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.selection import over_shared_memory
from jaxattn.kernels.pipeline import NO_BARRIERS
from jaxattn.lowering.runtime.binaries import Binary
from jaxattn.lowering.runtime.imports import TRITON_LOCK
from jaxattn.lowering.runtime.records import (
    L2_LINE,
    TRITON_TYPES,
    Buffer,
    Descriptor,
    Launch,
    NibbleStride,
    Stride,
    scalar_dtype,
)

MAX_BUFFER_BYTES = 2**31 - 16
"""AMD's buffer loads and stores take 32-bit offsets, and skip a masked element by giving it one that is too large."""

_CUDA_12_PTX = 88
"""The newest that Triton's CUDA 12 assembler reads."""
_AMD_SCHEDULERS = ("iterative-ilp", "iterative-minreg")
_CHECKSUM = "jaxattn.sha256"


def compile_launch(launch: Launch) -> CompiledKernel:
    """On AMD, a kernel that spills registers is tried with LLVM's other schedulers. The one that spills least wins."""
    best = _compile(launch)
    for scheduler in _AMD_SCHEDULERS if launch.arch.platform == "rocm" else ():
        if amd_spills(best):
            options = (*launch.options, ("llvm_fn_attrs", f"amdgpu-sched-strategy={scheduler}"))
            best = min(best, _compile(replace(launch, options=options)), key=amd_spills)
    return best


def amd_spills(compiled: CompiledKernel) -> int:
    """Bytes for each thread."""
    return int(re.findall(r"\.private_segment_fixed_size:\s+(\d+)", compiled.asm["amdgcn"])[0])


def _compile(launch: Launch) -> CompiledKernel:
    """Triton keeps the result in its disk cache, and trusts what it finds there. So each entry gets a checksum."""
    source, options = _source(launch)
    with TRITON_LOCK, knobs.compilation.scope(), _own_stages(launch):
        cache = get_cache_manager(key(launch))
        files, checksum = cache.get_group(f"{source.name[:150]}.json"), cache.get_file(_CHECKSUM)
        intact = files and checksum and Path(checksum).read_bytes() == _digest(files)
        knobs.compilation.always_compile |= not intact
        compiled = triton.compile(source, target=gpu_target(launch.arch), options=options)
        if knobs.compilation.always_compile:
            cache.put(_digest(compiled.metadata_group), _CHECKSUM)
    check_fit(launch.name, compiled.metadata.shared, launch.arch)
    return compiled


def build(launch: Launch) -> Binary:
    compiled = compile_launch(launch)
    meta, wave_size = compiled.metadata, launch.arch.wave_size
    threads = meta.num_warps * wave_size
    if launch.arch.platform == "rocm":  # What the code object itself declares.
        fields = ("max_flat_workgroup_size", "wavefront_size")
        threads, wave_size = (int(re.findall(rf"\.{name}:\s+(\d+)", compiled.asm["amdgcn"])[0]) for name in fields)
    scratch = meta.global_scratch_size or 0, meta.global_scratch_align or 1
    return Binary(
        meta.name, compiled.kernel, threads, wave_size, meta.num_ctas, meta.shared, *scratch, meta.tensordesc_meta
    )


def key(launch: Launch) -> str:
    """Launches with the same key have the same binary. It is Triton's own, and so covers the whole toolchain."""
    source, options = _source(launch)
    backend = make_backend(gpu_target(launch.arch))
    with TRITON_LOCK:
        text = get_cache_key(source, backend, backend.parse_options(options), get_cache_invalidating_env_vars())
    return hashlib.sha256((text + _variant(launch)).encode()).hexdigest()


def check_fit(name: str, shared_memory: int, arch: Architecture) -> None:
    if limit := over_shared_memory(shared_memory, arch):
        raise ValueError(f"config: {name} does not fit: {limit}")


def gpu_target(arch: Architecture) -> GPUTarget:
    if arch.platform == "cuda":
        return GPUTarget("cuda", int(arch.name.removeprefix("sm")), arch.wave_size)
    return GPUTarget("hip", arch.name, arch.wave_size)


def _digest(files: dict[str, str]) -> bytes:
    return hashlib.sha256(b"".join(Path(path).read_bytes() for _, path in sorted(files.items()))).hexdigest().encode()


@functools.cache
def for_cuda_12(arch: Architecture) -> bool:
    """From sm90 on Triton assembles with CUDA 13, and a CUDA 12 driver cannot load what that makes."""
    has = importlib.util.find_spec
    newer = arch.platform == "cuda" and gpu_target(arch).arch >= 90
    return bool(newer and has("jax_cuda12_plugin") and not has("jax_cuda13_plugin"))


def _variant(launch: Launch) -> str:
    """Names what `_own_stages` changes."""
    own = dict(launch.options)
    return f"-jaxattn-{own.get('whole_lines', False)}-{own.get('cluster', 1)}-{for_cuda_12(launch.arch)}"


def _without_barriers(ptx: str) -> str:
    """If a label lies between two marks, they may enclose other code than the source did. That keeps its barriers."""
    start, stop = NO_BARRIERS.value
    return re.sub(rf"(?s){start}(?:(?!\$L__BB).)*?{stop}", lambda code: re.sub(r"bar\.sync\s+0;", "", code[0]), ptx)


@contextlib.contextmanager
def _own_stages(launch: Launch) -> Iterator[None]:
    """Changes the last stages of what this thread compiles. Triton calls the hook with no arguments for its key."""
    thread = threading.get_ident()

    def hook(
        _backend: Any = None, stages: Any = None, options: Any = None, _language: Any = None, sm: Any = None
    ) -> Any:
        if threading.get_ident() != thread:
            return "", ""
        if stages and dict(launch.options).get("whole_lines"):  # Triton has no word for this prefetch hint.
            emit, copy = stages["ptx"], re.compile(r"cp\.async\.cg\.shared\.global\S*")
            stages["ptx"] = lambda *inputs: copy.sub(rf"\g<0>.L2::{L2_LINE}B", emit(*inputs))
        if stages and (blocks := dict(launch.options).get("cluster", 1)) > 1:  # Its own clusters share each tensor.
            lone, shape = stages["ptx"], f"\n.explicitcluster\n.reqnctapercluster {blocks}, 1, 1\n.reqntid "
            stages["ptx"] = lambda *inputs: lone(*inputs).replace("\n.reqntid ", shape)
        if stages and "ptx" in stages:
            guarded = stages["ptx"]
            stages["ptx"] = lambda *inputs: _without_barriers(guarded(*inputs))
        if stages and for_cuda_12(launch.arch):  # The backend of an older chip has the older assembler.
            older = make_backend(GPUTarget("cuda", 80, 32))
            stages["cubin"] = lambda ptx, metadata: older.make_cubin(ptx, metadata, options, sm)
        return _variant(launch), ""

    with knobs.runtime.scope():
        knobs.runtime.add_stages_inspection_hook = hook
        yield


def _source(launch: Launch) -> tuple[ASTSource, dict[str, Any]]:
    constants: dict[tuple[int, ...], Any] = {}
    hints: dict[tuple[int, ...], Any] = {}
    # Triton's default for fusing multiplies with adds differs between its releases.
    options = {"enable_fp_fusion": True, **dict(launch.options)}
    buffer_loads = options.pop("buffer_loads", launch.arch.platform == "rocm")
    options.pop("whole_lines", None)
    options.pop("cluster", None)
    if for_cuda_12(launch.arch):
        options["ptx_version"] = _CUDA_12_PTX

    def type_of(value: Any, path: tuple[int, ...], constexpr: bool = False) -> Any:
        if constexpr or not (isinstance(value, tuple) or jax.tree.leaves(value)):  # None, or another static node
            constants[path] = value
            return "constexpr"
        if isinstance(value, tuple):
            types = [type_of(item, (*path, i)) for i, item in enumerate(value)]
            return getattr(value, "_make", tuple)(types)
        if isinstance(value, Descriptor):
            element = TRITON_TYPES[value.base.element]
            return f"tensordesc<{element}[{','.join(map(str, value.block))}],{value.layout!r}>"
        if isinstance(value, NibbleStride) and value % 32 == 0:
            hints[path] = [["tt.divisibility", 32]]
        elif isinstance(value, Buffer) or (isinstance(value, Stride) and value % 16 == 0):
            hints[path] = [["tt.divisibility", 16]]
        elif isinstance(value, Stride) and value % 8 == 0 and launch.arch.platform == "rocm":
            hints[path] = [["tt.divisibility", 8]]  # For 16-bit elements, enough to load 16 bytes.
        if isinstance(value, Buffer):
            if buffer_loads and value.nbytes <= MAX_BUFFER_BYTES:
                hints[path].append(["tt.pointer_range", 32])
            return "*" + TRITON_TYPES[value.element]
        return TRITON_TYPES[scalar_dtype(value)]

    kernel = launch.kernel
    signature = {p.name: type_of(launch.arguments[p.num], (p.num,), p.is_constexpr) for p in kernel.params}
    return (GluonASTSource if kernel.is_gluon() else ASTSource)(kernel, signature, constants, hints), options
