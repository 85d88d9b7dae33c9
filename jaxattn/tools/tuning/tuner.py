"""Deals jobs to workers, and saves each outcome as it comes."""

import collections
import contextlib
import os
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import jax

from jaxattn.configs import table_file, tables
from jaxattn.configs.architectures import INTERPRETER, Architecture
from jaxattn.configs.candidates import candidates
from jaxattn.configs.selection import Config
from jaxattn.lowering.runtime import target
from jaxattn.tools.tuning.jobs import Job, jobs_of, recorded
from jaxattn.tools.tuning.outcomes import Outcome, Report
from jaxattn.tools.tuning.process import Worker
from jaxattn.tools.tuning.trials import Station, Trial
from jaxattn.version import VERSION

CANDIDATES = 12
TIMEOUT = 120.0
WORKERS_PER_GPU = 8
"""Each holds about half a gigabyte of the GPU's memory."""

_SMALLEST_SHARE = 3

type Task = tuple[Job, Sequence[Config]]


@dataclass(frozen=True)
class Settings:
    candidates: int = CANDIDATES
    timeout: float = TIMEOUT
    workers: int | None = None
    retune: bool = False
    quiet: bool = False

    def __post_init__(self) -> None:
        for name, count in (("candidates", self.candidates), ("workers", 1 if self.workers is None else self.workers)):
            if type(count) is not int or count < 1:
                raise ValueError(f"{name} must be a positive integer, got {count!r}")
        if not isinstance(self.timeout, int | float) or not 0 < self.timeout <= 86400:
            raise ValueError(f"timeout must be a number of seconds, above 0 and up to 86400, got {self.timeout!r}")


def tune(
    fn: Callable[..., Any],
    *args: Any,
    candidates: int = CANDIDATES,
    timeout: float = TIMEOUT,
    workers: int | None = None,
    retune: bool = False,
    quiet: bool = False,
) -> Report:
    """Tunes every op that `fn(*args)` calls, and saves the winners. Calls made afterwards use them, jitted or not.

    Ops other than `gemm` are timed on the operands that they really get, so `fn` is run once, without `jit`.

    Args:
        args: Arrays. A floating one may be a `ShapeDtypeStruct`.
        candidates: The most configs to try for each problem, next to plain JAX.
        timeout: Seconds, for each compile and each run of a candidate.
        workers: Processes. The default is one for each core, up to 8 for each GPU.
        retune: Also measure the problems that your table already has.
        quiet: Print nothing.

    Returns:
        A list with one outcome for each problem.
    """
    tuner = Tuner(Settings(candidates, timeout, workers, retune, quiet))
    if not (jobs := jobs_of(fn, args)):
        raise ValueError('fn calls no op to tune: those with implementation="xla" or a config have nothing to choose')
    with tempfile.TemporaryDirectory(prefix="jaxattn-operands-") as folder:
        return tuner.run(jobs, lambda pending: recorded(pending, fn, args, Path(folder)))


class Tuner:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._arch = settings, target.local_gpu() or INTERPRETER
        if (named := target.current().likeliest) != self._arch:
            raise ValueError(f"tuning for {named.name} needs such a GPU, and there is none here; unset JAXATTN_ARCH")
        self._path = tables.user_folder() / table_file.file_name(self._arch)
        # Now, so that a damaged table or a folder that cannot be written costs no measurement.
        self._path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(self._path))).close()
        self._known = {table_file.entry_key(entry): entry for entry in table_file.read(self._path)["entries"]}

    def run(self, jobs: Sequence[Job], prepare: Callable[[list[Job]], list[Job]] = list) -> Report:
        """`prepare` gives operands to the jobs that have to be measured."""
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress

        unique = {job.key: job for job in jobs}
        outcomes = {key: outcome for key, job in unique.items() if (outcome := self._tuned_before(job))}
        pending = prepare([job for key, job in unique.items() if key not in outcomes])
        console = Console(quiet=self._settings.quiet, markup=False, highlight=False, emoji=False, soft_wrap=True)
        if outcomes:
            console.print(f"{len(outcomes)} of {len(unique)} problems are in the table already.")
        setup, saving = describe_setup(), threading.Lock()
        with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console, transient=True) as bar:
            task = bar.add_task("Tuning", total=len(pending))

            def finish(job: Job, trials: list[Trial]) -> None:
                outcome = outcomes[job.key] = Outcome.of(job, trials)
                with saving:
                    if not outcome.failure or "use" not in self._known.get(job.key, {}):  # An earlier winner stays.
                        table_file.save(self._path, self._arch, setup, [outcome.entry()])
                        target.retrace()
                    console.print(str(outcome))
                    bar.advance(task)

            if pending:
                self._measure(pending, finish)
        report = Report([outcomes[key] for key in unique], self._path)
        target.retrace()  # Another process may have been the one to tune them.
        console.print(report.summary())
        return report

    def _tuned_before(self, job: Job) -> Outcome | None:
        entry = self._known.get(job.key, {})
        if self._settings.retune or "use" not in entry:
            return None
        try:
            config = (
                tables.stored_config(entry, job.op.registry, job.problem, self._arch) if "config" in entry else None
            )
        except (TypeError, ValueError):
            return None
        return Outcome(job.op.name, entry["problem"], config, entry.get("us"), entry.get("xla_us"))

    def _measure(self, jobs: list[Job], finish: Callable[[Job, list[Trial]], None]) -> None:
        gpus = _gpus(self._arch)
        most = self._settings.workers or min(len(os.sched_getaffinity(0)), WORKERS_PER_GPU * len(gpus))
        tasks = [task for job in sorted(jobs, key=_likeness) for task in self._tasks(job, most // len(jobs))]
        count, turns = min(most, len(tasks)), [threading.Lock() for _ in gpus]
        stations = [
            Station(Worker(gpus[i % len(gpus)], self._settings.timeout), turns[i % len(gpus)], self._arch)
            for i in range(count)
        ]
        # Each worker takes a run of like tasks, which share binaries, and then helps whoever has the most left.
        queues = [
            collections.deque(tasks[i * len(tasks) // count : (i + 1) * len(tasks) // count]) for i in range(count)
        ]
        expected, dealing = collections.Counter(job.key for job, _ in tasks), threading.Lock()
        shares: dict[str, list[list[Trial]]] = collections.defaultdict(list)

        def work(station: Station, own: collections.deque[Task]) -> None:
            with contextlib.ExitStack() as stack:
                stack.callback(station.worker.stop)
                while True:
                    with dealing:
                        if not any(queues):
                            return
                        job, configs = own.popleft() if own else max(queues, key=len).pop()
                    trials = station.trials(job, configs)
                    with dealing:
                        shares[job.key].append(trials)
                        complete = len(shares[job.key]) == expected[job.key]
                    if complete:
                        finish(job, [trial for share in shares[job.key] for trial in share])

        with ThreadPoolExecutor(count) as pool:
            try:
                for future in as_completed([pool.submit(work, *pair) for pair in zip(stations, queues, strict=True)]):
                    future.result()
            finally:
                for station in stations:
                    station.worker.close()

    def _tasks(self, job: Job, workers: int) -> list[Task]:
        """With workers to spare, one job's candidates are shared out, to compile side by side."""
        configs = candidates(job.op.registry, job.problem, self._arch)[: self._settings.candidates]
        count = max(min(workers, len(configs) // _SMALLEST_SHARE), 1)
        return [(job, configs[i::count]) for i in range(count)]


def _likeness(job: Job) -> Any:
    fields = table_file.problem_fields(job.problem)
    kind = [f"{name}={value}" for name, value in fields.items() if type(value) is not int]
    return job.op.name, kind, fields.get(job.op.registry.bucketed or "", 0)


def _gpus(arch: Architecture) -> list[int | None]:
    """Those like the first, whose table this is."""
    if arch.platform == "cpu":
        return [None]
    devices = jax.local_devices()
    return [device.local_hardware_id for device in devices if device.device_kind == devices[0].device_kind]


def describe_setup() -> dict[str, str]:
    device = jax.local_devices()[0]
    setup = {"card": device.device_kind, "platform": " ".join(device.client.platform_version.split())}
    setup["jaxattn"] = VERSION
    for name in ("jax", "jaxlib", "triton", "jax-triton", "nvidia-cublas"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            setup[name] = metadata.version(name)
    # Paths say nothing of speed, and tables get shared.
    if flags := [flag for flag in os.environ.get("XLA_FLAGS", "").split() if os.sep not in flag]:
        setup["xla_flags"] = " ".join(flags)
    return setup
