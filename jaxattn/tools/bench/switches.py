"""`jaxattn bench switches`: what each of the portable attention kernels' switches is worth on this device."""

import functools
from dataclasses import replace
from typing import Annotated, Any

import jax
import typer

from jaxattn.lowering.runtime import target
from jaxattn.tools import samples
from jaxattn.tools.bench import listed, report, sustained
from jaxattn.tools.bench.listed import Listed
from jaxattn.tools.bench.timing import untuned
from jaxattn.tools.explain import explain

WORKLOADS = ()
_OFF: dict[str, Any] = {"chiplets": 1, "paired": False, "reverse": False, "buffer_loads": False}
_ON_A_GPU = ("b1-h32-s2048-d128", "mha-4k", "llama3-8b", "gpt-oss-full", "diffusion", "varlen")


def command(
    names: Annotated[
        list[str] | None, typer.Option("--case", help="A shape of `bench attention`, by its name. Repeatable.")
    ] = None,
    csv: report.CsvOption = None,
) -> None:
    """Portable attention with each switch on. A ratio is the time with all switches off over the time with it on."""
    cases = {case.name: case for case in listed.cases("attention")}
    names = names or list(_ON_A_GPU if target.local_gpu() else ["causal"])
    if unknown := [name for name in names if name not in cases]:
        raise typer.BadParameter(f"{unknown[0]!r} is none of {', '.join(cases)}", param_hint="--case")
    arch = target.current().likeliest
    # On a chip with one cache this shows only what the order costs.
    each: dict[str, Any] = {"chiplets": arch.chiplets if arch.chiplets > 1 else 8, "paired": True, "reverse": True}
    each |= {"buffer_loads": True} if arch.platform == "rocm" else {}
    variants = {name: {name: value} for name, value in each.items()} | {"all": each}
    runs = [(cases[name], backward) for name in names for backward in (False, True)]
    rows = report.collect(runs, lambda run: _measure(*run, variants), csv)
    report.show("The portable attention kernels' switches", rows, list(variants))


def _measure(case: Listed, backward: bool, variants: dict[str, dict[str, Any]]) -> report.Row:
    training, call = replace(case.call, grad=True), replace(case.call, grad=backward)
    records = explain(functools.partial(training.run, implementation="portable"), training.like())
    configs: list[Any] = list(dict.fromkeys(record.config for record in records))
    x = call.draw()
    expected = jax.jit(functools.partial(call.run, implementation="xla"), compiler_options=untuned())(x)
    check = samples.checker(x, expected)

    def time(switches: dict[str, Any]) -> float:
        config = tuple(replace(config, **_OFF | switches) for config in configs)
        program = sustained.Loop(functools.partial(call.run, config=config), [x])
        if fault := check(program(x), expected):
            raise RuntimeError(f"{case.name} with {switches or 'no switch'}: {fault}")
        return sustained.race([(program, [x])], 1)[0] / 1e3

    off = time({})
    name = f"{case.name}, {'forward + backward' if backward else 'forward'}"
    return {"name": name, "ms": off} | {name: off / time(switches) for name, switches in variants.items()}
