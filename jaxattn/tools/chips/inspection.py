"""`jaxattn inspect`."""

import functools
import itertools
import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Column, Table

from jaxattn.configs.architectures import KIB
from jaxattn.configs.table_file import config_fields
from jaxattn.lowering.runtime.records import Launch
from jaxattn.tools.bench.report import progress
from jaxattn.tools.chips import options, survey
from jaxattn.tools.chips.resources import Resources, resources
from jaxattn.tools.errors import errors_as_messages

_FIGURES = ("registers", "spilled bytes", "shared KiB", "programs a unit", "matrix instructions")
_LOOP_FIGURES = ("matrix", "other vector", "LDS", "global", "waits", "barriers", "waves a SIMD", "busy cycles", "bound")


def inspect(
    archs: options.Archs = None,
    files: options.Files = None,
    shapes: options.Shapes = None,
    columns: options.Columns = None,
    only: options.Only = None,
    units: options.Units = None,
    dump: Annotated[
        Path | None, typer.Option(file_okay=False, help="Write each kernel's code and launch record to this folder.")
    ] = None,
    workers: options.Workers = None,
) -> None:
    """Compiles kernels with no GPU, and shows what each uses. Without shapes, it takes typical calls of every op."""
    with errors_as_messages():
        kernels, left_out = options.chosen_kernels(archs, units, files, shapes, columns, only)
        if dump:
            dump.mkdir(parents=True, exist_ok=True)
        used = list(
            progress(survey.each(functools.partial(examine, dump=dump), kernels, workers), "Compiling", len(kernels))
        )
    console = Console(markup=False, highlight=False)
    console.width = max(console.width, 150)
    for arch, group in itertools.groupby(zip(kernels, used, strict=True), lambda row: row[0].arch):
        rows = list(group)
        title = f"{arch.name}: {arch.units} units, {arch.shared_memory // KIB} KiB of shared memory (LDS)"
        console.print(_table(title, _FIGURES, _figures, rows, with_configs=True))
        if arch.platform == "rocm":
            table = _table(f"{arch.name}: one turn of the main loop", _LOOP_FIGURES, _loop_figures, rows)
            table.caption = "The bound is the share of matrix peak that the loop cannot exceed. It is no measurement."
            console.print(table)
    raise typer.Exit(left_out)


def _table(
    title: str,
    names: Sequence[str],
    figures: Callable[[Resources], Sequence[object]],
    rows: Sequence[tuple[survey.Kernel, Resources]],
    with_configs: bool = False,
) -> Table:
    table = Table(
        Column("call", overflow="fold", max_width=28),
        Column("kernel", no_wrap=True),
        *["config"] * with_configs,
        *(Column(name.replace(" ", "\n", 1), justify="right", no_wrap=True) for name in names),
        title=title,
    )
    last = None
    for kernel, used in rows:
        call, config = (kernel.label, _config(kernel)) if kernel.job is not last else ("", "")
        table.add_row(call, kernel.name, *[config] * with_configs, *map(str, figures(used)))
        last = kernel.job
    return table


def _figures(used: Resources) -> Sequence[object]:
    return used.registers, used.spilled, f"{used.shared_memory / KIB:.1f}", used.resident, used.matrix_instructions


def _loop_figures(used: Resources) -> Sequence[object]:
    loop = used.loop
    assert loop is not None
    lds, memory = ("\n".join(f"{n} of {size} B" for size, n in x.items()) for x in (loop.lds, loop.memory))
    if loop.asynchronous:
        memory += f"\n{loop.asynchronous} to LDS"
    busy, bound = "", ""
    if cycles := loop.cycles:
        busy = "\n".join(f"{unit} {n}" for unit, n in cycles._asdict().items() if n)
        bound = f"{cycles.bound:.0%}"
    return loop.matrix, loop.vector, lds, memory, loop.waits, loop.barriers, f"{used.waves:g}", busy, bound


def _config(kernel: survey.Kernel) -> str:
    """Without the switches that are off."""
    assert kernel.choice.config is not None
    fields = asdict(kernel.choice.config).items()
    return " ".join(name if value is True else f"{name}={value}" for name, value in fields if value is not False)


def examine(kernel: survey.Kernel, dump: Path | None = None) -> Resources:
    from jaxattn.lowering.runtime import compiler

    launch = kernel.launch()
    compiled = compiler.compile_launch(launch)
    used = resources(compiled, kernel.arch)
    if dump:
        stem = dump / kernel.arch.name / f"{kernel.name}-{kernel.key[:12]}"
        stem.parent.mkdir(exist_ok=True)
        code, text = ("hsaco", "amdgcn") if kernel.arch.platform == "rocm" else ("cubin", "ptx")
        stem.with_suffix(f".{code}").write_bytes(compiled.asm[code])
        stem.with_suffix(f".{text}").write_text(compiled.asm[text], encoding="utf-8")
        record = _record(kernel, launch, compiled.metadata.num_warps, used)
        stem.with_suffix(".json").write_text(json.dumps(record, indent=1, default=str) + "\n", encoding="utf-8")
    return used


def _record(kernel: survey.Kernel, launch: Launch, warps: int, used: Resources) -> dict[str, Any]:
    assert kernel.choice.config is not None
    parameters = zip(launch.kernel.params, launch.arguments, strict=True)
    arguments: dict[bool, dict[str, Any]] = {False: {}, True: {}}
    for parameter, value in parameters:
        arguments[bool(parameter.is_constexpr)][parameter.name] = _plain(value)
    return {
        "call": kernel.label,
        "kernel": kernel.name,
        "arch": kernel.arch.name,
        "config": config_fields(kernel.choice.config),
        "programs": launch.programs,
        "threads": warps * kernel.arch.wave_size,
        **{name: _plain(value) for name, value in vars(used).items() if name != "loads"},
        "options": dict(launch.options),
        "arguments": arguments[False],
        "constants": arguments[True],
    }


def _plain(value: Any) -> Any:
    """With the names of its fields, which JSON would drop."""
    if hasattr(value, "_asdict") or is_dataclass(value):
        fields = value._asdict() if isinstance(value, tuple) else vars(value)  # type: ignore[attr-defined]
        return {name: _plain(field) for name, field in fields.items()}
    return [_plain(item) for item in value] if isinstance(value, tuple) else value
