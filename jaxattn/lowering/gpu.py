"""Compiles a launch and lowers it through jax-triton. No other module talks to jax-triton.

jax-triton 0.4.1 packs a launch's parameters and emits its custom call. It is handed finished binaries from
`triton.compile`, because its own compile step serialises Gluon's asynchronous MMAs, launches too few warps for a
warp-specialised kernel, fails for ROCm, caches nothing on disk, and shifts alignment hints past a constexpr parameter.
Its primitive is never bound, since that one's dead-code rule fails on jax 0.12. Nothing is patched, so other users of
jax-triton in the process see no change.
"""

import functools
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
import triton
from jax.interpreters import mlir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.experimental.gluon import GluonASTSource

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.selection import over_shared_memory
from jaxattn.lowering.interpreter import LANGUAGE_LOCK
from jaxattn.lowering.launch import TRITON_TYPES, Buffer, Descriptor, Launch, Stride, scalar_dtype

# Importing jax-triton deletes this variable.
_cache_dir = os.environ.get("TRITON_CACHE_DIR")
# Private: the public `triton_call` cannot be given a binary.
from jax_triton import triton_lib  # noqa: E402

if _cache_dir is not None:
    os.environ["TRITON_CACHE_DIR"] = _cache_dir

_ROCM_LAUNCHER_WAVE = 64

MAX_BUFFER_BYTES = 2**31 - 16
"""AMD's buffer loads and stores take 32-bit offsets, and skip a masked element by giving it one that is too large."""


def compile_launch(launch: Launch) -> CompiledKernel:
    """Needs no GPU. Triton keeps the result in its disk cache."""
    constants: dict[tuple[int, ...], Any] = {}
    hints: dict[tuple[int, ...], Any] = {}
    # Triton's default for fusing multiplies with adds differs between its releases.
    options = {"enable_fp_fusion": True, **dict(launch.options)}
    buffer_loads = options.pop("buffer_loads", launch.arch.platform == "rocm")

    def type_of(value: Any, path: tuple[int, ...], constexpr: bool = False) -> Any:
        if constexpr or value is None:
            constants[path] = value
            return "constexpr"
        if isinstance(value, tuple):
            types = [type_of(item, (*path, i)) for i, item in enumerate(value)]
            return getattr(value, "_make", tuple)(types)
        if isinstance(value, Descriptor):
            element = TRITON_TYPES[value.base.dtype]
            return f"tensordesc<{element}[{','.join(map(str, value.block))}],{value.layout!r}>"
        if isinstance(value, Buffer) or (isinstance(value, Stride) and value % 16 == 0):
            hints[path] = [["tt.divisibility", 16]]
        if isinstance(value, Buffer):
            if buffer_loads and value.nbytes <= MAX_BUFFER_BYTES:
                hints[path].append(["tt.pointer_range", 32])
            return "*" + TRITON_TYPES[value.dtype]
        return TRITON_TYPES[scalar_dtype(value)]

    kernel = launch.kernel
    signature = {p.name: type_of(launch.arguments[p.num], (p.num,), p.is_constexpr) for p in kernel.params}
    source = (GluonASTSource if kernel.is_gluon() else ASTSource)(kernel, signature, constants, hints)
    with LANGUAGE_LOCK:
        compiled = triton.compile(source, target=_target(launch.arch), options=options)
    if limit := over_shared_memory(compiled.metadata.shared, launch.arch):
        raise ValueError(f"config: {launch.name} does not fit: {limit}")
    return compiled


def lower(ctx: mlir.LoweringRuleContext, operands: Sequence[Any], launch: Launch) -> Any:
    if not hasattr(triton_lib.triton_kernel_call_lib, "TritonKernel"):
        raise RuntimeError(f"lowering for {launch.arch.name} needs JAX's plugin: install [{launch.arch.platform}]")
    run_time = [launch.arguments[p.num] for p in launch.kernel.params if not p.is_constexpr]
    leaves = jax.tree.leaves(run_time)
    buffers = [getattr(leaf, "base", leaf) for leaf in leaves]
    # jax-triton numbers operands among the arguments that are not bare outputs.
    numbered = [buffer for leaf, buffer in zip(leaves, buffers, strict=True) if not _is_output(leaf)]
    aliases = {
        i: b.result for i, b in enumerate(numbered) if isinstance(b, Buffer) and None not in (b.operand, b.result)
    }
    return triton_lib.triton_kernel_call_lowering(
        lambda *_: _target(launch.arch),
        ctx,
        *operands,
        fn=_Prebuilt(launch),
        name=launch.name,
        # One nested tuple, because jax-triton turns a top-level 1 or 1.0 into a constexpr.
        in_tree=jax.tree.structure([tuple(map(_as_argument, leaves))]),
        out_shapes=None,
        grid=launch.programs,
        compute_capability=None,
        backend_options={"num_warps": 1, "num_stages": 1, "num_ctas": 1},
        input_output_aliases=aliases,
        zeroed_outputs=[buffer.result for buffer in launch.results if buffer.zeroed],
        serialized_metadata=b"",
        metaparams={},
    )


def _target(arch: Architecture) -> GPUTarget:
    if arch.platform == "cuda":
        return GPUTarget("cuda", int(arch.name.removeprefix("sm")), arch.wave_size)
    return GPUTarget("hip", arch.name, arch.wave_size)


def _same_bits(value: float) -> float:
    """A number with the bits of `value`, of a kind that jax-triton passes at the width that the kernel expects."""
    if isinstance(value, float):  # It would widen a subnormal to fp64,
        return int(np.float32(value).view(np.int32))
    if 2**31 <= value < 2**32:  # and narrow these to 32 bits.
        return float(np.int64(value).view(np.float64))
    return int(value)


def _is_output(leaf: Any) -> bool:
    return isinstance(leaf, Buffer) and leaf.operand is None


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Unwritten:
    """The base of a descriptor for an output: jax-triton reads its dtype, and must not count it as an operand."""

    dtype: np.dtype


def _as_argument(leaf: Any) -> Any:
    if isinstance(leaf, Descriptor):
        base = _Unwritten(leaf.base.dtype) if _is_output(leaf.base) else leaf.base
        return triton_lib.TensorDescriptor(base, leaf.shape, leaf.strides, leaf.block, leaf.layout)
    if isinstance(leaf, Buffer):
        return triton_lib._OutputPlaceholder(leaf.result) if _is_output(leaf) else leaf
    return triton_lib._StaticArg(_same_bits(leaf))


class _Prebuilt:
    """Looks to jax-triton like a kernel of one parameter whose cache always holds the binary."""

    params = (SimpleNamespace(name="arguments", is_constexpr=False),)

    def __init__(self, launch: Launch) -> None:
        compiled = compile_launch(launch)
        entry = _launchable(compiled, launch.arch), getattr(compiled.metadata, "tensordesc_meta", None)
        self._jT_kernel_cache = SimpleNamespace(get=lambda _: entry)


def _launchable(compiled: CompiledKernel, arch: Architecture) -> Any:
    meta = compiled.metadata
    if arch.platform == "cuda":
        warps, binary, capability = meta.num_warps, compiled.asm["ptx"], _target(arch).arch
    else:
        # jaxlib's ROCm launcher starts 64 threads for each warp, whatever the chip's wave size.
        warps, spare = divmod(meta.num_warps * arch.wave_size, _ROCM_LAUNCHER_WAVE)
        if spare:
            raise ValueError(f"config: {meta.name} needs at least 2 warps on {arch.name}, got {meta.num_warps}")
        binary, capability = _code_object_path(compiled.asm["hsaco"]), 0
    scratch = getattr(meta, "global_scratch_size", 0)
    return triton_lib.triton_kernel_call_lib.TritonKernel(
        *(meta.name, warps, meta.num_ctas, meta.shared, binary, "", capability),
        *((scratch, meta.global_scratch_align) if scratch else ()),
    )


@functools.cache
def _code_object_path(code_object: bytes) -> str:
    """A ROCm binary travels as a path. The launcher deletes the file once loaded, so it gets a copy of its own."""
    with tempfile.NamedTemporaryFile(dir=triton_lib._HSACO_TMPDIR.name, suffix=".hsaco", delete=False) as file:
        file.write(code_object)
    return file.name
