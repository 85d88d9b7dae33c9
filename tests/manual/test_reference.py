"""docs/api.md against the package."""

import inspect
import re
from pathlib import Path

import pytest
import typer

import jaxattn
from jaxattn.tools.cli import app

layers = pytest.importorskip("jaxattn.flax")

PAGE = (Path(__file__).parents[2] / "docs/api.md").read_text(encoding="utf-8")
PUBLIC = {name: getattr(module, name) for module in (jaxattn, layers) for name in module.__all__}

pytestmark = pytest.mark.manual


def test_it_names_all_that_is_public():
    assert [name for name in (*PUBLIC, *typer.main.get_command(app).commands) if f"`{name}`" not in PAGE] == []


def test_its_signatures_are_the_real_ones():
    shown = dict(re.findall(r"^(\w+)\(([^()]*)\)$", "".join(re.findall(r"(?s)```text(.*?)```", PAGE)), re.MULTILINE))
    assert shown.keys() >= {name for name, value in PUBLIC.items() if inspect.isfunction(value)}
    for name, text in shown.items():
        value = PUBLIC[name]
        real = dict(inspect.signature(value.__init__ if inspect.isclass(value) else value).parameters)
        real.pop("self", None)
        written = dict(re.findall(r"(\w+)(?:=([^,]+))?", text))
        assert list(written) == list(real), name
        for argument, parameter in real.items():
            if isinstance(parameter.default, int | float | str | None):
                assert written[argument].replace('"', "'") == repr(parameter.default), (name, argument)
