"""The `jaxattn` command."""

import typer

from jaxattn.tools.bench import attention, decode, gemm, rope, switches
from jaxattn.tools.chips.doctor import doctor
from jaxattn.tools.chips.inspection import inspect
from jaxattn.tools.chips.precompile import precompile
from jaxattn.tools.demo import demo
from jaxattn.tools.tuning import command as tune

app = typer.Typer(help="Triton kernels as JAX primitives.", no_args_is_help=True, add_completion=False)
bench = typer.Typer(help="Time an op against its peers on this device.", no_args_is_help=True)
app.add_typer(bench, name="bench")
app.command()(demo)
bench.command("attention")(attention.attention)
bench.command("decode")(decode.command)
bench.command("rope")(rope.command)
bench.command("gemm")(gemm.command)
bench.command("switches")(switches.command)
app.command("tune")(tune.command)
app.command()(inspect)
app.command()(precompile)
app.command()(doctor)
