"""How the commands report bad input."""

import contextlib
from collections.abc import Iterator

import typer


def complain(message: str) -> None:
    """Messages quote users' files, whose control characters must not reach the terminal."""
    typer.echo("".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in message), err=True)


@contextlib.contextmanager
def errors_as_messages() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        complain(f"Error: {error}")
        raise typer.Exit(2) from None
