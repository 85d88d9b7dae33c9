"""The GEMM primitive and its derivatives, which are more of the same primitive."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jaxattn.configs import gemm as rules
from jaxattn.configs.architectures import Architecture
from jaxattn.configs.gemm.hopper import HopperGemm
from jaxattn.configs.gemm.portable import PortableGemm
from jaxattn.configs.gemm.problem import GemmProblem
from jaxattn.configs.selection import Family, Registry, on_sm90
from jaxattn.lowering.gemm import plain, shards
from jaxattn.lowering.gemm.plain import Operands, Options
from jaxattn.lowering.primitive import Call, Op, Run, sum_to
from jaxattn.lowering.quantize.operands import Quantized
from jaxattn.lowering.sharding.division import Axes, Division

_FP32 = jnp.dtype(jnp.float32)

REGISTRY = Registry(
    [
        Family(HopperGemm, rules.hopper_rule, "jaxattn.lowering.gemm.launches", on_sm90),
        Family(PortableGemm, rules.portable_rule, "jaxattn.lowering.gemm.launches"),
    ],
    prefer_plain=rules.prefer_plain,
    candidates=rules.candidates,
    bucketed="m",
)


class Gemm(Op):
    """Takes `Operands` and `Options`."""

    name = "gemm"
    registry = REGISTRY
    any_values = True

    def __init__(self) -> None:
        super().__init__()
        ad.primitive_jvps[self.primitive] = self._jvp
        ad.primitive_transposes[self.primitive] = self._transpose

    def results(self, operands: Operands, call: Call) -> jax.ShapeDtypeStruct:
        m, n, _ = plain.sizes(operands, call.options)
        columns = n // 2 if call.options.activation == "swiglu" else n
        batch = list(call.batch(operands))
        for axis in call.options.summed:
            batch[axis] = 1
        return jax.ShapeDtypeStruct((*batch, m, columns), call.options.out_dtype)

    def problem(self, operands: Operands, call: Call) -> GemmProblem:
        options: Options = call.options
        if options.summed:
            operands = jax.eval_shape(lambda given: _deepened(given, call), operands)
        (a, b, bias), (m, n, k) = operands, plain.sizes(operands, options)
        batch = call.batch(operands)
        examples = math.prod(batch)
        shared_weights = math.prod(call.batch((b, bias))) == 1
        if shared_weights and a.shape[:-2] == batch and not options.transpose_a:
            m, examples = examples * m, 1
        epilogue = None if bias is None else "bias"
        if options.activation:
            epilogue = "swiglu" if options.activation == "swiglu" else "activation"
        b_scales = None
        if isinstance(b, Quantized):
            along_k, across = b.block[:: -1 if options.transpose_b else 1]
            b_scales = "block" if across != 1 else "group" if along_k else "column"
        return GemmProblem(
            *(m, n, k, a.dtype.name),
            b_dtype=b.dtype.name if b.dtype != a.dtype else None,
            out_dtype=options.out_dtype.name if options.out_dtype != plain.plain_dtype(a, b) else None,
            examples=examples,
            transpose_a=options.transpose_a,
            transpose_b=options.transpose_b,
            epilogue=epilogue,
            b_scales=b_scales,
            exact=options.exact,
        )

    def axes(self, operands: Operands, call: Call) -> tuple[Any, Axes]:
        return shards.axes(operands, call.options)

    def on_shard(self, operands: Operands, call: Call, division: Division, run: Run) -> jax.Array:
        return shards.product(operands, call, division, run)

    def plain(self, operands: Operands, call: Call) -> jax.Array:
        return plain.gemm(_deepened(operands, call), call.options)

    def kernels(self, operands: Operands, call: Call, config: Any, arch: Architecture) -> jax.Array:
        deep = _deepened(operands, call)
        product = self.launches(config).Product(
            deep, call.options, call.batch(deep), self.problem(operands, call), arch
        )
        return product.run(config).reshape(self.results(operands, call).shape)

    def _again(self, operands: Operands, call: Call, **options: Any) -> jax.Array:
        return self.bind(operands, replace(call, options=replace(call.options, **options)))

    def _jvp(self, primals: Sequence[Any], tangents: Sequence[Any], *, call: Call) -> Any:
        options: Options = call.options
        operands = call.structure.unflatten(primals)
        moving = call.structure.unflatten([None if isinstance(t, ad.Zero) else t for t in tangents])
        for name, tangent in zip("ab", moving, strict=False):
            if isinstance(tangent, Quantized) and jax.tree.leaves(tangent):
                raise TypeError(
                    f"gemm has no derivative in {name}, which is Quantized; use jax.lax.stop_gradient on it"
                )
        # The activation is left to JAX, which needs what went into it.
        dtype = _FP32 if options.activation else options.out_dtype
        product = self._again(operands, call, activation=None, out_dtype=dtype)
        terms = [
            self._again(operands._replace(bias=None, **{name: tangent}), call, activation=None, out_dtype=dtype)
            for name, tangent in zip("ab", moving, strict=False)
            if jax.tree.leaves(tangent)
        ]
        terms = [term.astype(_FP32) for term in terms]
        if moving.bias is not None:
            terms.append(moving.bias[..., None, :].astype(_FP32))
        terms = [_spread(term, product) for term in terms]
        out, tangent = jax.jvp(
            lambda x: plain.ACTIVATIONS[options.activation](x).astype(options.out_dtype),
            (product,),
            (sum(terms[1:], terms[0]).astype(dtype),),
        )
        return [out], [tangent]

    def _transpose(self, cotangents: Sequence[Any], *arrays: Any, call: Call) -> list[Any]:
        [cotangent], (a, b, _) = cotangents, call.structure.unflatten(arrays)
        if isinstance(cotangent, ad.Zero):
            return [None] * len(arrays)
        # A forced config suits the forward product's shape, and no other.
        call = replace(call, config=None)
        # Each of the two is a matrix and whether it lies transposed. Their product is the gradient.
        if ad.is_undefined_primal(a):
            like, transposed = a.aval, call.options.transpose_a
            left, right = (cotangent.astype(like.dtype), False), (b, not call.options.transpose_b)
        else:
            like, transposed = b.aval, call.options.transpose_b
            left, right = (a, not call.options.transpose_a), (cotangent.astype(like.dtype), False)
        if transposed:
            left, right = (right[0], not right[1]), (left[0], not left[1])
        x, y = _usable(left[0], left[1], like.dtype), _usable(right[0], not right[1], like.dtype)
        batch = call.batch((like, x, y))
        shared = tuple(axis - len(batch) for axis, size in enumerate(batch) if like.shape[axis] != size)
        if shared:
            x, y = plain.dense(x, like.dtype), plain.dense(y, like.dtype)
        gradient = self._again(
            Operands(x, y), call, transpose_a=left[1], transpose_b=right[1], out_dtype=like.dtype, summed=shared
        )
        gradient = sum_to(jnp.broadcast_to(gradient, like.shape), like)
        return [gradient if ad.is_undefined_primal(array) else None for array in arrays]


def _spread(term: jax.Array, like: jax.Array) -> jax.Array:
    """Broadcasts to the shape of `like` and its Explicit sharding, which the term's own may contradict."""
    sharding = jax.typeof(like).sharding
    if not sharding.mesh.explicit_axes:
        return jnp.broadcast_to(term, like.shape)
    kept = (
        over if own == full else None for over, own, full in zip(sharding.spec, term.shape, like.shape, strict=True)
    )
    return jnp.broadcast_to(jax.reshard(term, sharding.update(spec=jax.P(*kept))), like.shape, out_sharding=sharding)


def _usable(x: Any, k_first: bool, dtype: Any) -> Any:
    """The kernels take no scale that changes with every step along K."""
    return plain.dense(x, dtype) if isinstance(x, Quantized) and x.block[not k_first] == 1 else x


def _deepened(operands: Operands, call: Call) -> Operands:
    """Merges the batch axes that are summed into K, so that the product itself sums over them."""
    batch, axes = call.batch(operands), [call.batch_rank + axis for axis in call.options.summed]

    def merged(x: jax.Array, k_first: bool) -> jax.Array:
        x = jnp.broadcast_to(x, [batch[axis] if axis in axes else size for axis, size in enumerate(x.shape)])
        depth = x.ndim - (2 if k_first else 1)
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        shape[depth] *= math.prod(x.shape[axis] for axis in axes)
        return jnp.moveaxis(x, axes, range(depth - len(axes), depth)).reshape(shape)

    if not axes:
        return operands
    return Operands(merged(operands.a, call.options.transpose_a), merged(operands.b, not call.options.transpose_b))


gemm_op = Gemm()
