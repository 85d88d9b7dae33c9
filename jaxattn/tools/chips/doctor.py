"""`jaxattn doctor`."""

import contextlib
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, TextIO

import typer

from jaxattn.tools.errors import errors_as_messages
from jaxattn.tools.tuning.process import Fault, Worker

CHECKS = "jaxattn.tools.chips.checks"
"""The module that the worker runs. This process stays off the GPU, so that no kernel can take it down."""


class _Report:
    """Goes to the terminal and to a file, line by line, so that an interrupted run leaves what it had."""

    def __init__(self, file: TextIO) -> None:
        self._file = file

    def say(self, text: str = "", end: str = "\n", quietly: bool = False) -> None:
        print(text, end=end, file=self._file, flush=True)
        if not quietly:
            typer.echo(text + end, nl=False)


def doctor(
    only: Annotated[str, typer.Option(help="Run the checks whose name holds this text.")] = "",
    report: Annotated[
        Path | None, typer.Option(dir_okay=False, help="The file to write. The default is a new one in this folder.")
    ] = None,
    timeout: Annotated[float, typer.Option(min=1, help="Seconds after which a check counts as hung.")] = 300,
) -> None:
    """Checks the installation, then checks and times every op on this device. Exits with 1 if anything is wrong."""
    with errors_as_messages(), contextlib.ExitStack() as stack:
        worker = Worker(0, timeout, CHECKS, shares_gpu=False)
        stack.callback(worker.stop)
        faults, facts, names = _examine(worker)
        if not faults and not (names := [name for name in names if only.lower() in name.lower()]):
            raise ValueError(f"--only must be part of a check's name, such as attention or gemm; got {only!r}")
        path = report or _new_path()
        out = _Report(stack.enter_context(path.open("w", encoding="utf-8")))
        for line in [*(f"{name}: {value}" for name, value in facts.items()), *(f"FAILED: {x}" for x in faults), ""]:
            out.say(line)
        if faults:
            out.say("No kernel was run.")
        elif faults := list(_failures(worker, names, out)):
            out.say(f"\n{len(faults)} of {len(names)} checks FAILED.")
        else:
            out.say(f"\nAll {len(names)} checks passed.")
    typer.echo(f"To report a fault or a card's speed, attach {path}")
    raise typer.Exit(bool(faults))


def _new_path() -> Path:
    folder = Path() if os.access(".", os.W_OK) else Path(tempfile.gettempdir())
    return folder / time.strftime("jaxattn-doctor-%Y%m%d-%H%M%S.txt")


def _examine(worker: Worker) -> tuple[list[str], dict[str, str], list[str]]:
    """What keeps the installation from its GPU, its facts, and the names of the checks."""
    faults: list[str] = []
    try:
        faults += worker.ask("install_faults", patiently=True)
        worker.stop()
        facts = worker.ask("facts", patiently=True)
        if faults and worker.ask("has_gpu"):  # Then the checks can tell whether they matter.
            facts["warning"], faults = "; ".join(faults), []
        return faults, facts, worker.ask("names")
    except Fault as fault:
        return [*faults, f"starting JAX: {fault}"], {}, []


def _failures(worker: Worker, names: list[str], out: _Report) -> Iterator[str]:
    for name in names:
        out.say(f"{name} ".ljust(56, "."), end=" ")
        kernels: list[str] = []
        try:
            kernels = worker.ask("plan", name)
            fault, speed = worker.ask("run", name)
        except Fault as error:
            fault, speed = str(error), ""
            worker.stop()  # After a kernel's fault, the GPU runtime fails every call.
        out.say("\n    ".join(["FAILED", *fault.splitlines()]) if fault else f"ok  {speed}".strip())
        for kernel in kernels:
            out.say(f"    {kernel}", quietly=not fault)
        if fault:
            yield name
