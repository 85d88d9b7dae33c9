"""`jaxattn inspect` and `bench switches`, and what `precompile` shares with them."""

import csv
import json
import re
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from jaxattn.lowering.primitive import OPS
from jaxattn.lowering.runtime import target
from jaxattn.tools.bench import listed
from jaxattn.tools.chips import survey
from jaxattn.tools.cli import app


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_the_typical_calls_reach_every_op():
    with target.assume("gfx942"):
        assert {job.op for _, job in survey.typical_calls()} == {
            op for op in OPS.values() if op.__module__.startswith("jaxattn.")
        }


@pytest.mark.parametrize(
    ("arch", "suffix", "threads"),
    [pytest.param("gfx950", ".hsaco", 256, marks=pytest.mark.lowering("rocm")), ("sm80", ".cubin", 128)],
)
def test_inspect_prints_and_dumps_a_kernel(arch, suffix, threads, tmp_path):
    result = run("inspect", "--arch", arch, "--shape", "m=32,n=32,k=64", "--dump", tmp_path / "new")
    assert result.exit_code == 0, result.output
    [path] = tmp_path.rglob("*.json")
    record, code = json.loads(path.read_text()), path.with_suffix(suffix).read_bytes()
    assert code.startswith(b"\x7fELF") and (record["programs"], record["threads"]) == (1, threads)
    assert record["arguments"]["grid"]["k"] == 64 and record["config"]["block_m"] == 32
    figures = [record[name] for name in ("registers", "resident", "matrix_instructions")]
    assert all(figures) and re.search(r"{} │ +0 │ +[\d.]+ │ +{} │ +{} │".format(*figures), result.output)
    if suffix == ".hsaco":
        assert b".vgpr_count" + bytes([record["registers"]]) in code  # MessagePack, for a number under 128


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--arch", "mi300"], "'mi300' is not a GPU architecture"),
        (["--arch", "gfx942,gfx950", "--units", "80"], "--units is for one architecture"),
        (["--arch", "gfx942", "--only", "conv"], "--only must be part of one of these"),
        (["--arch", "gfx942", "--shape", "4096"], "as in m=16,n=64,k=64"),
        (["--arch", "gfx942", "--shape", "m=1,n=2"], "--shape m=1,n=2: expected the columns q_len and"),
        (["--arch", "gfx942", "--shape", "m=x,n=2,k=3"], "--shape m=x,n=2,k=3: m must be a positive whole number"),
        (["--arch", "gfx942", "--shape", "mm=1,n=2,k=3"], "no such column as mm"),
        (["--arch", "gfx942", "--shapes", "absent.csv"], "absent.csv"),
        (["--arch", "gfx942", "--set", "grad=1"], "there is neither"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(arguments, message, tmp_path):
    result = run("precompile", tmp_path / "kernels", *arguments)
    assert result.exit_code == 2 and message in result.output and not (tmp_path / "kernels").exists()


def test_a_shape_that_no_kernel_takes_is_reported(tmp_path):
    result = run("precompile", tmp_path, "--arch", "gfx942", "--shape", "q_len=64,q_heads=1,head_dim=4096")
    assert result.exit_code == 1 and "LEFT OUT" in result.output


@pytest.mark.slow
def test_bench_switches(monkeypatch, tmp_path):
    sizes = {"q_len": 70, "kv_len": 70, "q_heads": 1, "kv_heads": 1}
    tiny = [case._replace(call=replace(case.call, **sizes)) for case in listed.cases("attention")]
    monkeypatch.setattr(listed, "cases", lambda _: tiny)
    result = run("bench", "switches", "--case", "causal", "--csv", tmp_path / "rows.csv")
    assert result.exit_code == 0 and "paired: geomean" in result.output, result.output
    rows = list(csv.DictReader((tmp_path / "rows.csv").read_text().splitlines()))
    assert len(rows) == 2 and all(float(row[name]) > 0 for row in rows for name in ("ms", "chiplets", "all"))
    assert run("bench", "switches", "--case", "absent").exit_code == 2
