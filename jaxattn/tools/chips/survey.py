"""Finds the distinct kernels that some calls need on some architectures, and works through them."""

import contextlib
import multiprocessing
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import jax

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.selection import Choice
from jaxattn.lowering.runtime import target
from jaxattn.lowering.runtime.records import Launch
from jaxattn.tools import workloads
from jaxattn.tools.tuning import shapes
from jaxattn.tools.tuning.jobs import Job

MOST_WORKERS = 8

type Calls = Iterable[tuple[str, Job]]
"""Each with its label."""


@dataclass(frozen=True)
class Kernel:
    """One binary, and the first call that needs it. It can be sent to a worker process, as a `Launch` cannot."""

    label: str
    job: Job
    choice: Choice
    number: int
    """Among the call's launches."""
    name: str
    key: str

    @property
    def arch(self) -> Architecture:
        return self.job.call.target.likeliest

    def launch(self) -> Launch:
        return _plan(self.job)[1][self.number]


def _plan(job: Job) -> tuple[Choice, list[Launch]]:
    choice, _, launches = job.op.plan([jax.core.ShapedArray(x.shape, x.dtype) for x in job.like], job.call)
    return choice, launches


def typical_calls(only: str | None = None) -> Calls:
    return [(example.name, job) for example in workloads.named(only) for job in shapes.jobs(example.typical)]


def file_calls(path: Path, columns: shapes.Columns, skip: Callable[[str], object]) -> Calls:
    """`skip` is told of each row that no op here can run."""
    return _calls(shapes.read(path, columns), skip)


def shape_calls(text: str, columns: shapes.Columns, skip: Callable[[str], object]) -> Calls:
    return _calls(shapes.parse(text, columns), skip)


def _calls(read: shapes.Shapes, skip: Callable[[str], object]) -> Calls:
    for line in dict.fromkeys(read.unsupported):
        skip(line)
    return [(str(job), job) for job in read.jobs]


def kernels(arch: str, units: int | None, calls: Callable[[], Calls], skip: Callable[[str], object]) -> list[Kernel]:
    """What `implementation="triton"` launches for the calls, and so all that dispatch may."""
    from jaxattn.lowering.runtime import compiler  # Late, because it imports Triton.

    with target.assume(arch, units):
        labelled = list(calls())
    found: dict[str, Kernel] = {}
    for label, job in labelled:
        job = Job(job.op, replace(job.call, implementation="triton"), job.like)
        try:
            choice, launches = _plan(job)
        except ValueError as error:
            skip(f"{label}: {error}")
            continue
        for number, launch in enumerate(launches):
            key = compiler.key(launch)
            found.setdefault(key, Kernel(label, job, choice, number, launch.name, key))
    return list(found.values())


def each[T](work: Callable[[Kernel], T], chosen: Sequence[Kernel], workers: int | None) -> Iterator[T]:
    """`map`, in several processes: one process compiles one kernel at a time."""
    workers = min(workers or min(os.cpu_count() or 1, MOST_WORKERS), len(chosen))
    if workers <= 1:
        yield from map(work, chosen)
        return
    with contextlib.ExitStack() as stack:
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _keep_off_the_gpu)
        stack.callback(pool.shutdown, cancel_futures=True)
        yield from pool.map(work, chosen)


def _keep_off_the_gpu() -> None:
    jax.config.update("jax_platforms", "cpu")
