"""The `jaxattn` command."""

import typer

from jaxattn.tools.bench import rope

app = typer.Typer(help="Triton kernels as JAX primitives.", no_args_is_help=True, add_completion=False)
bench = typer.Typer(help="Time an op against its peers on this device.", no_args_is_help=True)
app.add_typer(bench, name="bench")
bench.command("rope")(rope.command)
