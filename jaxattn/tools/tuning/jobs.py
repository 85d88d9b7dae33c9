"""Finds the ops that a function calls, and operands to time them on."""

import contextlib
import functools
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn.configs import table_file
from jaxattn.lowering.primitive import OBSERVER, OPS, Call, Op
from jaxattn.lowering.runtime.launch import equations
from jaxattn.tools.samples import noise


@dataclass(frozen=True)
class Job:
    """One problem of one op. It is sent to a worker process."""

    op: Op
    call: Call
    like: tuple[jax.ShapeDtypeStruct, ...]
    source: Callable[[], Sequence[Any] | None] | None = None
    """Gives real operands, if it can."""

    @classmethod
    def of(cls, op: Op, arrays: Sequence[Any], call: Call) -> "Job":
        return cls(op, call, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays))

    @functools.cached_property
    def problem(self) -> Any:
        return self.op.problem(self.call.structure.unflatten(self.like), self.call)

    @functools.cached_property
    def key(self) -> str:
        return table_file.key(self.op.name, table_file.problem_fields(self.problem))

    def __str__(self) -> str:
        return describe(self.op.name, table_file.problem_fields(self.problem))

    @property
    def signature(self) -> tuple[Any, ...]:
        """Calls of one problem may differ in their operands. Those with the same signature do not."""
        return self.op, self.call.structure, self.call.options, self.like


def describe(op: str, problem: dict[str, Any]) -> str:
    return " ".join([op, *(f"{name}={value}" for name, value in problem.items())])


def jobs_of(fn: Callable[..., Any], args: Sequence[Any]) -> list[Job]:
    """One for each problem. A call with a forced config reads no table, and an empty one launches no kernel."""
    jobs: dict[str, Job] = {}
    for equation in equations(jax.make_jaxpr(lambda *arrays: fn(*arrays))(*args).jaxpr):
        if op := OPS.get(equation.primitive):
            job = Job.of(op, [variable.aval for variable in equation.invars], equation.params["call"])
            if job.call.config is None and all(x.size for x in job.like):
                jobs.setdefault(job.key, job)
    return list(jobs.values())


def recorded(jobs: Sequence[Job], fn: Callable[..., Any], args: Sequence[Any], folder: Path) -> list[Job]:
    """Runs `fn` once, here, and saves the operands of the jobs that need real ones in `folder`."""
    paths = {job.signature: folder / str(i) for i, job in enumerate(jobs) if not job.op.any_values}

    def keep(job: Job, arrays: Sequence[jax.Array]) -> None:
        if (path := paths.get(job.signature)) and not path.exists():
            path.write_bytes(pickle.dumps(jax.device_get(list(arrays))))

    if paths:
        _observe(fn, args, keep)
    saved = {signature: functools.partial(_load, path) for signature, path in paths.items() if path.exists()}
    return [replace(job, source=saved.get(job.signature)) for job in jobs]


def replayed(job: Job, fn: Callable[..., Any], args: Sequence[Any]) -> Job:
    """The job, with operands that the worker gets by running `fn`, which must be picklable."""
    return job if job.op.any_values else replace(job, source=functools.partial(_replay, job.key, fn, args))


def _load(path: Path) -> Sequence[Any]:
    return jax.device_put(pickle.loads(path.read_bytes()))


def _replay(key: str, fn: Callable[..., Any], args: Sequence[Any]) -> Sequence[Any] | None:
    seen: dict[str, Sequence[Any]] = {}
    _observe(fn, args, lambda job, arrays: seen.setdefault(job.key, arrays))
    return seen.get(key)


def _observe(fn: Callable[..., Any], args: Sequence[Any], keep: Callable[[Job, Sequence[jax.Array]], object]) -> None:
    arguments = jax.tree_util.tree_map_with_path(_concrete, tuple(args))

    def observer(op: Op, arrays: Sequence[jax.Array], call: Call) -> None:
        keep(Job.of(op, arrays, call), arrays)

    with contextlib.ExitStack() as stack:
        stack.callback(OBSERVER.reset, OBSERVER.set(observer))
        stack.enter_context(jax.disable_jit())  # So that every op meets its operands.
        jax.block_until_ready(fn(*arguments))


def _concrete(path: Any, x: Any) -> Any:
    """Noise in place of a bare shape. Also in place of zeros or ones, on which a wrong kernel could look right."""
    floating = hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)
    if not isinstance(x, jax.ShapeDtypeStruct):
        return noise(x)() if floating and x.ndim >= 3 and x.size and x.min() == x.max() else x
    if not floating:
        raise TypeError(
            f"args{jax.tree_util.keystr(path)} must be a real array, not a ShapeDtypeStruct: its {x.dtype} values "
            "decide how much work a kernel does"
        )
    return noise(x)()
