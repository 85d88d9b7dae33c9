"""What the tuner found: as table entries, and as a report."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxattn.configs import table_file
from jaxattn.configs.selection import Config
from jaxattn.configs.table_file import Entry
from jaxattn.tools.tuning.jobs import Job, describe
from jaxattn.tools.tuning.trials import Trial


@dataclass(frozen=True)
class Outcome:
    """One problem's winner, or its `failure`."""

    op: str
    problem: dict[str, Any]
    config: Config | None = None
    """The fastest kernel that was right, whether or not it beat plain JAX."""
    microseconds: float | None = None
    xla_microseconds: float | None = None
    failure: str | None = None
    trials: tuple[Trial, ...] = ()
    """Every candidate, with its time or the reason that it has none. Empty if the table already had this problem."""

    @classmethod
    def of(cls, job: Job, trials: Sequence[Trial]) -> "Outcome":
        timed = sorted((trial for trial in trials if trial.microseconds), key=lambda trial: trial.microseconds or 0)
        best = next((trial for trial in timed if trial.config), Trial(None, None))
        xla = next((trial.microseconds for trial in timed if not trial.config), None)
        failure = None
        # Plain JAX wins unopposed only where it is a serious backend.
        if best.config is None and not (xla and job.op.registry.prefer_plain):
            failure = next((trial.reason for trial in trials if trial.reason), "no kernel can run it")
        problem = table_file.problem_fields(job.problem)
        return cls(job.op.name, problem, best.config, best.microseconds, xla, failure, tuple(trials))

    @property
    def winner(self) -> str | None:
        """`"xla"`, the name of a config class, or None after a failure."""
        if self.failure:
            return None
        return type(self.config).__name__ if self.gain > 1 or not self.xla_microseconds else "xla"

    @property
    def gain(self) -> float:
        """The time of plain JAX, which for GEMM is the vendor library, over that of the winner."""
        return max(self.xla_microseconds / self.microseconds, 1) if self.xla_microseconds and self.microseconds else 1

    @property
    def rejected(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.config and trial.reason]

    def entry(self) -> Entry:
        entry = {
            "op": self.op,
            "problem": self.problem,
            "use": self.winner and ("xla" if self.winner == "xla" else "config"),
            "config": self.config and table_file.config_fields(self.config),
            "us": self.microseconds and round(self.microseconds, 2),
            "xla_us": self.xla_microseconds and round(self.xla_microseconds, 2),
            "failure": self.failure,
            "rejected": [{**table_file.config_fields(t.config), "why": t.reason} for t in self.rejected if t.config],
        }
        return {name: value for name, value in entry.items() if value}

    def __str__(self) -> str:
        head = describe(self.op, self.problem)
        if self.failure:
            return f"{head}: FAILED, {self.failure}"
        verdict = "xla" if self.winner == "xla" else f"{self.config}, {self.gain:.2f}x"
        lines = [f"{head}: {verdict}{'' if self.trials else ' (tuned before)'}"]
        return "\n".join(lines + [f"  skipped {trial.config}: {trial.reason}" for trial in self.rejected])


class Report(list[Outcome]):
    """A list of outcomes that prints as a summary."""

    def __init__(self, outcomes: Sequence[Outcome], table: Path) -> None:
        super().__init__(outcomes)
        self.table = table

    def summary(self) -> str:
        lines = []
        for op in dict.fromkeys(outcome.op for outcome in self):
            outcomes = [outcome for outcome in self if outcome.op == op]
            won = [outcome for outcome in outcomes if outcome.winner]
            line = f"{op}: {len(won)} tuned, {len(outcomes) - len(won)} failed"
            if won:
                gain = statistics.geometric_mean(outcome.gain for outcome in won)
                line += f"; a kernel wins {sum(outcome.winner != 'xla' for outcome in won)}"
                line += (
                    f"; geomean gain over {'the vendor library (XLA)' if op == 'gemm' else 'plain JAX'}: {gain:.3f}x"
                )
            lines.append(line)
        return "\n".join([f"Saved in {self.table}", *lines])

    def __repr__(self) -> str:
        return "\n".join([*map(str, self), self.summary()])
