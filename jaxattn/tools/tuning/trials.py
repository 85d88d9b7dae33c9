"""Puts one job's candidates through a worker, so that each ends with a time or a reason."""

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.selection import Config
from jaxattn.tools.bench.sustained import ROUNDS
from jaxattn.tools.tuning.jobs import Job
from jaxattn.tools.tuning.process import Fault, Worker


@dataclass(frozen=True)
class Trial:
    config: Config | None
    """None is plain JAX."""
    microseconds: float | None
    reason: str | None = None
    """Why it has no time."""


@dataclass(frozen=True)
class Station:
    """A worker, and the turn that it shares with the other workers of its GPU."""

    worker: Worker
    turn: threading.Lock
    arch: Architecture

    def trials(self, job: Job, configs: Sequence[Config]) -> list[Trial]:
        trials: list[Trial] = []
        groups = [list(configs)]
        while groups:
            group = groups.pop()
            try:
                groups += self._attempt(job, group, trials)
            except Fault as fault:  # Not of a candidate's making, so there is nothing to check against.
                self.worker.stop()
                trials += [Trial(config, None, f"plain JAX failed: {fault}") for config in (None, *group)]
        return trials

    def _attempt(self, job: Job, group: list[Config], trials: list[Trial]) -> list[list[Config]]:
        """Adds to `trials`, and returns the groups of candidates that are left over for a new process."""
        ask, alive = self.worker.ask, list(group)

        def reject(config: Config, reason: str) -> None:
            trials.append(Trial(config, None, reason))
            alive.remove(config)

        ask("open", job, self.arch)
        for config in group:
            try:
                ask("compile", config)
            except Fault as fault:
                reject(config, f"compiling: {fault}")
                if not self.worker.running:
                    return [alive]
        with self.turn if self._xla_autotunes() else contextlib.nullcontext():
            ask("compile", None)

        with self._loaded():
            for config in list(alive):
                try:
                    if difference := ask("check", config):
                        reject(config, f"wrong: {difference}")
                except Fault as fault:
                    reject(config, f"running: {fault}")
                    self.worker.stop()  # An error on a GPU spoils the whole process.
                    return [alive]
            try:
                times = ask("race", [None, *alive], ROUNDS)
            except Fault as fault:
                self.worker.stop()
                if not alive:
                    raise
                if len(alive) > 1:
                    return [[config] for config in alive]
                reject(alive[0], f"timing: {fault}")
                return [alive]
        trials += map(Trial, [None, *alive], times)
        return []

    @contextlib.contextmanager
    def _loaded(self) -> Iterator[None]:
        with self.turn:
            try:
                self.worker.ask("load")
                yield
                if self.worker.running:
                    self.worker.ask("unload")
            except Fault:
                self.worker.stop()  # Before the next worker needs the memory.
                raise

    def _xla_autotunes(self) -> bool:
        """Then it times kernels of its own while it compiles."""
        return self.arch.platform != "cpu" and "--xla_gpu_autotune_level=0" not in os.environ.get("XLA_FLAGS", "")
