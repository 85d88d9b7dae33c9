"""An op whose candidates go wrong in every way that a kernel can. Workers import it when they unpickle a job."""

import os
import signal
import time
from dataclasses import dataclass

import jax
import numpy as np

from jaxattn.configs.selection import Choice, Config, Family, Registry
from jaxattn.lowering.primitive import Op


@dataclass(frozen=True)
class Problem:
    size: int
    behaviours: tuple[str, ...]


@dataclass(frozen=True)
class Behaviour(Config):
    name: str

    def broken_limit(self, problem, arch):
        return None


def _run(behaviour, calls, x):
    calls.append(x)
    if behaviour == "hang":
        time.sleep(1000)
    if behaviour == "crash" or (behaviour == "crash later" and len(calls) > 1):
        os.kill(os.getpid(), signal.SIGSEGV)
    time.sleep({"slow": 0.05, "plain": 0.1}.get(behaviour, 0))
    doubled = 2 * np.asarray(x)
    doubled[-1] += {"wrong": 1, "nan": np.nan}.get(behaviour, 0)
    return doubled


class Double(Op):
    name = "double"
    any_values = True
    registry = Registry(
        [Family(Behaviour, lambda problem, arch: Choice(Behaviour(problem.behaviours[0]), "the first"), __name__)],
        candidates=lambda problem, arch: [Behaviour(name) for name in problem.behaviours],
    )

    def results(self, x, call):
        return jax.ShapeDtypeStruct(x.shape, x.dtype)

    def problem(self, x, call):
        return Problem(x.size, call.options)

    def plain(self, x, call):
        return self.kernels(x, call, Behaviour("plain"), None)

    def kernels(self, x, call, config, arch):
        if config.name == "too large":
            raise ValueError("it does not fit")
        if config.name == "crash compiling":
            os._exit(7)
        calls = []
        # The sum is a kernel for a GPU's profiler to see.
        return jax.pure_callback(lambda x: _run(config.name, calls, x), self.results(x, call), x) + 0 * x


_double = Double()


def double(*behaviours, size=8):
    return _double(jax.numpy.ones(size), behaviours, batch_rank=0, implementation="triton", config=None)
