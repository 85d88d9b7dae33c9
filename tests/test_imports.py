"""The package's imports, with those that name their module in a string to import it late."""

import ast
import graphlib
import os
import subprocess
import sys
from pathlib import Path

import jaxattn

ROOT = Path(jaxattn.__file__).parent
FILES = {".".join(path.relative_to(ROOT.parent).with_suffix("").parts): path for path in ROOT.rglob("*.py")}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))
        elif isinstance(node, ast.Constant):
            yield node.value


def test_there_is_no_circle():
    graph = {name: FILES.keys() & imported(path) for name, path in FILES.items()}
    assert "jaxattn.lowering.runtime.gpu" in graph["jaxattn.lowering.runtime.launch"]
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(FILES)


def test_plain_jax_needs_no_triton():
    script = """
import sys, numpy as np, jaxattn
x = np.ones((4, 1, 8), np.float32)
jaxattn.flash_attention(x, x, x), jaxattn.gemm(x[:, 0], x[:, 0].T, activation="swiglu")
assert "triton" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"JAX_PLATFORMS": "cpu"}, check=True)
