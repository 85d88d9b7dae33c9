"""Shows which kernels a function will launch, and why."""

import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import jax

from jaxattn.configs.selection import Config
from jaxattn.lowering.primitive import OPS
from jaxattn.lowering.runtime import target
from jaxattn.lowering.runtime.launch import equations
from jaxattn.lowering.runtime.records import Launch
from jaxattn.ops.attention.drop_in import PLAIN_SCOPE

_ASKED_FOR_XLA = 'dot_product_attention was given implementation="xla"; prefer_kernels=True overrides that'


@dataclass(frozen=True)
class Record:
    """One kernel launch. An op that runs as plain JAX has one record, with the kernel `"xla"` and no config."""

    op: str
    kernel: str
    config: Config | None
    source: Literal["tuned", "rule", "forced"]
    reason: str
    arch: str
    shape: tuple[int, ...]
    """Of the op's first operand, on one device."""
    programs: int
    launch: Launch | None = field(repr=False, compare=False)
    """Private."""


class Explanation(list[Record]):
    """A list of records that prints as a table."""

    global_shapes = False

    def __rich__(self) -> Any:
        from rich.table import Column, Table

        names = ("op", "shape", "arch", "kernel", "programs", "config", "source", "reason")
        caption = (
            "Shapes are global over Auto axes: each device chooses for its own shard." if self.global_shapes else None
        )
        table = Table(*(Column(name, overflow="fold") for name in names), caption=caption)
        for record in self:
            table.add_row(*(str(getattr(record, name)) for name in names))
        return table

    def _rendered(self) -> Any:
        import io

        from rich.console import Console

        console = Console(file=io.StringIO(), record=True, width=160, markup=False, force_jupyter=False)
        console.print(self)
        return console

    def __repr__(self) -> str:
        return str(self._rendered().export_text()).rstrip()

    def _repr_html_(self) -> str:
        return str(self._rendered().export_html(inline_styles=True, code_format="<pre>{code}</pre>"))


def explain(fn: Callable[..., Any], *args: Any, arch: str | None = None) -> Explanation:
    """Traces `fn(*args)` and returns one record for each kernel launch. Nothing is compiled or run.

    `args` are arrays or `ShapeDtypeStruct`s. `arch` names a target such as `"sm90"` or `"gfx942"`, which need not be
    present; the default is the local device.
    """
    explanation = Explanation()
    with target.assume(arch) if arch is not None else contextlib.nullcontext():
        # A new function each time: JAX would reuse a trace from before JAXATTN_ARCH changed.
        program = jax.make_jaxpr(lambda *arrays: fn(*arrays))(*args)
        likeliest = target.current().likeliest.name
    for equation in equations(program.jaxpr):
        if marked := re.search(rf"{PLAIN_SCOPE}([\dx]+)", str(equation.source_info.name_stack)):
            shape = tuple(map(int, marked[1].split("x")))
            record = Record("attention", "xla", None, "forced", _ASKED_FOR_XLA, likeliest, shape, 0, None)
            explanation += [record] * (record not in explanation)
        if op := OPS.get(equation.primitive):
            call = equation.params["call"]
            avals: list[Any] = [variable.aval for variable in equation.invars]
            mesh = avals[0].sharding.mesh
            explanation.global_shapes |= any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)
            choice, shape, launches = op.plan(avals, call)
            decision = choice.config, choice.source, choice.reason, call.target.likeliest.name, shape
            explanation += [Record(op.name, each.name, *decision, each.programs, each) for each in launches]
            if not launches:
                explanation.append(Record(op.name, "xla", *decision, 0, None))
    return explanation
