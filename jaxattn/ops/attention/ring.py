"""Attention over a sequence that is split among devices."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxattn.configs.attention.problem import MAX_LENGTH
from jaxattn.kernels.attention.description import Visibility
from jaxattn.lowering.attention.operands import AttentionOperands, Gradients, Residuals, map_arrays
from jaxattn.lowering.attention.plain import sinks_gradient
from jaxattn.lowering.primitive import own_rules, sum_to, vary_together
from jaxattn.ops.arguments import Implementation, flag, float_operands
from jaxattn.ops.attention import options as check
from jaxattn.ops.attention.core import AttentionConfig, Request, Results, named, with_gradient
from jaxattn.ops.attention.dense import Window
from jaxattn.ops.attention.route import Route


@own_rules()
def ring_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    axis_name: Any,
    causal: bool = False,
    scale: ArrayLike | None = None,
    window: Window = None,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    return_lse: bool = False,
    deterministic_grad: bool = False,
    implementation: Implementation = None,
    config: AttentionConfig = None,
) -> Any:
    """`flash_attention` over a sequence that is split, in order, over the mesh axis `axis_name`.

    Call it inside `jax.shard_map`, with this device's shard of `q`, `k`, `v` and `segment_ids`. It returns this
    device's shard of the result. K and V travel from device to device while the kernels run, and memory follows the
    shard's length, in the backward pass too. `window` counts positions in the whole sequence.
    """
    try:
        devices = jax.lax.axis_size(axis_name)
    except (NameError, TypeError):
        raise ValueError(f"axis_name must name an axis of an enclosing jax.shard_map, got {axis_name!r}") from None
    q, k, v = float_operands(q=q, k=k, v=v)
    queries, kv, shapes, options = check.main_operands(q, k, v, deterministic_grad)
    if (total := devices * max(shapes.q_size, shapes.kv_size)) > MAX_LENGTH:
        raise ValueError(f"q and k may have up to {MAX_LENGTH} tokens a sequence over all devices, got {total}")
    scores = check.score_changes(shapes, (queries, kv), scale=scale, softcap=softcap, sinks=sinks)
    left, right = check.band(causal, window, shapes.batch)
    offset = devices * (shapes.kv_size - shapes.q_size)
    visibility = Visibility(
        lower=None if left is None else jnp.full(shapes.batch, offset, jnp.int32) - left,
        upper=None if right is None else jnp.full(shapes.batch, offset, jnp.int32) + right,
    )
    if segment_ids is not None:
        q_segments, kv_segments = check.segments(segment_ids, shapes)
        visibility = visibility._replace(q_segments=q_segments, kv_segments=kv_segments)
    operands = AttentionOperands.of(queries, kv, visibility, scores)
    return_lse = flag("return_lse", return_lse)
    route = Route.of(axis_name, devices, shapes.q_size, shapes.kv_size, left, right)
    ring = _Ring(route, Request.checked(replace(options, partial=True), implementation, config))

    operands, _ = vary_together((operands, jax.lax.axis_index(axis_name)))
    operands = _on_keys(route.deal, _on_queries(route.deal, operands))
    if implementation == "xla":
        out, lse = named(*ring.plain(operands))
    else:
        ring.request.check_backward(next(ring.blocks(operands, _keys(operands), 0))[0])
        out, lse = _attend(ring, return_lse, operands)
    return (route.collect(out, -3), route.collect(lse[0], -1).mT) if return_lse else route.collect(out, -3)


def _on_queries(function: Callable[..., jax.Array], operands: AttentionOperands) -> AttentionOperands:
    """Calls `function` on each array that has a row for each query, with the `axis` that counts those."""
    visibility = map_arrays(lambda x, axes: function(x, axis=-1) if axes == ("queries",) else x, operands.visibility)
    return operands._replace(q=function(operands.q, axis=-3), visibility=visibility)


def _on_keys(function: Callable[..., jax.Array], operands: AttentionOperands) -> AttentionOperands:
    kv, segments = _keys(operands)
    kv = jax.tree.map(functools.partial(function, axis=-3), kv)
    return _with_keys(operands, (kv, None if segments is None else function(segments, axis=-1)))


def _keys(operands: AttentionOperands) -> Any:
    """What travels."""
    return operands.kv, operands.visibility.kv_segments


def _with_keys(operands: AttentionOperands, keys: Any) -> AttentionOperands:
    return operands._replace(kv=keys[0], visibility=operands.visibility._replace(kv_segments=keys[1]))


class _Sums(NamedTuple):
    """An online softmax over blocks, in fp32 and `[..., S, H, Dv or 1]`.

    Given `peak`, which has no derivative, a step is linear in the other two. So autodiff saves no copy of them.
    """

    weighted: jax.Array
    total: jax.Array
    peak: jax.Array

    @classmethod
    def start(cls, operands: AttentionOperands) -> "_Sums":
        zero = jnp.zeros_like(operands.q[..., :1], jnp.float32)
        nothing = jnp.broadcast_to(zero, (*zero.shape[:-1], operands.kv.v.rows.shape[-1]))
        sums = cls(nothing, zero, zero - jnp.inf)
        sinks = operands.scores.sinks
        return sums if sinks is None else sums.add(nothing, zero + sinks[..., None, :, None])

    def add(self, out: jax.Array, lse: jax.Array) -> "_Sums":
        peak = jax.lax.stop_gradient(jnp.maximum(self.peak, lse))
        shift = jnp.where(peak == -jnp.inf, 0, peak)
        decay, weight = jnp.exp(self.peak - shift), jnp.exp(lse - shift)
        return _Sums(self.weighted * decay + out * weight, self.total * decay + weight, peak)

    def finish(self, dtype: Any) -> Results:
        empty = self.peak == -jnp.inf
        total = jnp.where(empty, 1, self.total)
        return (self.weighted / total).astype(dtype), ((self.peak + jnp.log(total))[..., 0].mT,)


@dataclass(frozen=True)
class _Ring:
    route: Route
    request: Request

    def blocks(
        self, operands: AttentionOperands, keys: Any, shift: Any
    ) -> Iterator[tuple[AttentionOperands, Any, Any]]:
        """The operands of each kernel call on a step, with its query slot and key slot."""
        operands = _with_keys(operands, keys)._replace(scores=operands.scores._replace(sinks=None))
        for q_slot, kv_slot, lead, kv_length in self.route.pairs(shift):
            block = _on_queries(functools.partial(self.route.take, slot=q_slot), operands)
            block = _on_keys(functools.partial(self.route.take, slot=kv_slot), block)
            limits, visibility = (-block.q.shape[-3], block.kv.k.rows.shape[-3]), block.visibility
            lower, upper = (
                x if x is None else check.clamp(x + lead, *limits) for x in (visibility.lower, visibility.upper)
            )
            if kv_length is not None:
                kv_length = jnp.expand_dims(kv_length, range(block.q.ndim - 3))
            visibility = visibility._replace(lower=lower, upper=upper, kv_length=kv_length)
            yield vary_together(block._replace(visibility=visibility)), q_slot, kv_slot

    def forward(self, operands: AttentionOperands, return_lse: bool) -> Results:
        visit = functools.partial(self._attend, self.request.forward, operands)
        out, lse = self._circle(visit, _Sums.start(operands), _keys(operands)).finish(operands.q.dtype)
        return out, lse if return_lse else ()

    def plain(self, operands: AttentionOperands) -> Results:
        """For autodiff, which would save the keys of every step. Here a step fetches its own, in both passes."""
        first, *rest = self.route.shifts

        def visit(sums: _Sums, shift: Any, fetch: Callable[[Any], Any]) -> _Sums:
            return self._attend(self.request.plain, operands, sums, fetch(_keys(operands)), shift)

        def step(sums: _Sums, number: jax.Array) -> tuple[_Sums, None]:
            fetches = [functools.partial(self.route.pass_on, shift=shift) for shift in rest]
            return visit(sums, rest[0] + number, functools.partial(jax.lax.switch, number, fetches)), None

        sums = visit(_Sums.start(operands), first, functools.partial(self.route.pass_on, shift=first))
        if rest:
            sums, _ = jax.lax.scan(jax.checkpoint(step), sums, jnp.arange(len(rest)))
        return sums.finish(operands.q.dtype)

    def backward(self, residuals: Residuals, wanted: tuple[str, ...]) -> Gradients:
        """The gradients of k and v follow them round, one step behind, and then go home."""
        operands, route = residuals.operands, self.route
        by_kernels = ("scale",) if "scale" in wanted else ()

        def visit(sums: Gradients, keys: Any, shift: Any) -> Gradients:
            if not isinstance(shift, int) or shift != route.shifts[0]:
                sums = sums._replace(k=route.pass_on(sums.k, 1), v=route.pass_on(sums.v, 1))
            for block, q_slot, kv_slot in self.blocks(operands, keys, shift):
                rows = zip(residuals[1:], (-3, -1, -3, -1), strict=True)
                saved = (jax.tree.map(functools.partial(route.take, slot=q_slot, axis=axis), x) for x, axis in rows)
                new = self.request.backward(Residuals._make([block, *saved]), by_kernels)
                dq, dk, dv = (
                    route.put(total, route.take(total, slot, -3) + part, slot, -3)
                    for total, part, slot in zip(sums[:3], new[:3], (q_slot, kv_slot, kv_slot), strict=True)
                )
                sums = Gradients(dq, dk, dv, jax.tree.map(jnp.add, sums.scores, new.scores))
            return sums

        like = Gradients.primals(operands, by_kernels)
        sums = self._circle(visit, jax.tree.map(lambda x: jnp.zeros_like(x, jnp.float32), like), _keys(operands))
        dk, dv = route.pass_on((sums.k.astype(like.k.dtype), sums.v.astype(like.v.dtype)), -route.shifts[-1])
        d_sinks = _sinks_gradient(residuals) if "sinks" in wanted else None
        return Gradients(sums.q.astype(operands.q.dtype), dk, dv, sums.scores._replace(sinks=d_sinks))

    def _attend(
        self,
        kernel: Callable[[AttentionOperands], Any],
        operands: AttentionOperands,
        sums: _Sums,
        keys: Any,
        shift: Any,
    ) -> _Sums:
        for block, slot, _ in self.blocks(operands, keys, shift):
            out, [lse] = kernel(block)
            part = _Sums(*(self.route.take(x, slot, -3) for x in sums)).add(out, lse.mT[..., None])
            sums = _Sums(*(self.route.put(x, y, slot, -3) for x, y in zip(sums, part, strict=True)))
        return sums

    def _circle[T](self, visit: Callable[[T, Any, Any], T], state: T, keys: Any) -> T:
        """Visits the keys of each step. Passing them on does not wait for the visit, so XLA overlaps the two."""
        route, shifts = self.route, self.route.shifts

        def step(carry: tuple[T, Any], shift: Any) -> tuple[tuple[T, Any], None]:
            return (visit(*carry, shift), route.pass_on(carry[1], 1)), None

        carry = state, route.pass_on(keys, shifts[0])
        if len(shifts) > 1:
            carry, _ = step(carry, shifts[0])
        if len(shifts) > 2:
            carry, _ = jax.lax.scan(step, carry, jnp.arange(shifts[1], shifts[-1]))
        return visit(*carry, shifts[-1])


def _sinks_gradient(residuals: Residuals) -> jax.Array:
    operands, out, lse, d_out, d_lse = residuals
    delta = (out.astype(jnp.float32) * d_out).sum(-1).mT - (0 if d_lse is None else d_lse)
    return sum_to(sinks_gradient(operands.scores.sinks, lse, delta), operands.scores.sinks)


_attend = with_gradient(_Ring.forward, _Ring.backward)
