"""Compiles a launch and lowers it through jax-triton. No other module talks to jax-triton.

jax-triton 0.4.1 packs a launch's parameters and emits its custom call. It is handed finished binaries from
`triton.compile`, because its own compile step serialises Gluon's asynchronous MMAs, launches too few warps for a
warp-specialised kernel, fails for ROCm, caches nothing on disk, and shifts alignment hints past a constexpr parameter.
Its primitive is never bound, since that one's dead-code rule fails on jax 0.12. Nothing is patched, so other users of
jax-triton in the process see no change.
"""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, cast

import jax
import numpy as np
import triton
from jax.interpreters import mlir

# Private, like `get_cache_key`: Triton has no public way to name a binary without compiling it.
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel, make_backend
from triton.experimental.gluon import GluonASTSource
from triton.runtime.cache import get_cache_key

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.selection import over_shared_memory
from jaxattn.lowering import binaries, code_objects
from jaxattn.lowering.binaries import Binary
from jaxattn.lowering.interpreter import LANGUAGE_LOCK
from jaxattn.lowering.launch import L2_LINE, TRITON_TYPES, Buffer, Descriptor, Launch, Stride, scalar_dtype

# Importing jax-triton deletes this variable.
_cache_dir = os.environ.get("TRITON_CACHE_DIR")
# Private: the public `triton_call` cannot be given a binary.
from jax_triton import triton_lib  # noqa: E402

if _cache_dir is not None:
    os.environ["TRITON_CACHE_DIR"] = _cache_dir

MAX_BUFFER_BYTES = 2**31 - 16
"""AMD's buffer loads and stores take 32-bit offsets, and skip a masked element by giving it one that is too large."""


def compile_launch(launch: Launch) -> CompiledKernel:
    """Needs no GPU. Triton keeps the result in its disk cache."""
    source, options = _source(launch)
    with LANGUAGE_LOCK:
        compiled = triton.compile(source, target=_target(launch.arch), options=options)
    _check_fit(launch.name, compiled.metadata.shared, launch.arch)
    return compiled


def build(launch: Launch) -> Binary:
    compiled = compile_launch(launch)
    meta = compiled.metadata
    code = compiled.asm["ptx"].encode() if launch.arch.platform == "cuda" else compiled.asm["hsaco"]
    scratch = meta.global_scratch_size or 0, meta.global_scratch_align or 1
    return Binary(meta.name, code, meta.num_warps, meta.num_ctas, meta.shared, *scratch, meta.tensordesc_meta)


def ptx(binary: Binary, launch: Launch) -> str:
    """What the launcher assembles. Triton has no word for the prefetch hint that `whole_lines` asks for."""
    code, copy = binary.code.decode(), "cp.async.cg.shared.global"
    return code.replace(f"{copy} ", f"{copy}.L2::{L2_LINE}B ") if dict(launch.options).get("whole_lines") else code


def key(launch: Launch) -> str:
    """Launches with the same key have the same binary. It is Triton's own, and so covers the whole toolchain."""
    source, options = _source(launch)
    backend = make_backend(_target(launch.arch))
    with LANGUAGE_LOCK:
        text = get_cache_key(source, backend, backend.parse_options(options), get_cache_invalidating_env_vars())
    return hashlib.sha256(text.encode()).hexdigest()


def _check_fit(name: str, shared_memory: int, arch: Architecture) -> None:
    if limit := over_shared_memory(shared_memory, arch):
        raise ValueError(f"config: {name} does not fit: {limit}")


def _source(launch: Launch) -> tuple[ASTSource, dict[str, Any]]:
    constants: dict[tuple[int, ...], Any] = {}
    hints: dict[tuple[int, ...], Any] = {}
    # Triton's default for fusing multiplies with adds differs between its releases.
    options = {"enable_fp_fusion": True, **dict(launch.options)}
    buffer_loads = options.pop("buffer_loads", launch.arch.platform == "rocm")
    options.pop("whole_lines", None)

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
    # jax-triton looks up each operand's element type, and does not know them all.
    elements = {buffer.operand: buffer.element for buffer in launch.buffers}
    avals = [jax.core.ShapedArray(aval.shape, elements[i]) for i, aval in enumerate(cast(Any, ctx.avals_in))]
    return triton_lib.triton_kernel_call_lowering(
        lambda *_: _target(launch.arch),
        ctx.replace(avals_in=avals),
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
        binary = binaries.precompiled(launch, key(launch)) or build(launch)
        entry = _launchable(binary, launch), binary.descriptors
        self._jT_kernel_cache = SimpleNamespace(get=lambda _: entry)


def _launchable(binary: Binary, launch: Launch) -> Any:
    arch = launch.arch
    _check_fit(binary.name, binary.shared_memory, arch)
    if arch.platform == "cuda":
        warps, code, capability = binary.warps, ptx(binary, launch), _target(arch).arch
    else:
        warps = code_objects.launcher_warps(binary, launch.programs, arch)
        code, capability = code_objects.staged(binary.code), 0
    return triton_lib.triton_kernel_call_lib.TritonKernel(
        *(binary.name, warps, binary.ctas, binary.shared_memory, code, "", capability),
        *((binary.scratch, binary.scratch_alignment) if binary.scratch else ()),
    )
