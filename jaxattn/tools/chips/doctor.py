"""`jaxattn doctor`."""

import functools
import os
import platform
import re
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Annotated, Any

import jax
import numpy as np
import typer

from jaxattn.configs.architectures import KIB
from jaxattn.lowering.runtime import target
from jaxattn.tools import samples, workloads
from jaxattn.tools.bench.timing import untuned
from jaxattn.tools.chips.invariants import INVARIANTS, Pair
from jaxattn.tools.errors import errors_as_messages
from jaxattn.tools.explain import explain
from jaxattn.tools.tuning.tuner import describe_setup
from jaxattn.tools.workloads.workload import Workload
from jaxattn.version import NEWEST_JAX, OLDEST_JAX

_SETTINGS = ("JAXATTN_", "TRITON_", "AMDGCN_", "HSA_OVERRIDE_")

type Check = Callable[[list[str]], str | None]
"""Says what is wrong, if anything, and adds to the list whatever would help to find out why."""


def doctor(only: Annotated[str | None, typer.Option(help="Run the checks whose name holds this text.")] = None) -> None:
    """Runs every kernel family on this device against plain JAX and exact invariants. Exits with 1 on a mismatch."""
    with errors_as_messages():
        checks = {name: check for name, check in _checks() if (only or "").lower() in name.lower()}
        if not checks:
            raise ValueError(f"--only must be part of a check's name, such as attention or gemm; got {only!r}")
        for name, value in _facts().items():
            typer.echo(f"{name}: {value}")
    typer.echo()
    failures = 0
    for name, check in checks.items():
        # The name comes first, so that it is there if the process dies.
        typer.echo(f"{name} ".ljust(56, ".") + " ", nl=False)
        details: list[str] = []
        try:
            fault = check(details)
        except Exception as error:
            fault = f"{type(error).__name__}: {error}"
        typer.echo("\n    ".join(["FAILED", *fault.splitlines(), *details]) if fault else "ok")
        failures += bool(fault)
    typer.echo(f"\n{failures} of {len(checks)} checks FAILED." if failures else f"\nAll {len(checks)} checks passed.")
    raise typer.Exit(bool(failures))


def _facts() -> dict[str, str]:
    """No paths, so that it can be pasted anywhere."""
    arch, facts = target.current().likeliest, {"python": f"{platform.python_version()} on {platform.platform()}"}
    facts |= describe_setup()
    facts |= {name: _with_support(facts[name]) for name in ("jax", "jaxlib") if name in facts}
    facts |= {
        each.name: each.version for each in metadata.distributions() if each.name.endswith(("-plugin", "_plugin"))
    }
    facts["architecture"] = arch.name
    if arch.platform != "cpu":
        facts["architecture"] += (
            f", {arch.units} units in {arch.chiplets} chiplet(s), waves of {arch.wave_size}, "
            f"{arch.shared_memory // KIB} KiB of shared memory, FP8 {arch.fp8 or 'in software'}"
        )
    if not target.local_gpu():
        facts["note"] = "JAX sees NO GPU here, so these checks run under the interpreter and say nothing about one"
    settings = sorted(name for name in os.environ if name.startswith(_SETTINGS))
    return facts | {name: "(a path)" if os.sep in os.environ[name] else os.environ[name] for name in settings}


def _with_support(version: str) -> str:
    release = tuple(map(int, re.findall(r"\d+", version)[:3]))
    verdict = "supported" if OLDEST_JAX <= release <= NEWEST_JAX else "NOT SUPPORTED"
    oldest, newest = (".".join(map(str, bound)) for bound in (OLDEST_JAX, NEWEST_JAX))
    return f"{version}, {verdict} (jaxattn takes {oldest} to {newest})"


def _checks() -> Iterator[tuple[str, Check]]:
    for name, invariant in INVARIANTS.items():
        yield name, functools.partial(_exact, invariant)
    for example in workloads.examples():
        yield f"{example.name}, small", functools.partial(_against_plain_jax, example.small, example.config)
        if target.local_gpu():  # Only these reach the largest tilings.
            yield f"{example.name}, typical", functools.partial(_against_plain_jax, example.typical, example.config)


def _exact(invariant: Callable[[], Pair], _: list[str]) -> str | None:
    got, expected = (np.asarray(x).astype(np.float64) for x in invariant())
    if not len(wrong := np.argwhere(got != expected)):
        return None
    first = tuple(wrong[0].tolist())
    return f"{len(wrong)} of {got.size} elements are wrong; the one at {first} is {got[first]}, not {expected[first]}"


def _against_plain_jax(call: Workload, config: Any, details: list[str]) -> str | None:
    x, kernels = call.sample(), functools.partial(call.run, implementation="triton", config=config)
    details += [f"{record.kernel}: {record.config} ({record.source})" for record in explain(kernels, x)]
    expected = jax.jit(functools.partial(call.run, implementation="xla"), compiler_options=untuned())(x)
    return samples.checker(x, expected, fp8_inside=call.rounds_to_fp8_inside)(jax.jit(kernels)(x), expected)
