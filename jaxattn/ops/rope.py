"""`rope` and `qk_norm_rope_quant`."""

import functools
from dataclasses import replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.typing import ArrayLike, DTypeLike

from jaxattn.configs.rope import RopeConfig
from jaxattn.formats import E8M0
from jaxattn.lowering.primitive import sum_to, vary_together
from jaxattn.lowering.quantize.operands import FP8_DTYPES, SCALE_DTYPES, Quantized, Scheme
from jaxattn.lowering.rope import plain
from jaxattn.lowering.rope.operands import Angles, RopeOperands, RopeOptions, Stream
from jaxattn.lowering.rope.primitive import backward_op, forward_op, refuse_table_derivatives, rotation_op
from jaxattn.ops import arguments
from jaxattn.ops.derivatives import not_differentiable, reverse_only

DEFAULT_EPS = 1e-6


def rope(
    x: ArrayLike,
    cos: ArrayLike,
    sin: ArrayLike,
    *,
    positions: ArrayLike | None = None,
    interleaved: bool = False,
    rotate: Literal["first", "last"] = "first",
    implementation: arguments.Implementation = None,
    config: RopeConfig | None = None,
) -> jax.Array:
    """Rotary position embedding: each pair of channels `(a, b)` becomes `(a cos - b sin, a sin + b cos)`.

    It works in fp32 and rounds once. It is differentiable in `x`, in both modes and to any order.

    Args:
        x: `[..., S, H, D]`, in float16, bfloat16 or float32.
        cos: A table `[max_position, R / 2]`, where R channels turn and the other `D - R` pass through.
        sin: Likewise.
        positions: Integers `[..., S]`, whose batch axes may broadcast. The default is `0..S-1`. A token at a negative
            position is not turned. One past the table raises, or if traced gets NaN in the channels that turn.
        interleaved: Pair neighbouring channels, and not `c` with `c + R / 2`.
        rotate: Whether the `"first"` or the `"last"` R channels turn.
        implementation: `None`, `"triton"` for a kernel, or `"xla"` for plain JAX.
        config: Forces a tiling.
    """
    arguments.check_implementation(implementation, config)
    arguments.check_config(config, RopeConfig)
    [x] = _heads(x=x)
    operands = vary_together(RopeOperands((Stream(x),), _angles(x, cos, sin, positions)))
    options = _pairing(interleaved, rotate)
    if implementation == "xla":
        return _plain(operands, options)[0]
    [y] = rotation_op(operands, options, batch_rank=x.ndim - 3, implementation=implementation, config=config)
    return y


def qk_norm_rope_quant(
    q: ArrayLike,
    k: ArrayLike,
    cos: ArrayLike,
    sin: ArrayLike,
    *,
    positions: ArrayLike | None = None,
    norm: bool = True,
    q_weight: ArrayLike | None = None,
    k_weight: ArrayLike | None = None,
    eps: float = DEFAULT_EPS,
    interleaved: bool = False,
    rotate: Literal["first", "last"] = "first",
    q_dtype: DTypeLike | None = None,
    k_dtype: DTypeLike | None = None,
    group_size: int | None = None,
    scale_dtype: DTypeLike = jnp.float32,
    implementation: arguments.Implementation = None,
    config: RopeConfig | None = None,
) -> tuple[Any, Any]:
    """RMS-normalises, weights, rotates and optionally quantises `q` and `k`, in one launch.

    It works in fp32 and rounds once. A result that is not quantised has a gradient in its input and its weight.
    `cos`, `sin`, `positions`, `interleaved`, `rotate`, `implementation` and `config` are those of `rope`.

    Args:
        q: `[..., S, Hq, D]`, in float16, bfloat16 or float32.
        k: `[..., S, Hkv, D]`, in the same dtype.
        norm: Divide each head by `sqrt(mean(x ** 2) + eps)`.
        q_weight: `[D]`, multiplied in after the norm and before the rotation.
        k_weight: Likewise.
        eps: Static.
        q_dtype: An FP8 type makes that result a `Quantized` with block `(group_size,)`.
        k_dtype: Likewise.
        group_size: Channels that share a scale. It must divide D; the default is the whole head.
        scale_dtype: float32, or `float8_e8m0fnu` for powers of two.

    Returns:
        `(q, k)`, each an array of its input's shape and dtype, or a `Quantized`.
    """
    arguments.check_implementation(implementation, config)
    arguments.check_config(config, RopeConfig)
    q, k = _heads(q=q, k=k)
    if (k.shape[:-2], k.shape[-1]) != (q.shape[:-2], q.shape[-1]):
        raise ValueError(f"k must have the shape of q, {q.shape}, on every axis but the heads', got {k.shape}")
    options = replace(
        _pairing(interleaved, rotate),
        eps=_eps(norm, eps),
        schemes=_schemes(q, group_size, scale_dtype, q_dtype=q_dtype, k_dtype=k_dtype),
    )
    given = Stream(q, _weight("q_weight", q_weight, q)), Stream(k, _weight("k_weight", k_weight, k))
    streams, angles = vary_together(RopeOperands(given, _angles(q, cos, sin, positions)))

    schemes = options.schemes
    inputs = tuple(jax.lax.stop_gradient(s) if scheme else s for s, scheme in zip(streams, schemes, strict=True))
    if implementation == "xla":
        results = _plain(RopeOperands(inputs, angles), options)
    else:
        results = _fused(reverse_only(RopeOperands(inputs, angles)), options, implementation, config)
    q_out, k_out = (
        not_differentiable(jax.lax.stop_gradient(y), (stream, angles)) if isinstance(y, Quantized) else y
        for y, stream in zip(results, streams, strict=True)
    )
    return q_out, k_out


def _plain(operands: RopeOperands, options: RopeOptions) -> list[Any]:
    function = functools.partial(plain.forward, options=options)
    return forward_op.unbound(function, operands, options, batch_rank=operands.angles.cos.ndim - 2)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def _fused(
    operands: RopeOperands, options: RopeOptions, implementation: arguments.Implementation, config: RopeConfig | None
) -> list[Any]:
    batch_rank = operands.angles.cos.ndim - 2
    return forward_op(operands, options, batch_rank=batch_rank, implementation=implementation, config=config)


def _fused_forward(
    primals: Any, options: RopeOptions, implementation: arguments.Implementation, config: RopeConfig | None
) -> Any:
    refuse_table_derivatives(table.perturbed for table in primals.angles[:2])
    operands = custom_vjp_primal_tree_values(primals)
    # Which gradients are wanted, and their types, are static. So they travel as the residuals' structure.
    saved = {
        (i, weight is not None and weight.perturbed, jax.typeof(x.value).to_ct_aval()): (
            stream._replace(x=None) if options.eps is None and weight is None else stream
        )
        for i, ((x, weight, _), stream) in enumerate(zip(primals.streams, operands.streams, strict=True))
        if x.perturbed or (weight is not None and weight.perturbed)
    }
    return _fused(operands, options, implementation, config), (saved, operands.angles)


def _fused_backward(
    options: RopeOptions,
    implementation: arguments.Implementation,
    config: RopeConfig | None,
    residuals: Any,
    cotangents: list[Any],
) -> tuple[Any]:
    saved, angles = residuals
    used = {key: stream for key, stream in saved.items() if not isinstance(cotangents[key[0]], SymbolicZero)}
    gradients = [Stream(None), Stream(None)]
    if used:
        results = backward_op(
            RopeOperands(tuple(stream._replace(cotangent=cotangents[i]) for (i, *_), stream in used.items()), angles),
            replace(options, schemes=(None,) * len(used), weight_gradients=tuple(wanted for _, wanted, _ in used)),
            batch_rank=angles.cos.ndim - 2,
            implementation=implementation,
            config=config,
        )
        for ((i, wanted, like), stream), (x, weight) in zip(used.items(), results, strict=True):
            gradients[i] = Stream(sum_to(x, like), sum_to(weight, stream.weight) if wanted else None)
    return (RopeOperands(tuple(gradients), None),)  # type: ignore[arg-type]


_fused.defvjp(_fused_forward, _fused_backward, symbolic_zeros=True)


def _heads(**named: Any) -> list[jax.Array]:
    arrays = arguments.float_operands(**named)
    for name, x in zip(named, arrays, strict=True):
        if x.ndim < 3:
            raise ValueError(f"{name} must have shape [..., S, H, D], got {x.shape}")
    return arrays


def _shared(value: jax.Array, x: jax.Array) -> jax.Array:
    """A table or weight, with batch axes of size 1 and a dtype that the kernels read."""
    value = value if value.dtype in arguments.KERNEL_DTYPES else value.astype(jnp.float32)
    return jnp.expand_dims(value, range(x.ndim - 3))


def _angles(x: jax.Array, cos: Any, sin: Any, positions: Any) -> Angles:
    cos, sin = arguments.array("cos", cos, "floating"), arguments.array("sin", sin, "floating")
    if cos.ndim != 2:
        raise ValueError(f"cos must be a table [max_position, R / 2], got shape {cos.shape}")
    if sin.shape != cos.shape:
        raise ValueError(f"sin must have the shape of cos, {cos.shape}, got {sin.shape}")
    if 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(
            f"cos of shape {cos.shape} turns {2 * cos.shape[1]} channels, but a head has {x.shape[-1]}: "
            f"a table has one column for each pair, so at most {x.shape[-1] // 2}"
        )
    checked = None if positions is None else _positions(positions, x)
    _check_table_length(cos, x, positions)
    return Angles(_shared(cos, x), _shared(sin, x), checked)


def _check_table_length(cos: jax.Array, x: jax.Array, positions: Any) -> None:
    """As far as is known while tracing. The other positions past the table give NaN."""
    rows, length = cos.shape[0], x.shape[-3]
    if 0 in x.shape[:-2] or jax.export.is_symbolic_dim(rows):
        return
    table = f"the tables cos and sin have {rows} rows"
    if rows == 0:
        raise ValueError(f"{table}, but need one for each position")
    if positions is None:
        if not jax.export.is_symbolic_dim(length) and length > rows:
            raise ValueError(f"{table}, but a sequence of {length} tokens needs one for each")
    elif all(map(_is_readable, jax.tree.leaves(positions))) and (last := np.max(jax.device_get(positions))) >= rows:
        raise ValueError(f"{table}, but positions go up to {last}")


def _is_readable(value: Any) -> bool:
    return not isinstance(value, jax.core.Tracer) and getattr(value, "is_fully_addressable", True)


def _positions(value: Any, x: jax.Array) -> jax.Array:
    # A position too wide for int32 must not wrap around into the table.
    top = np.iinfo(np.int32).max
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu" and value.itemsize == 8:
        value = value.clip(-1, top)
    positions, tokens = arguments.array("positions", value, "integer"), x.shape[:-2]
    shape = (1,) * (len(tokens) - positions.ndim) + positions.shape
    fits = 0 < positions.ndim <= len(tokens) and shape[-1] == tokens[-1]
    if not fits or any(size not in (1, full) for size, full in zip(shape, tokens, strict=True)):
        raise ValueError(f"positions must have shape {tokens}, or 1 on a batch axis, got {positions.shape}")
    if (limits := jnp.iinfo(positions.dtype)).max > top:
        positions = positions.clip(max(limits.min, -1), top)
    return positions.astype(jnp.int32).reshape(shape)


def _weight(name: str, value: Any, x: jax.Array) -> jax.Array | None:
    if value is None:
        return None
    weight = arguments.array(name, value, "floating")
    if weight.shape != x.shape[-1:]:
        raise ValueError(f"{name} must have shape {x.shape[-1:]}, one value for each channel, got {weight.shape}")
    return _shared(weight, x)


def _pairing(interleaved: Any, rotate: Any) -> RopeOptions:
    if not isinstance(rotate, str) or rotate not in ("first", "last"):
        raise ValueError(f'rotate must be "first" or "last", got {rotate!r}')
    return RopeOptions(arguments.flag("interleaved", interleaved), last=rotate == "last")


def _eps(norm: Any, eps: Any) -> float | None:
    eps = arguments.static_number("eps", eps)
    if eps < 0:
        raise ValueError(f"eps must be 0 or more, got {eps}")
    if arguments.flag("norm", norm):
        return eps
    if eps != DEFAULT_EPS:
        raise ValueError(f"eps belongs to the norm, so it needs norm=True, got eps={eps} with norm=False")
    return None


def _schemes(x: jax.Array, group_size: Any, scale_dtype: Any, **named: Any) -> tuple[Scheme | None, ...]:
    scale_dtype = arguments.one_of("scale_dtype", scale_dtype, SCALE_DTYPES)
    if group_size is not None:
        if not isinstance(group_size, int | np.integer) or isinstance(group_size, bool):
            raise TypeError(f"group_size must be a static integer or None, got {type(group_size).__name__}")
        if group_size < 1 or x.shape[-1] % group_size:
            raise ValueError(f"group_size must divide the head dimension, {x.shape[-1]}, got {group_size}")
    dtypes = [
        x.dtype if value is None else arguments.one_of(name, value, (*FP8_DTYPES, x.dtype))
        for name, value in named.items()
    ]
    if all(dtype == x.dtype for dtype in dtypes) and (group_size is not None or scale_dtype == E8M0.dtype):
        option = f"scale_dtype={scale_dtype}" if group_size is None else f"group_size={group_size}"
        raise ValueError(f"{option} needs an FP8 type in q_dtype or k_dtype, and neither has one")
    block = (group_size and int(group_size),)
    return tuple(None if dtype == x.dtype else Scheme(block, dtype, scale_dtype) for dtype in dtypes)
