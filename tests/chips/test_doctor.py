"""`jaxattn doctor`. What it says of ROCm is in test_rocm_plugin.py."""

import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

from jaxattn.lowering.primitive import Op
from jaxattn.lowering.runtime import target
from jaxattn.tools.chips import checks, doctor, rocm
from jaxattn.tools.cli import app
from tests.attention.families import sm90_kernels


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*arguments):
    return CliRunner().invoke(app, ["doctor", *arguments])


@pytest.mark.slow
def test_it_passes_here_and_writes_one_file():
    result = run()
    assert result.exit_code == 0 and "FAILED" not in result.output, result.output
    assert "triton: 3." in result.output and "architecture: " in result.output and result.output.count(". ok\n") >= 19
    on_gpu = target.local_gpu() is not None
    assert ("NO GPU" in result.output) != on_gpu and bool(re.search(r"ok  [\d.]+ µs", result.output)) == on_gpu
    [path] = Path().iterdir()
    *said, last = result.output.splitlines()
    written = path.read_text(encoding="utf-8").splitlines()
    assert path.name in last and said == [line for line in written if not line.startswith("    ")] != written


@pytest.mark.slow
def test_it_outlives_a_crash_a_hang_and_an_error(monkeypatch):
    monkeypatch.setattr(doctor, "CHECKS", "tests.chips.faulty_checks")
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    result = run("--only", "planted", "--timeout", "3", "--report", "report.txt")
    expected = r"(?s)it crashed.*it hung.*ZeroDivisionError.*nothing \.+ ok.*3 of 4 checks FAILED"
    assert result.exit_code == 1 and re.search(expected, Path("report.txt").read_text()), result.output


def test_it_says_whether_jax_is_supported(monkeypatch):
    monkeypatch.setattr(checks, "describe_setup", lambda: {"jax": "0.11.2.post1", "jaxlib": "0.11.10"})
    monkeypatch.setattr(checks, "NEWEST_JAX", (0, 11, 9))
    facts = checks.Checks().facts()
    assert facts["jax"] == "0.11.2.post1, supported (jaxattn takes 0.11.2 to 0.11.9)"
    assert facts["jaxlib"] == "0.11.10, NOT SUPPORTED (jaxattn takes 0.11.2 to 0.11.9)"


@pytest.mark.parametrize(("part", "fault"), [("Q = 0", "elements are wrong"), ("split keys, small", "is off by")])
def test_it_finds_a_planted_fault(part, fault, monkeypatch):
    right, worker = Op.run, checks.Checks()
    monkeypatch.setattr(Op, "run", lambda *arguments: [x.at[..., -1].add(1) for x in right(*arguments)])
    worker.start()
    [name] = (name for name in worker.names() if part in name)
    assert fault in worker.run(name)[0]


def test_weights_that_sm90_rounds_to_fp8_are_no_fault():
    worker, name = checks.Checks(), "attention, fp8 by head, small"
    worker.start()
    with sm90_kernels():
        assert "transpose_values" in worker.plan(name)[0] and worker.run(name)[0] is None


def test_it_names_a_missing_plugin(monkeypatch, tmp_path):
    monkeypatch.setattr(rocm, "plugin", lambda: None)
    monkeypatch.setattr(rocm, "KERNEL_DRIVER", tmp_path / "kfd")
    monkeypatch.setattr(target, "local_gpu", lambda: None)
    assert "hint" not in checks.Checks().facts()
    rocm.KERNEL_DRIVER.touch()
    assert "no ROCm plugin" in checks.Checks().facts()["hint"]
