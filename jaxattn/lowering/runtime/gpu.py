"""Lowers a launch through jax-triton, with its binary inside the call. No other module talks to jax-triton.

jax-triton 0.4.1 packs a launch's parameters and emits its custom call. It is handed finished binaries, because its own
compile step serialises Gluon's asynchronous MMAs, launches too few warps for a warp-specialised kernel, fails for
ROCm, caches nothing on disk, and shifts alignment hints past a constexpr parameter. Its primitive is never bound, since
that one's dead-code rule fails on jax 0.12. Nothing is patched, so other users of jax-triton in the process see no
change.
"""

import hashlib
import os
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, cast

import jax
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jaxattn.lowering.runtime import binaries, compiler
from jaxattn.lowering.runtime.binaries import Binary
from jaxattn.lowering.runtime.records import Buffer, Descriptor, Launch

# Importing jax-triton deletes this variable.
_cache_dir = os.environ.get("TRITON_CACHE_DIR")
# Private: the public `triton_call` cannot be given a binary.
from jax_triton import triton_lib  # noqa: E402

if _cache_dir is not None:
    os.environ["TRITON_CACHE_DIR"] = _cache_dir

ROCM_LAUNCHER_WAVE = 64
"""jaxlib's ROCm launcher starts so many threads for each warp, whatever the chip's wave size."""
MAX_ROCM_THREADS = 2**32 - 1
"""HIP measures a grid in threads, with 32 bits."""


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
    binary = binaries.precompiled(launch, compiler.key(launch)) or compiler.build(launch)
    results = triton_lib.triton_kernel_call_lowering(
        lambda *_: compiler.gpu_target(launch.arch),
        ctx.replace(avals_in=avals),
        *(_fenced(operands) if aliases else operands),
        fn=_Prebuilt(binary, launch),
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
    _embed(binary.code, results[0].owner)
    return _fenced(results) if aliases else results


def _fenced(values: Sequence[Any]) -> Sequence[Any]:
    """XLA fuses a custom call with the slices that it reads or fills, and then forgets that it works in place.

    The kernel would write to its operand, and leave the result as it found it. A barrier runs nothing, and stops that.
    """
    return stablehlo.OptimizationBarrierOp(list(values)).results  # type: ignore[attr-defined]


def _embed(code: bytes, call: Any) -> None:
    """Puts the machine code into the custom call, so that the program needs no assembler, file or cache.

    jaxlib's Python side cannot set `kernel_call.kernel.module_image.data`. But a protobuf message that is appended to
    another merges into it.
    """
    for number in (1, 11, 1, 1):
        size, varint = len(code), bytearray()
        while size > 127:
            varint.append(size & 127 | 128)
            size >>= 7
        code = bytes([number << 3 | 2, *varint, size]) + code
    config = {entry.name: entry.attr for entry in call.attributes["mhlo.backend_config"]}
    config["opaque"] = ir.StringAttr.get(zlib.compress(zlib.decompress(config["opaque"].value_bytes) + code))
    call.attributes["mhlo.backend_config"] = ir.DictAttr.get(config)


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

    def __init__(self, binary: Binary, launch: Launch) -> None:
        entry = _launchable(binary, launch), binary.descriptors
        self._jT_kernel_cache = SimpleNamespace(get=lambda _: entry)


def _launchable(binary: Binary, launch: Launch) -> Any:
    arch = launch.arch
    compiler.check_fit(binary.name, binary.shared_memory, arch)
    if arch.platform == "cuda":
        warps, capability = binary.threads // binary.wave_size, compiler.gpu_target(arch).arch
    else:
        warps, capability = _rocm_warps(binary, launch), 0
    # In place of PTX or a path. The launcher keys its loaded modules on this.
    identity = hashlib.sha256(binary.code).hexdigest()
    scratch = (binary.scratch, binary.scratch_alignment) if binary.scratch else ()
    return triton_lib.triton_kernel_call_lib.TritonKernel(
        binary.name, warps, binary.ctas, binary.shared_memory, identity, "", capability, *scratch
    )


def _rocm_warps(binary: Binary, launch: Launch) -> int:
    """What to tell the launcher. With too few or too many threads a kernel would run, and give wrong numbers."""
    name, threads, arch = binary.name, binary.threads, launch.arch
    if binary.wave_size != arch.wave_size:
        raise RuntimeError(f"{name} was compiled for waves of {binary.wave_size}, and {arch.name} has {arch.wave_size}")
    if threads % ROCM_LAUNCHER_WAVE:
        raise ValueError(f"config: {name} needs at least 2 warps on {arch.name}, got {threads // arch.wave_size}")
    if launch.programs > (most := MAX_ROCM_THREADS // threads):
        raise ValueError(f"this call needs {launch.programs} programs of {name}, and a grid on ROCm holds {most}")
    return threads // ROCM_LAUNCHER_WAVE
