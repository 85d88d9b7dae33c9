"""The README and docs/: their code runs, their commands exist, and their links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from typer.testing import CliRunner

from jaxattn.tools.cli import app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

pytestmark = [pytest.mark.manual, pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)]


def tokens(page):
    return MarkdownIt("js-default").parse(page.read_text(encoding="utf-8"))


def blocks(page, language):
    return [token for token in tokens(page) if token.type == "fence" and token.info == language]


def test_samples_run(page, tmp_path, monkeypatch):
    assert {token.info for token in tokens(page) if token.type == "fence"} <= {
        "python",
        "sh",
        "text",
        "json",
        "csv",
        "",
    }
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAXATTN_CONFIG_DIR", str(tmp_path / "tables"))
    namespace = {"__name__": "__main__"}
    for block in blocks(page, "python"):
        # The blank lines make a traceback show the page's own line.
        exec(compile("\n" * (block.map[0] + 1) + block.content, page, "exec"), namespace)


def test_commands_and_their_options_exist(page):
    for block in blocks(page, "sh"):
        for line in re.findall(r"^(?:\w+=\S+ )*jaxattn (.*)", block.content.replace("\\\n", " "), re.MULTILINE):
            result = CliRunner().invoke(app, [*shlex.split(line, comments=True), "--help"])
            assert result.exit_code == 0, f"jaxattn {line}\n{result.output}"


def test_links_lead_somewhere(page):
    inline = [child for token in tokens(page) for child in token.children or []]
    for link in filter(None, (token.attrGet("href") or token.attrGet("src") for token in inline)):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            assert target.exists(), link
            assert not anchor or anchor in anchors(target), link


def anchors(page):
    parsed = tokens(page)
    headings = (parsed[i + 1].content for i, token in enumerate(parsed) if token.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}
