"""The checks of `jaxattn doctor`, and the process that runs them. It may hang or die, and `doctor` goes on."""

import functools
import os
import platform
import re
import sys
from collections.abc import Callable
from importlib import metadata
from multiprocessing.connection import Connection
from typing import Any

import jax
import numpy as np

from jaxattn.configs.architectures import KIB
from jaxattn.lowering.runtime import target
from jaxattn.tools import samples, workloads
from jaxattn.tools.bench import sustained
from jaxattn.tools.bench.timing import untuned
from jaxattn.tools.chips import rocm
from jaxattn.tools.chips.invariants import INVARIANTS, Pair
from jaxattn.tools.explain import explain
from jaxattn.tools.tuning.tuner import describe_setup
from jaxattn.tools.tuning.worker import serve
from jaxattn.tools.workloads.workload import Workload
from jaxattn.version import NEWEST_JAX, OLDEST_JAX

_SETTINGS = ("JAXATTN_", "TRITON_", "AMDGCN_", "HSA_OVERRIDE_")
_TABLE = "architecture, the runtime agrees with our table"


class Checks:
    """The methods are `doctor`'s requests. Each check comes as `plan`, and then `run`."""

    def start(self) -> None:
        self._calls: dict[str, tuple[Workload, Any]] = {}
        for example in workloads.examples():
            self._calls[f"{example.name}, small"] = example.small, example.config
            self._calls[f"{example.name}, typical"] = example.typical, example.config

    def install_faults(self) -> list[str]:
        return list(rocm.install_faults())

    def has_gpu(self) -> bool:
        return target.local_gpu() is not None

    def facts(self) -> dict[str, str]:
        return _facts()

    def names(self) -> list[str]:
        """Only the typical sizes reach the largest tilings, but they are too much for the interpreter."""
        gpu = target.local_gpu()
        calls = [name for name in self._calls if gpu or name.endswith("small")]
        return [_TABLE] * bool(gpu and gpu.platform == "rocm") + [*INVARIANTS, *calls]

    def plan(self, name: str) -> list[str]:
        """The kernels that a check will run."""
        if name not in self._calls:
            return []
        call, config = self._calls[name]
        records = explain(functools.partial(call.run, implementation="triton", config=config), call.like())
        return [f"{record.kernel}: {record.config} ({record.source})" for record in records]

    def run(self, name: str) -> tuple[str | None, str]:
        """What is wrong, if anything; and the speed, if it is timed."""
        if name == _TABLE:
            device = jax.local_devices()[0].local_hardware_id
            return "\n".join(rocm.disagreements(target.current().on("rocm"), device)) or None, ""
        if name in INVARIANTS:
            return _exact(INVARIANTS[name]), ""
        return _against_plain_jax(*self._calls[name], timed=name.endswith("typical"))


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
        if rocm.KERNEL_DRIVER.exists() and not rocm.plugin():
            facts["hint"] = "there is an AMD GPU driver here, but no ROCm plugin for JAX: install jaxattn's rocm extra"
    settings = sorted(name for name in os.environ if name.startswith(_SETTINGS))
    return facts | {name: "(a path)" if os.sep in os.environ[name] else os.environ[name] for name in settings}


def _with_support(version: str) -> str:
    release = tuple(map(int, re.findall(r"\d+", version)[:3]))
    verdict = "supported" if OLDEST_JAX <= release <= NEWEST_JAX else "NOT SUPPORTED"
    oldest, newest = (".".join(map(str, bound)) for bound in (OLDEST_JAX, NEWEST_JAX))
    return f"{version}, {verdict} (jaxattn takes {oldest} to {newest})"


def _exact(invariant: Callable[[], Pair]) -> str | None:
    got, expected = (np.asarray(x).astype(np.float64) for x in invariant())
    if not len(wrong := np.argwhere(got != expected)):
        return None
    first = tuple(wrong[0].tolist())
    return f"{len(wrong)} of {got.size} elements are wrong; the one at {first} is {got[first]}, not {expected[first]}"


def _against_plain_jax(call: Workload, config: Any, timed: bool) -> tuple[str | None, str]:
    x, kernels = call.sample(), functools.partial(call.run, implementation="triton", config=config)
    expected = jax.jit(functools.partial(call.run, implementation="xla"), compiler_options=untuned())(x)
    fault = samples.checker(x, expected, fp8_inside=call.rounds_to_fp8_inside)(jax.jit(kernels)(x), expected)
    if fault or not timed:
        return fault, ""
    del expected
    [time], flops = sustained.race([(sustained.Loop(kernels, [x]), [x])], rounds=1), call.flops()
    rates = [f"{flops / time / 1e6:.1f} TFLOP/s"] if flops else []
    return None, ", ".join([f"{time:.1f} µs", *rates, f"{call.bytes_moved() / time / 1e3:.0f} GB/s"])


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), Checks(), longest_error=5000)
