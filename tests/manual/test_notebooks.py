import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "notebooks"

pytestmark = pytest.mark.manual


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)
def test_notebook_runs_and_plots(path, monkeypatch):
    notebook = nbformat.read(path, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "clear the outputs before committing"
    monkeypatch.delitem(os.environ, "JAX_NUM_CPU_DEVICES")
    nbclient.execute(notebook, cwd=FOLDER, timeout=1200)
    outputs = json.dumps([cell.get("outputs") for cell in notebook.cells])
    assert outputs.count('"image/png": "') == path.read_text(encoding="utf-8").count("plt.show()") > 0


def test_the_chart_shows_the_recorded_figures(tmp_path):
    subprocess.run([sys.executable, FOLDER / "speed_chart.py", tmp_path / "speed.svg"], check=True)
    drawn, committed = (
        re.findall(r">([^<]+)</text>", (folder / "speed.svg").read_text(encoding="utf-8"))
        for folder in (tmp_path, ROOT / "docs")
    )
    assert drawn and drawn == committed, "run `make chart`"
