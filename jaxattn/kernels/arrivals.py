"""Tells the last of several programs that it is the last, so that it can combine their results in the same launch.

Clearing counters would take a launch of its own, so they are outputs that start with whatever the memory held. A
counter is a pair of int32, and is in use only while its upper 48 bits hold a mark, which the last program wipes off.
The mark is three NaNs, in either 16-bit format, with payloads that no arithmetic produces.
"""

import triton
import triton.language as tl

_MARK = tl.constexpr(0x7FB5_FFA9_7F93)
_COUNT_BITS = tl.constexpr(16)


@triton.jit
def expect(counters: tl.tensor, index: tl.tensor) -> tuple:
    """A ticket for one of `counters [n, 2]`. Taken early, its load costs no time. It need not be used."""
    counter = counters.to(tl.pointer_type(tl.int64)) + index
    return counter, tl.load(counter)


@triton.jit
def last_to_arrive(ticket: tl.tuple, programs: tl.tensor) -> tl.tensor:
    """Each of so many `programs`, fewer than 2¹⁶, calls this once. The last may then read what all have stored."""
    counter, seen = ticket
    # Of the programs that saw no mark, the first puts it there. The others then find the counter changed.
    marked = tl.full([], _MARK << _COUNT_BITS, tl.int64)
    tl.atomic_cas(counter, tl.where(seen >> _COUNT_BITS == _MARK, 0, seen), marked, sem="relaxed")
    tl.debug_barrier()
    last = tl.atomic_add(counter, 1, sem="acq_rel") == marked + programs - 1
    tl.store(counter, 0, last)
    return last
