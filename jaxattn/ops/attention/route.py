"""Which keys meet which queries on each step of a ring, and how they get there."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn.configs.tiles import cdiv


@dataclass(frozen=True)
class Route:
    """On the step of `shift`, device `i` holds the keys of device `i - shift`.

    Under a causal mask the later devices would have all the work. So there the sequence is cut into `2n` chunks, and
    device `i` takes chunks `i` and `2n - 1 - i`: the even one in its slot 0, and the odd one in its slot 1. Otherwise a
    device's one slot is its own shard.
    """

    axis_name: Any
    devices: int
    q_size: int
    kv_size: int
    shifts: range
    zigzag: bool

    @classmethod
    def of(cls, axis_name: Any, devices: int, q_size: int, kv_size: int, left: Any, right: Any) -> "Route":
        """A query sees `left` and `right` of itself. Each is a number, an array, or None for no limit."""
        aligned = q_size == kv_size > 0
        behind, ahead = (cdiv(x, q_size) if aligned and isinstance(x, int) else devices for x in (left, right))
        # A short window gives all devices much the same work as they are, and needs only their neighbours.
        zigzag = devices > 1 and ahead == 0 and 2 * behind > devices
        shifts = range(devices) if zigzag or behind + ahead >= devices else range(-ahead, behind + 1)
        return cls(axis_name, devices, q_size, kv_size, shifts, zigzag)

    def pass_on(self, arrays: Any, shift: int) -> Any:
        if shift % self.devices == 0:
            return arrays
        return self._send(arrays, [(i + shift) % self.devices for i in range(self.devices)])

    def pairs(self, shift: Any) -> Iterator[tuple[Any, Any, Any, Any]]:
        """The blocks that may be visible on a step. A shift of 0 must be static.

        Each is its query slot and key slot, how far its queries start after its keys, and how many keys are real
        (None for all).
        """
        here = jax.lax.axis_index(self.axis_name)
        there = (here - shift) % self.devices
        if not self.zigzag:
            yield 0, 0, here * self.q_size - there * self.kv_size, None
            return
        last, half = 2 * self.devices - 1, cdiv(self.q_size, 2)
        early, late = (here, there), (last - here, last - there)
        if isinstance(shift, int) and shift == 0:
            chunks = [early, late]
        else:  # One of the two lies wholly above the diagonal.
            chunks = [(jnp.where(there < here, here, last - here), jnp.where(there < here, there, last - there))]
        for q_chunk, kv_chunk in (*chunks, (last - here, there)):
            q_slot, kv_slot = q_chunk % 2, kv_chunk % 2
            lead = (q_chunk // 2 - kv_chunk // 2) * self.q_size + (q_slot - kv_slot) * half
            yield q_slot, kv_slot, lead, half - kv_slot if self.q_size % 2 else None

    def take(self, x: jax.Array, slot: Any, axis: int) -> jax.Array:
        half = x.shape[axis] // 2
        return jax.lax.dynamic_slice_in_dim(x, slot * half, half, axis % x.ndim) if self.zigzag else x

    def put(self, x: jax.Array, part: jax.Array, slot: Any, axis: int) -> jax.Array:
        start = slot * part.shape[axis]
        return jax.lax.dynamic_update_slice_in_dim(x, part, start, axis % x.ndim) if self.zigzag else part

    def deal(self, x: jax.Array, axis: int) -> jax.Array:
        """From a shard of the sequence in order to this device's slots. An odd length is padded."""
        if not self.zigzag:
            return x
        x = jnp.pad(x, [(0, size % 2 if i == axis % x.ndim else 0) for i, size in enumerate(x.shape)])
        return jnp.concatenate(
            [self._send(y, self._owners(slot)) for slot, y in enumerate(jnp.split(x, 2, axis))], axis
        )

    def collect(self, x: jax.Array, axis: int) -> jax.Array:
        """Undoes `deal`."""
        if not self.zigzag:
            return x
        homes = [[self._owners(slot).index(device) for device in range(self.devices)] for slot in (0, 1)]
        x = jnp.concatenate(list(map(self._send, jnp.split(x, 2, axis), homes)), axis)
        return jax.lax.slice_in_dim(x, 0, self.q_size, axis=axis % x.ndim)

    def _owners(self, slot: int) -> list[int]:
        """Where each device's first or second half goes."""
        return [min(chunk, 2 * self.devices - 1 - chunk) for chunk in range(slot, 2 * self.devices, 2)]

    def _send(self, arrays: Any, targets: list[int]) -> Any:
        return jax.lax.ppermute(arrays, self.axis_name, list(enumerate(targets)))
