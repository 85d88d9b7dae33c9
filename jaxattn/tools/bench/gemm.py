"""`jaxattn bench gemm`."""

import collections
import functools
import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple

import jax
import typer

from jaxattn.lowering.runtime import target
from jaxattn.tools import samples
from jaxattn.tools.bench import listed, report, sustained
from jaxattn.tools.bench.listed import Listed
from jaxattn.tools.bench.sustained import Loop
from jaxattn.tools.explain import explain
from jaxattn.tools.workloads.gemm import WEIGHTS, Gemm
from jaxattn.tools.workloads.workload import Arrays

WORKLOADS = (Gemm,)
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
    **{
        name: Table(f"{name} weights against bf16, M ≤ 16, N·K ≥ 14M", *((2.6, 2.0) if "4" in name else (1.7, 1.5)))
        for name in ("int8", "int4", "uint4", "mxfp4")
    },
}


def cases_of(table: str, model: str, m: int, n: int, k: int) -> list[Listed]:
    """One, or none if the table leaves that size out."""
    call = Gemm(m, n, k)
    if table == "swiglu":
        return [Listed(table, model, replace(call, bias=True, activation="swiglu"))] if m >= 128 else []
    if table == "fp8":
        return [Listed(table, model, replace(call, scaling="block", transpose_b=True))] if n * k >= 16_000_000 else []
    if table in WEIGHTS:
        return [Listed(table, model, replace(call, weights=table))] if m <= 16 and n * k >= 14_000_000 else []
    return [Listed(table, model, call)]


@dataclass(frozen=True)
class Match:
    """A case, compiled."""

    case: Listed
    backend: str
    ours: Loop
    peer: Loop
    operands: Callable[[], tuple[Arrays, Arrays]]
    """Ours and the peer's."""
    check: Callable[[Any, Any], str | None]


@functools.cache
def _peer(call: Gemm) -> tuple[Loop, Callable[[], Arrays], Any]:
    """What the tables share: jnp's program, the maker of its operands, and the check."""
    like, forward = call.drawn_like(), call.peer().forward
    return Loop(forward, [like]), samples.noise(like), samples.checker(like, jax.eval_shape(forward, like))


def prepare(case: Listed) -> Match:
    call: Gemm = case.call
    peer, draw, check = _peer(replace(call, scaling=None, weights=None, transpose_b=False))
    like, ours = (
        call.like(),
        functools.partial(call.forward, implementation="triton" if case.set == "kernels" else None),
    )
    if call.quantised:  # In two programs, or XLA could drop the rounding between them.
        quantised = jax.jit(call.prepare).lower(call.drawn_like()).compile()
        to_bf16 = jax.jit(call.dequantised).lower(like).compile()

    def operands() -> tuple[Arrays, Arrays]:
        x = quantised(draw()) if call.quantised else draw()
        return x, to_bf16(x) if call.quantised else x

    config = explain(ours, like)[0].config
    backend = type(config).__name__ if config else "xla"
    return Match(case, backend, Loop(ours, [like]), peer, operands, check)


def _compiled(cases: Sequence[Listed]) -> Iterator[Match]:
    """Compiles many cases side by side, but never while one is timed: XLA times kernels of its own as it compiles."""
    with ThreadPoolExecutor(32) as pool:
        for some in itertools.batched(cases, 90):
            yield from list(pool.map(prepare, some))


def run(match: Match) -> report.Row:
    (table, model, call), (ours, theirs) = match.case, match.operands()
    if difference := match.check(match.ours(ours), match.peer(theirs)):
        raise RuntimeError(f"{table}, {model}, {call.m}x{call.n}x{call.k}: {difference}")
    time, peer_time = sustained.race([(match.ours, [ours]), (match.peer, [theirs])])
    labels = {"table": table, "model": model, "m": call.m, "n": call.n, "k": call.k, "backend": match.backend}
    return labels | {"µs": time, "jnp_µs": peer_time, "over_jnp": peer_time / time}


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
    layers = [(row.cells["model"], row.size("n"), row.size("k")) for row in listed.rows("gemm")]
    shapes = [(model, n, k) for model, n, k in layers if only in f"{model} {n}x{k}"]
    if not target.local_gpu():
        typer.echo("There is no GPU: the kernels are interpreted, so only small cases run, and times mean little.")
        shapes, m = [shape for shape in shapes if shape[1] * shape[2] <= 2**18], m or [1, 128]
    names = [name for name in TABLES if name in (table or TABLES)]
    sizes = [(model, rows, n, k) for model, n, k in shapes for rows in sorted(set(m or ROWS))]
    if not (cases := [case for name in names for size in sizes for case in cases_of(name, *size)]):
        raise typer.BadParameter("no case is left by these options", param_hint="--only, --table and --m")
    matches = _compiled(cases)
    rows = report.collect(cases, lambda _: run(next(matches)), csv)
    typer.echo("Each figure is jitted jnp's sustained time over ours. H is an sm90 kernel, P is portable and x is XLA.")
    tables = dict.fromkeys(case.set for case in cases)
    report.show("Summary", [_show(name, [row for row in rows if row["table"] == name]) for name in tables])
