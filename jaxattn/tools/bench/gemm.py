"""`jaxattn bench gemm`."""

import collections
import csv as csv_format
import functools
import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import resources
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import typer

from jaxattn.lowering.quantize.operands import Quantized
from jaxattn.lowering.runtime import target
from jaxattn.ops.gemm import gemm
from jaxattn.ops.quantize import quantize
from jaxattn.tools.bench import cold, report, samples
from jaxattn.tools.explain import explain

ROWS = (1, 16, 128, 1024, 4096)


class Table(NamedTuple):
    title: str
    geomean: float
    worst: float
    """The targets, as the time of jitted jnp over ours."""


TABLES = {
    "dispatch": Table("bf16, dispatch's choice", 1.05, 0.97),
    "kernels": Table("bf16, our kernels alone", 0.97, 0.80),
    "swiglu": Table("With bias and swiglu, M ≥ 128", 1.05, 0.97),
    "fp8": Table("Block-scaled FP8 against bf16, N·K ≥ 16M", 1.5, 1.2),
}


class Case(NamedTuple):
    table: str
    model: str
    m: int
    n: int
    k: int

    @property
    def wanted(self) -> bool:
        return {"swiglu": self.m >= 128, "fp8": self.n * self.k >= 16_000_000}.get(self.table, True)


@dataclass(frozen=True)
class Match:
    """A case, compiled."""

    case: Case
    backend: str
    ours: cold.Program
    peer: cold.Program
    operands: Callable[[], tuple[Any, Any]]
    """Ours and the peer's."""
    check: Callable[[Any, Any], str | None]


def _swiglu(a: jax.Array, b: jax.Array, bias: jax.Array) -> jax.Array:
    gate, up = jnp.split(jnp.dot(a, b) + bias, 2, axis=-1)
    return jax.nn.silu(gate) * up


def _quantised(a: jax.Array, b: jax.Array) -> tuple[Quantized, Quantized]:
    return quantize(a, (1, 128), implementation="xla"), quantize(b.T, (128, 128), implementation="xla")


def _dequantised(a: Quantized, b: Quantized) -> tuple[jax.Array, jax.Array]:
    return a.dequantize(jnp.bfloat16), b.dequantize(jnp.bfloat16).T


@functools.cache
def _peer(m: int, n: int, k: int, gated: bool) -> tuple[list[Any], cold.Program, Callable[[], Any], Any]:
    """What the tables share: the shapes of the operands, jnp's program, their maker, and the check."""
    like = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in [(m, k), (k, n), *[(n,)] * gated]]
    function: Any = _swiglu if gated else jnp.dot
    check = samples.checker(like, jax.eval_shape(function, *like))
    return like, cold.Program(function, like), samples.noise(like), check


def prepare(case: Case) -> Match:
    like, peer, noise, check = _peer(case.m, case.n, case.k, case.table == "swiglu")
    options: Any = {
        "kernels": {"implementation": "triton"},
        "swiglu": {"activation": "swiglu"},
        "fp8": {"transpose_b": True},
    }.get(case.table, {})

    def ours(a: Any, b: Any, bias: Any = None) -> jax.Array:
        return gemm(a, b, bias=bias, **options)

    fp8 = case.table == "fp8"
    if fp8:  # The peer gets the same numbers in bf16.
        to_fp8, like = jax.jit(_quantised).lower(*like).compile(), list(jax.eval_shape(_quantised, *like))
        to_bf16 = jax.jit(_dequantised).lower(*like).compile()

    def operands() -> tuple[Any, Any]:
        arrays = to_fp8(*noise()) if fp8 else noise()
        return arrays, to_bf16(*arrays) if fp8 else arrays

    config = explain(ours, *like)[0].config
    backend = type(config).__name__ if config else "xla"
    return Match(case, backend, cold.Program(ours, like), peer, operands, check)


def _compiled(cases: Sequence[Case]) -> Iterator[Match]:
    """Compiles many cases side by side, but never while one is timed: XLA times kernels of its own as it compiles."""
    with ThreadPoolExecutor(32) as pool:
        for some in itertools.batched(cases, 90):
            yield from list(pool.map(prepare, some))


def run(match: Match) -> report.Row:
    ours, theirs = match.operands()
    if difference := match.check(match.ours(*ours), match.peer(*theirs)):
        raise RuntimeError(f"{match.case}: {difference}")
    time, peer_time = cold.race([(match.ours, ours), (match.peer, theirs)])
    figures = {"µs": time, "wall_µs": match.ours.wall_time(ours, 3), "jnp_µs": peer_time, "over_jnp": peer_time / time}
    return {**match.case._asdict(), "backend": match.backend, **figures}


def _show(name: str, rows: Sequence[report.Row]) -> report.Row:
    """Prints every ratio of one table, and returns its line of the summary."""
    table, sizes = TABLES[name], sorted({row["m"] for row in rows})
    by_shape: dict[str, report.Row] = {}
    for row in rows:
        shape = f"{row['model']} {row['n']}x{row['k']}"
        by_shape.setdefault(shape, {"N_x_K": shape})[f"M={row['m']}"] = f"{row['over_jnp']:.2f} {row['backend'][0]}"
    report.show(
        table.title, [{"N_x_K": None, **dict.fromkeys(f"M={m}" for m in sizes), **row} for row in by_shape.values()]
    )
    worst, wins = min(rows, key=lambda row: row["over_jnp"]), collections.Counter(row["backend"] for row in rows)
    return {
        "table": table.title,
        "geomean": statistics.geometric_mean(row["over_jnp"] for row in rows),
        "target": table.geomean,
        "worst": worst["over_jnp"],
        "worst_target": table.worst,
        "worst_at": "{m}x{n}x{k}".format_map(worst),
        "backends": ", ".join(f"{backend} {count}" for backend, count in wins.most_common()),
    }


def command(
    m: Annotated[list[int] | None, typer.Option("--m", min=1, help=f"Rows; repeat it. The default is {ROWS}.")] = None,
    table: Annotated[list[str] | None, typer.Option(help=f"Only these tables: {', '.join(TABLES)}.")] = None,
    only: Annotated[str, typer.Option(help="Only the shapes with this text in their name, such as 64x2048.")] = "",
    csv: report.CsvOption = None,
) -> None:
    """GEMM on the layers of public models, against jitted jnp, with the weights out of the cache."""
    if unknown := set(table or ()) - set(TABLES):
        raise typer.BadParameter(f"the tables are {', '.join(TABLES)}, got {min(unknown)!r}", param_hint="--table")
    layers = csv_format.DictReader(resources.files(__package__).joinpath("gemm_shapes.csv").read_text().splitlines())
    shapes = [(x["model"], int(x["N"]), int(x["K"])) for x in layers if only in f"{x['model']} {x['N']}x{x['K']}"]
    if not target.local_gpu():
        typer.echo("There is no GPU: the kernels are interpreted, so only small cases run, and times mean little.")
        shapes, m = [shape for shape in shapes if shape[1] * shape[2] <= 2**18], m or [1, 128]
    names = [name for name in TABLES if name in (table or TABLES)]
    cases = [
        Case(name, model, rows, n, k) for name in names for model, n, k in shapes for rows in sorted(set(m or ROWS))
    ]
    if not (cases := [case for case in cases if case.wanted]):
        raise typer.BadParameter("no case is left by these options", param_hint="--only, --table and --m")
    matches = _compiled(cases)
    rows = report.collect(cases, lambda _: run(next(matches)), csv)
    typer.echo("Each figure is the time of jitted jnp over ours. H is HopperGemm, P is PortableGemm and x is XLA.")
    tables = dict.fromkeys(case.table for case in cases)
    report.show("Summary", [_show(name, [row for row in rows if row["table"] == name]) for name in tables])
