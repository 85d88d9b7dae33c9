"""How the commands report bad input."""

import contextlib
from collections.abc import Iterator

import typer


@contextlib.contextmanager
def errors_as_messages() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2) from None
