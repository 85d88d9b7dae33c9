"""Turns the rows of a shape file into jobs. Its columns say which op it is for."""

import functools
import itertools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxattn.lowering.quantize.operands import FP8_DTYPES, Scheme, fp8_dtype
from jaxattn.ops.gemm import gemm
from jaxattn.ops.rope import qk_norm_rope_quant
from jaxattn.tools.bench import attention_cases, decode_cases
from jaxattn.tools.tuning import sheet
from jaxattn.tools.tuning.jobs import Job, jobs_of, replayed
from jaxattn.tools.tuning.sheet import Row

DEFAULT_M = tuple(str(2**i) for i in range(13))

_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "float": "float32"}
_BLOCKS = {"tensor": ((None, None), (None, None)), "row": ((1, None), (1, None)), "block": ((1, 128), (128, 128))}
_ATTENTION_OPTIONS = {"window", "softcap", "sinks", "dropout", "bias", "mask", "lengths", "segments", "varlen"}
_SERVING_OPTIONS = {"page", "fp8", "latent", "topk"}

type Example = tuple[Callable[..., Any], Sequence[Any]]


class Unsupported(Exception):
    """The row is well formed, but asks for what no op here does. The other rows are still tuned."""


def _dtype(row: Row, *columns: str, default: Any = "bfloat16") -> Any:
    """From the first of `columns` that the row has. Any FP8 type stands for the device's own."""
    if not (column := next((name for name in columns if name in row.cells), None)):
        return default
    name = row.cells[column].rpartition(".")[2]  # torch.bfloat16
    if re.fullmatch(r"fp8|float8_e4m3\w*", name):
        return fp8_dtype()
    if re.fullmatch(r"u?i(nt)?[48]|fp4\w*|float4\w*|float8_e5m2\w*", name):
        raise Unsupported(f"there are no {name} kernels")
    if name not in (*_DTYPES, *_DTYPES.values()):
        raise row.error(f"{column} must be bfloat16, float16, float32 or fp8, got {row.cells[column]!r}")
    return jnp.dtype(_DTYPES.get(name, name))


def _gemm(row: Row) -> Example:
    m, n, k, dtype = row.size("m"), row.size("n"), row.size("k"), _dtype(row, "q_dtype_w", "dtype")
    scaling = row.cells.get("scaling", "row" if "q_dtype_w" in row.cells else "tensor" if dtype in FP8_DTYPES else None)
    if scaling not in (None, *_BLOCKS):
        raise row.error(f"scaling must be one of {', '.join(_BLOCKS)}, got {scaling!r}")
    transpose_b, batch = row.flag("transpose_b", default=scaling is not None), row.size("b", 1)
    operands: list[Any] = [jax.ShapeDtypeStruct(shape, dtype) for shape in ((m, k), (n, k) if transpose_b else (k, n))]
    if scaling:
        schemes = (Scheme(block, fp8_dtype(), jnp.dtype("float32")) for block in _BLOCKS[scaling])
        operands = [scheme.abstract(x.shape) for scheme, x in zip(schemes, operands, strict=True)]
        if not transpose_b:
            operands[1] = Scheme(operands[1].block[::-1], fp8_dtype(), jnp.dtype("float32")).abstract((k, n))
    out_dtype = _dtype(row, "out_dtype", "outdtype", default=None)
    if out_dtype is not None and out_dtype in FP8_DTYPES:
        raise Unsupported("gemm gives no FP8 result")
    activation: Any = row.cells.get("activation", "none")
    options = {
        "transpose_b": transpose_b,
        "out_dtype": out_dtype,
        "activation": None if activation == "none" else activation,
    }
    bias = jax.ShapeDtypeStruct((n,), jnp.bfloat16 if scaling else dtype) if row.flag("bias") else None

    def product(a: Any, b: Any, bias: Any) -> jax.Array:
        return gemm(a, b, bias=bias, **options)

    stacked = jax.tree.map(lambda x: jax.ShapeDtypeStruct((batch, *x.shape), x.dtype), [*operands, bias])
    return functools.partial(_with_gradient, jax.vmap(product), row.flag("grad")), stacked


def _attention(row: Row) -> Example:
    options = dict(option.partition("=")[::2] for option in row.cells.get("options", "").split())
    if unknown := sorted(set(options) - _ATTENTION_OPTIONS - _SERVING_OPTIONS):
        raise Unsupported(
            f"the option {unknown[0]} is none of {', '.join(sorted(_ATTENTION_OPTIONS | _SERVING_OPTIONS))}"
        )
    q_len, q_heads, head_dim = row.size("q_len"), row.size("q_heads"), row.size("head_dim")
    case = attention_cases.Case(
        *("", "", row.size("batch", 1), q_len, row.size("kv_len", q_len), q_heads, row.size("kv_heads", q_heads)),
        *(head_dim, row.size("value_dim", head_dim), jnp.dtype(_dtype(row, "dtype")).name, row.flag("causal"), options),
    )
    if options.keys() & _SERVING_OPTIONS:
        return functools.partial(_serve, _serving(row, case)), ()
    return functools.partial(_attend, case, row.flag("grad")), ()


def _serving(row: Row, case: attention_cases.Case) -> decode_cases.Serving:
    options, sparse = case.options, "topk" in case.options
    allowed = {"topk", "fp8", "sinks"} if sparse else {*_SERVING_OPTIONS, "window", "softcap", "sinks", "lengths"}
    if others := sorted(options.keys() - allowed) + ["grad"] * row.flag("grad"):
        raise row.error(
            f"{others[0]} cannot go with {' '.join(sorted(options.keys() & _SERVING_OPTIONS - set(others)))}"
        )
    sizes = Row(row.place, options)
    if sparse and (case.q_len, case.kv_heads) != (1, 1):
        raise row.error(f"topk needs a q_len and kv_heads of 1, got {case.q_len} and {case.kv_heads}")
    if sparse and sizes.size("topk") > case.kv_len:
        raise row.error(f"topk must be at most kv_len, {case.kv_len}, got {options['topk']}")
    page_size = sizes.size("page") if "page" in options else decode_cases.LATENT_PAGE if "latent" in options else None
    fp8 = "qkv" if case.q_len == case.kv_len else "kv"
    return decode_cases.Serving(case, page_size, fp8 if "fp8" in options else "")


def _serve(way: decode_cases.Serving) -> jax.Array:
    return way(way.inputs(decode_cases.arrays(way.case)))


def _attend(case: attention_cases.Case, grad: bool) -> Any:
    return attention_cases.step(case.ours(), grad)(case.arrays())


def _rope(row: Row) -> Example:
    batch, tokens, q_heads, dim = row.size("batch", 1), row.size("tokens"), row.size("q_heads"), row.size("head_dim")
    heads, dtype = (q_heads, row.size("kv_heads", q_heads)), _dtype(row, "dtype")
    q, k = (jax.ShapeDtypeStruct((batch, tokens, count, dim), dtype) for count in heads)
    table = jax.ShapeDtypeStruct((tokens, row.size("rotary_dim", dim) // 2), jnp.float32)
    fp8 = fp8_dtype() if row.flag("quantize") else None
    fused = functools.partial(qk_norm_rope_quant, interleaved=row.flag("interleaved"), q_dtype=fp8, k_dtype=fp8)
    return functools.partial(_with_gradient, fused, row.flag("grad")), (q, k, table, table)


def _with_gradient(fn: Callable[..., Any], grad: bool, first: Any, second: Any, *rest: Any) -> Any:
    if not grad:
        return fn(first, second, *rest)
    out, pull = jax.vjp(lambda *two: fn(*two, *rest), first, second)
    return pull(out)


class _Kind(NamedTuple):
    example: Callable[[Row], Example]
    required: str
    optional: str


_KINDS = (
    _Kind(_gemm, "n k", "m b dtype q_dtype_w scaling transpose_b bias activation out_dtype outdtype grad"),
    _Kind(_attention, "q_len q_heads head_dim", "batch kv_len kv_heads value_dim dtype causal options grad"),
    _Kind(_rope, "tokens q_heads head_dim", "batch kv_heads rotary_dim dtype interleaved quantize grad"),
)


def _kind(names: Collection[str]) -> _Kind | None:
    return next((kind for kind in _KINDS if set(kind.required.split()) <= set(names)), None)


@dataclass
class Shapes:
    jobs: list[Job] = field(default_factory=list)
    unused_columns: list[str] = field(default_factory=list)
    unsupported: list[str] = field(default_factory=list)
    """For each row that cannot be tuned, its line and the reason."""


def read(path: Path, extra: Mapping[str, Sequence[str]]) -> Shapes:
    """`extra` adds columns. Each row is repeated for every combination of their values."""
    expected = "the columns " + ", or ".join(" and ".join(kind.required.split()) for kind in _KINDS)
    names, rows = sheet.read(path, lambda names: _kind(names) is not None, expected)
    kind = _kind(names)
    assert kind is not None
    known = f"{kind.required} {kind.optional}".split()
    for name in extra:
        if name in names or name not in known:
            free = ", ".join(column for column in known if column not in names)
            raise ValueError(f"--set can add these columns to {path}: {free}; got {name}")
    if "m" in known and "m" not in names:
        extra = {"m": DEFAULT_M, **extra}
    shapes = Shapes(unused_columns=[name for name in names if name and name not in known])
    for own, values in itertools.product(rows, itertools.product(*extra.values())):
        row = Row(own.place, {**own.cells, **dict(zip(extra, values, strict=True))})
        try:
            fn, args = kind.example(row)
        except Unsupported as reason:
            shapes.unsupported.append(f"{row.place}: {reason}")
            continue
        try:
            shapes.jobs += [replayed(job, fn, args) for job in jobs_of(fn, args)]
        except (TypeError, ValueError) as error:
            raise row.error(str(error)) from None
    return shapes
