"""`jaxattn bench experts`: `ragged_dot` and `moe` against batched products on equal groups, and against a copy."""

import enum
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import typer

from jaxattn.lowering.runtime import target
from jaxattn.tools import samples
from jaxattn.tools.bench import report, sustained
from jaxattn.tools.bench.timing import copy_bandwidth, untuned
from jaxattn.tools.workloads.moe import Moe
from jaxattn.tools.workloads.ragged_dot import RaggedDot
from jaxattn.tools.workloads.workload import Arrays

WORKLOADS = (RaggedDot, Moe)
PRODUCTS = [(128, 65536, 2048, 1536), (128, 65536, 768, 2048), (32, 32768, 2880, 5760), (32, 32768, 7168, 4096)]
LAYERS = {"Qwen3-30B-A3B": (2048, 768, 128, 8), "gpt-oss-20b": (2880, 2880, 32, 4), "Mixtral-8x7B": (4096, 14336, 8, 2)}
TRAINING_TOKENS, DECODE_TOKENS = 8192, [1, 4, 16, 64]
_TURNS = 4

type Program = tuple[sustained.Loop, list[Any]]


class Table(enum.StrEnum):
    ragged = "ragged"
    training = "training"
    decode = "decode"


def _program(function: Callable[..., Any], *arguments: Any) -> Program:
    return sustained.Loop(function, arguments), list(arguments)


def _check(name: str, got: Any, expected: Any) -> None:
    """A wrong result is not timed."""
    if not (error := float(samples.difference(got, expected))) <= samples.LARGEST_DIFFERENCE:
        raise RuntimeError(f"{name}: the result differs from jnp's by {error:.3g} of its norm")


def _plain(call: Moe, x: Arrays) -> Arrays:
    return dict(jax.jit(functools.partial(call.run, implementation="xla"), compiler_options=untuned())(x))


def measure_product(call: RaggedDot) -> report.Row:
    x, name = call.sample(), f"{call.groups} x {call.m} x {call.k} x {call.n}"
    x["out"] = samples.normal(0, (call.m, call.n), call.dtype)
    equal = x | {"group_sizes": jnp.full(call.groups, call.m // call.groups, jnp.int32)}

    def ours(x: Arrays) -> jax.Array:
        return call.forward({key: x[key] for key in call.inputs()})

    def batched(x: Arrays) -> jax.Array:
        return (x["a"].reshape(call.groups, -1, call.k) @ x["b"]).reshape(call.m, call.n)

    def result(product: Callable[[Arrays], jax.Array], of: str, x: Arrays) -> jax.Array:
        return product(x) if of == "out" else jax.vjp(lambda y: product(x | {of: y}), x[of])[1](x["out"])[0]

    row: report.Row = {"G_x_M_x_K_x_N": name}
    for label, of in (("forward", "out"), ("da", "a"), ("db", "b")):
        programs = [_program(functools.partial(result, product, of), x) for product in (ours, batched)]
        _check(name, programs[0][0](equal), programs[1][0](x))
        time, peer_time = sustained.race(programs)
        row |= {f"{label}_TFLOP/s": call.flops() / time / 1e6, f"{label}_vs_equal": peer_time / time}
    return row


def _six_products(rows: jax.Array, hidden: jax.Array, up: jax.Array, down: jax.Array) -> Any:
    results, pull = jax.vjp(lambda rows, hidden, up, down: (rows @ up, hidden @ down), rows, hidden, up, down)
    return pull(results)


def measure_training(name: str, call: Moe) -> report.Row:
    loop, [x] = even = _program(call.run, call.sample())
    _check(name, loop(x), _plain(call, x))
    routings = (jnp.asarray(replace(call, crowding=share).routing(), jnp.int32) for share in (0.5, 1))
    crowded = [(loop, [x | {"experts": experts}]) for experts in routings]
    each = call.tokens * call.top // call.experts
    rows = (samples.normal(width, (call.experts, each, width), call.dtype) for width in (call.d, call.f))
    peer = _program(_six_products, *rows, x["up"], x["down"])
    time, half_time, all_time, peer_time = sustained.race([even, *crowded, peer])
    figures = {"ms": time / 1e3, "TFLOP/s": call.flops() / time / 1e6, "vs_six_products": peer_time / time}
    return {"layer": name, **figures, "half_to_one_vs_even": time / half_time, "all_to_one_vs_even": time / all_time}


def _in_turn(call: Moe, x: Arrays) -> list[jax.Array]:
    """Each call reads other experts than the last, as a model's layers do, so that none finds them in the cache."""
    results, last = [], x["x"]
    for experts in x["experts"]:
        rows, last = jax.lax.optimization_barrier((x["x"], last))
        last = call.forward(x | {"x": rows, "experts": experts})
        results.append(last)
    return results


def _decoding(name: str, call: Moe) -> Program:
    x = call.sample()
    turns = [(x["experts"] + turn * call.experts // _TURNS) % call.experts for turn in range(_TURNS)]
    program = _program(functools.partial(_in_turn, call), x | {"experts": turns})
    _check(name, program[0](*program[1])[0], _plain(call, x))
    return program


def measure_decode(name: str, call: Moe, copy: float) -> report.Row:
    packed = replace(call, mxfp4=True, transpose_weights=True)
    time, packed_time = (each / _TURNS for each in sustained.race([_decoding(name, call), _decoding(name, packed)]))
    figures = {"µs": time, "of_copy": call.bytes_moved() / time / 1e3 / copy, "mxfp4_µs": packed_time}
    return {"layer": f"{name}, {call.tokens} tokens", **figures, "mxfp4_vs_bf16": time / packed_time}


def command(
    table: Annotated[Table, typer.Option(help="ragged_dot, moe in training, or moe on few tokens.")] = Table.training,
    csv: report.CsvOption = None,
) -> None:
    """Mixtures of experts at the sizes of public models; small ones without a GPU."""
    products, layers, tokens, few = PRODUCTS, LAYERS, TRAINING_TOKENS, DECODE_TOKENS
    if not target.local_gpu():
        products, layers, tokens, few = [(4, 64, 32, 32)], {"small": (32, 32, 4, 2)}, 32, [1]
    if table == Table.ragged:
        rows = report.collect([RaggedDot(*sizes) for sizes in products], measure_product, csv)
    elif table == Table.training:
        rows = report.collect(
            [*layers], lambda name: measure_training(name, Moe(tokens, *layers[name], grad=True)), csv
        )
    else:
        cases = [(name, Moe(count, *sizes)) for name, sizes in layers.items() for count in few]
        copy = copy_bandwidth()
        rows = report.collect(cases, lambda case: measure_decode(*case, copy), csv)
    report.show(f"Experts, {table}", rows, [name for name in rows[0] if "vs_" in name or name == "of_copy"])
