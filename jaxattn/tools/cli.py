"""The `jaxattn` command."""

import typer

from jaxattn.tools import workloads
from jaxattn.tools.bench import attention, decode, experts, gemm, generic, rope, switches
from jaxattn.tools.chips.doctor import doctor
from jaxattn.tools.chips.inspection import inspect
from jaxattn.tools.chips.precompile import precompile
from jaxattn.tools.demo import demo
from jaxattn.tools.tuning import command as tune

_SUITES = {
    "attention": attention,
    "decode": decode,
    "rope": rope,
    "gemm": gemm,
    "experts": experts,
    "switches": switches,
}

app = typer.Typer(help="Triton kernels as JAX primitives.", no_args_is_help=True, add_completion=False)
bench = typer.Typer(help="Time an op against its peers on this device.", no_args_is_help=True)
app.add_typer(bench, name="bench")
app.command()(demo)
for name, suite in _SUITES.items():
    bench.command(name)(suite.command)
for kind in workloads.kinds():
    if not any(kind in suite.WORKLOADS for suite in _SUITES.values()):
        bench.command(kind.NAME)(generic.command(kind))
app.command("tune")(tune.command)
app.command()(inspect)
app.command()(precompile)
app.command()(doctor)
