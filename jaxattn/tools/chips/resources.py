"""Reads what a compiled kernel uses out of its machine code."""

import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from typing import Any

from jaxattn.configs.architectures import KIB, Architecture
from jaxattn.tools.chips import bound, isa

_NVIDIA_MATRIX = re.compile(r"\b(?:UTC)?[HQ]G?MMA\b")
_NVIDIA_THREADS = {"sm86": 1536, "sm89": 1536, "sm120": 1536}
"""That a unit holds, where it is not 2,048."""


@dataclass(frozen=True)
class MainLoop:
    """The instructions of one turn, on AMD. For a kernel with no loop that multiplies, those of the whole kernel."""

    matrix: int
    vector: int
    lds: dict[int, int]
    memory: dict[int, int]
    """Accesses to LDS and to global memory, by their bytes for each thread."""
    asynchronous: int
    """Of the latter, the copies straight into LDS."""
    waits: int
    barriers: int
    cycles: bound.Cycles | None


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
    waves: float
    """Of those programs, for each SIMD. A unit has four."""
    loop: MainLoop | None = None
    loads: tuple[isa.Instruction, ...] = ()
    """AMD only: those of the loops that multiply matrices, or all of them if there is no such loop."""


def resources(compiled: Any, arch: Architecture) -> Resources:
    return (_amd if arch.platform == "rocm" else _nvidia)(compiled, arch)


def _amd(compiled: Any, arch: Architecture) -> Resources:
    text, meta = compiled.asm["amdgcn"], compiled.metadata

    def number(name: str) -> int:
        return int(re.findall(rf"{name}:\s+(\d+)", text)[0])

    # On Radeon a program may span a pair of compute units, which pool their SIMDs and their LDS.
    pool = arch.shared_memory * (2 if arch.radeon else 1)
    resident = min(4 * number("; Occupancy") // meta.num_warps, pool // max(meta.shared, 1))
    spilled = number(r"\.private_segment_fixed_size")
    blocks = isa.read_blocks(text)
    return Resources(
        number(r"\.vgpr_count"),
        spilled,
        meta.shared,
        resident,
        len(isa.instructions(blocks, "matrix")),
        resident * meta.num_warps / 4,
        _main_loop(isa.main_loop(blocks), arch),
        tuple(x for loop in isa.matrix_loops(blocks) for x in isa.instructions(loop) if x.loads),
    )


def _main_loop(loop: list[isa.Block], arch: Architecture) -> MainLoop:
    count = Counter(x.kind for x in isa.instructions(loop))
    return MainLoop(
        count["matrix"],
        count["vector"],
        isa.widths(loop, "lds"),
        isa.widths(loop, "global"),
        sum(x.copies_to_lds for x in isa.instructions(loop)),
        count["wait"],
        count["barrier"],
        bound.cycles(loop, arch.name, arch.wave_size),
    )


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
    matrix = len(_NVIDIA_MATRIX.findall(text))
    return Resources(registers, stack, meta.shared, resident, matrix, resident * meta.num_warps / 4)
