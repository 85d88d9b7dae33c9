"""Reads AMD machine code: its instructions by kind, and which of them make up a kernel's main loop."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

type Kind = Literal["matrix", "vector", "lds", "global", "wait", "barrier", "scalar"]

_KINDS: dict[Kind, str] = {
    "matrix": r"v_(mfma|wmma)_",
    "vector": r"v_(?!nop)",
    "lds": r"ds_",
    "global": r"(global|buffer|flat|scratch)_(load|store|atomic)",
    "wait": r"s_wait(cnt$|_(?!alu))",
    "barrier": r"s_barrier(_wait)?$",
    "scalar": "",
}
"""The first that matches the start of an instruction's name."""


class Instruction(NamedTuple):
    name: str
    operands: str
    kind: Kind
    file: str
    line: int
    """Of the Triton source that it came from."""

    @property
    def width(self) -> int:
        """The bytes that it moves for each thread, if it accesses memory."""
        if words := re.search(r"dword(?:x(\d))?", self.name):
            return 4 * int(words[1] or 1)
        bits = re.search(r"_[biuf](8|16|32|64|96|128)(_|$)", self.name)
        each = int(bits[1]) // 8 if bits else 1 if "byte" in self.name else 2
        return 2 * each if re.match(r"ds_(read2|write2|\w+_2addr)", self.name) else each

    @property
    def loads(self) -> bool:
        """From global memory. A reload of a spilled register does not count."""
        return bool(re.match(r"(global|buffer|flat)_load", self.name))

    @property
    def copies_to_lds(self) -> bool:
        """Whether it is an asynchronous load, which passes through no register."""
        return self.loads and ("_lds" in self.name or self.operands.endswith(" lds"))


@dataclass
class Block:
    """A basic block."""

    label: str
    loop: str | None = None
    """The label of the innermost loop that it is in."""
    innermost: bool = False
    """Whether it heads a loop that holds no other."""
    instructions: list[Instruction] = field(default_factory=list)
    successors: set[str] = field(default_factory=set)


def read_blocks(text: str) -> list[Block]:
    """LLVM's comments say which loop each block is in."""
    files = dict(re.findall(r'\.file\s+(\d+) (?:"[^"]*" )?"([^"]*)"', text))
    blocks, place = [Block("")], ("", 0)
    for line in text.partition(".Lfunc_end0")[0].splitlines():
        if found := re.match(r"\.L(BB\w+):|; %(bb\.\d+):", line):
            label, last = found[1] or found[2], blocks[-1]
            if not last.instructions or last.instructions[-1].name not in ("s_branch", "s_endpgm"):
                last.successors.add(label)
            blocks.append(Block(label))
        block = blocks[-1]
        if found := re.search(r"in Loop: Header=(\w+)", line):
            block.loop = found[1]
        elif "Loop Header: Depth" in line:
            block.loop, block.innermost = block.label, "Inner Loop" in line
        elif found := re.match(r"\s+\.loc\s+(\d+) (\d+)", line):
            place = (files[found[1]], int(found[2])) if found[2] != "0" else place
        elif found := re.match(r"\s+([a-z]\w+)([^;]*)", line):
            kind = next(kind for kind, pattern in _KINDS.items() if re.match(pattern, found[1]))
            block.instructions.append(Instruction(found[1], found[2].strip(), kind, *place))
            block.successors.update(re.findall(r"\.L(BB\w+)", found[2]))
    return blocks


def instructions(blocks: Iterable[Block], kind: Kind | None = None) -> list[Instruction]:
    return [x for block in blocks for x in block.instructions if kind in (None, x.kind)]


def widths(blocks: Iterable[Block], kind: Kind) -> dict[int, int]:
    """How many accesses there are of each width, the widest first."""
    return dict(sorted(Counter(x.width for x in instructions(blocks, kind)).items(), reverse=True))


def matrix_loops(blocks: list[Block]) -> list[list[Block]]:
    """The loops that multiply matrices; or if there is none, the whole kernel."""
    loops = defaultdict(list)
    for block in blocks:
        loops[block.loop].append(block)
    return [loop for label, loop in loops.items() if label and instructions(loop, "matrix")] or [blocks]


def main_loop(blocks: list[Block]) -> list[Block]:
    """The inner loop that multiplies most. Of attention's two, the leaner is that over blocks which need no mask."""

    def rank(loop: list[Block]) -> tuple[bool, int, int]:
        return any(block.innermost for block in loop), len(instructions(loop, "matrix")), -len(instructions(loop))

    return max(matrix_loops(blocks), key=rank)


def unavoidable(loop: list[Block]) -> list[Block]:
    """The blocks that run in every turn that passes through the one that multiplies most."""
    busiest = max(loop, key=lambda block: len(instructions([block], "matrix")))

    def comes_round(without: Block) -> bool:
        allowed = {block.label: block for block in loop if block is not without}
        reached, ahead = set[str](), set(busiest.successors)
        while ahead := (ahead & allowed.keys()) - reached:
            reached |= ahead
            ahead = {label for at in ahead for label in allowed[at].successors}
        return busiest.label in reached

    return [block for block in loop if not comes_round(block)]
