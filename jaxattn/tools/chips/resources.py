"""Reads what a compiled kernel uses out of its machine code."""

import re
import subprocess
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxattn.configs.architectures import KIB, Architecture

_AMD_MATRIX = re.compile(r"^\s+v_(?:mfma|wmma)_\w+", re.MULTILINE)
_AMD_LOAD = re.compile(r"^\s+(?:global|buffer|flat)_load_(\w+)")
_AMD_WIDTHS = {"dwordx4": 16, "b128": 16, "dwordx3": 12, "b96": 12, "dwordx2": 8, "b64": 8, "dword": 4, "b32": 4}
_NVIDIA_MATRIX = re.compile(r"\b(?:UTC)?[HQ]G?MMA\b")
_NVIDIA_THREADS = {"sm86": 1536, "sm89": 1536, "sm120": 1536}
"""That a unit holds, where it is not 2,048."""


class Load(NamedTuple):
    """One instruction that reads global memory, and the line of Triton that it came from."""

    size: int
    """Bytes for each thread."""
    file: str
    line: int


@dataclass(frozen=True)
class Resources:
    registers: int
    """For each thread. On AMD, vector and accumulator registers together."""
    spilled: int
    """Bytes for each thread."""
    shared_memory: int
    resident: int
    """Programs that fit a unit at once."""
    matrix_instructions: int
    loads: tuple[Load, ...] = ()
    """AMD only: those of the loops that multiply matrices, or all of them if there is no such loop."""


def resources(compiled: Any, arch: Architecture) -> Resources:
    return (_amd if arch.platform == "rocm" else _nvidia)(compiled, arch)


def _amd(compiled: Any, arch: Architecture) -> Resources:
    text, meta = compiled.asm["amdgcn"], compiled.metadata

    def number(name: str) -> int:
        return int(re.findall(rf"{name}:\s+(\d+)", text)[0])

    # A unit has four SIMDs. On Radeon a program may span a pair of units, which pool theirs and their LDS.
    pool = arch.shared_memory * (2 if re.match(r"gfx1[01]|gfx120", arch.name) else 1)
    resident = min(4 * number("; Occupancy") // meta.num_warps, pool // max(meta.shared, 1))
    spilled = max(4 * number(r"\.vgpr_spill_count"), number(r"\.private_segment_fixed_size"))
    matrix = len(_AMD_MATRIX.findall(text))
    return Resources(number(r"\.vgpr_count"), spilled, meta.shared, resident, matrix, _amd_loads(text))


def _amd_loads(text: str) -> tuple[Load, ...]:
    """LLVM's comments say which loop each block is in."""
    files = dict(re.findall(r'\.file\s+(\d+) (?:"[^"]*" )?"([^"]*)"', text))
    loads: dict[str | None, list[Load]] = defaultdict(list)
    multiplying, block, loop, place = set(), None, None, ("", 0)
    for line in text.splitlines():
        if found := re.match(r"\.L(BB\w+):|; %bb\.\d+:", line):
            block, loop = found[1], None
        if found := re.search(r"in Loop: Header=(\w+)", line):
            loop = found[1]
        elif "Loop Header: Depth" in line:
            loop = block
        elif found := re.match(r"\s+\.loc\s+(\d+) (\d+)", line):
            place = (files[found[1]], int(found[2])) if found[2] != "0" else place
        elif _AMD_MATRIX.match(line):
            multiplying.add(loop)
        elif found := _AMD_LOAD.match(line):
            loads[loop].append(Load(_amd_width(found[1]), *place))
    main = multiplying - {None}
    return tuple(load for loop, some in loads.items() if loop in main or not main for load in some)


def _amd_width(suffix: str) -> int:
    wide = next((_AMD_WIDTHS[part] for part in suffix.split("_") if part in _AMD_WIDTHS), None)
    return wide or (1 if re.search("byte|[biu]8", suffix) else 2)


def _nvidia(compiled: Any, arch: Architecture) -> Resources:
    from triton import knobs

    meta = compiled.metadata
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", text)[0])
    threads = meta.num_warps * arch.wave_size
    resident = min(
        65536 // (threads * -(-registers // 8) * 8),
        (arch.shared_memory + KIB) // (meta.shared + KIB),  # The driver keeps 1 KiB of each program's.
        _NVIDIA_THREADS.get(arch.name, 2048) // threads,
    )
    return Resources(registers, stack, meta.shared, resident, len(_NVIDIA_MATRIX.findall(text)))
