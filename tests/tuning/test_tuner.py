"""The tuner from end to end, with real worker processes."""

import csv
import functools
import json
import signal
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from typer.testing import CliRunner

import jaxattn
from jaxattn.lowering.runtime import target
from jaxattn.tools.bench import gemm as bench
from jaxattn.tools.bench import sustained
from jaxattn.tools.bench.listed import Listed
from jaxattn.tools.cli import app
from jaxattn.tools.tuning import process
from jaxattn.tools.workloads.gemm import Gemm
from tests.tuning.faulty import Behaviour, double

tune = functools.partial(jaxattn.tune, workers=1, quiet=True)
on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="its candidates spend their time on the host")


def entries(folder):
    return [entry for path in folder.glob("*.json") for entry in json.loads(path.read_text())["entries"]]


@on_cpu
@pytest.mark.slow
def test_faults_are_recorded_and_the_rest_is_kept(folder):
    faults = {
        "too large": "compiling: ValueError: it does not fit",
        "crash compiling": "compiling: it crashed (exit status 7)",
        "wrong": "wrong: its result is off",
        "nan": "wrong: its result is off",
        "hang": "running: it hung: no answer in 4 s",
        "crash": "running: it crashed (Segmentation fault)",
    }
    mixed, hopeless = tune(lambda: (double("slow", *faults, "fast"), double("wrong")), timeout=4)
    assert (mixed.config, mixed.winner) == (Behaviour("fast"), "Behaviour")
    assert mixed.gain > 2
    assert hopeless.winner is None and hopeless.failure.startswith("wrong")
    saved = {"failure" in entry: entry for entry in entries(folder)}
    reasons = {each["name"]: each["why"] for each in saved[False]["rejected"]}
    assert {name: reasons[name][: len(start)] for name, start in faults.items()} == faults
    assert [record.source for record in jaxattn.explain(lambda: double("wrong"))] == ["rule"]


@on_cpu
@pytest.mark.slow
def test_a_crash_while_timing_is_traced_to_its_candidate():
    [outcome] = tune(lambda: double("crash later", "fast"))
    assert outcome.config == Behaviour("fast")
    assert [(trial.config.name, trial.reason[:18]) for trial in outcome.rejected] == [
        ("crash later", "timing: it crashed")
    ]


@pytest.mark.slow
def test_every_op_is_tuned_and_jitted_functions_follow(folder, monkeypatch):
    traces = []

    @jax.jit
    def model(x, w, angles, lengths):
        traces.append(x)

        def loss(x):
            q = jaxattn.rope(jaxattn.gemm(x, w, implementation="triton"), angles, angles, implementation="triton")
            out = jaxattn.flash_attention(q, x, x, q_lengths=lengths, kv_lengths=lengths, implementation="triton")
            return out.astype(jnp.float32).sum()

        return jax.grad(loss)(x)

    x, w = jax.ShapeDtypeStruct((1, 16, 1, 16), jnp.bfloat16), jax.ShapeDtypeStruct((16, 16), jnp.bfloat16)
    args = x, w, jax.ShapeDtypeStruct((16, 8), jnp.float32), np.array([11], np.int32)
    assert {record.source for record in jaxattn.explain(model, *args)} == {"rule"}
    report = tune(model, *args, candidates=2)
    assert {outcome.op for outcome in report} == {"gemm", "rope", "attention", "attention_grad"}
    assert all(outcome.winner and len(outcome.trials) == 3 and not outcome.rejected for outcome in report), report
    assert "geomean gain over the vendor library" in repr(report)
    assert {record.source for record in jaxattn.explain(model, *args)} == {"tuned"}

    monkeypatch.delattr(process.Worker, "ask")
    again = tune(model, *args)
    assert [(each.config, each.trials) for each in again] == [(each.config, ()) for each in report]


@pytest.mark.slow
def test_two_tuners_at_once_and_one_is_killed(folder, tmp_path):
    def start(name, sizes):
        (tmp_path / name).write_text("M,N,K\n" + "".join(f"4,{n},32\n" for n in sizes))
        command = [sys.executable, "-m", "jaxattn", "tune", tmp_path / name, "--candidates=1", "--workers=1"]
        return subprocess.Popen(command, stdout=subprocess.DEVNULL)

    victims, others = range(8, 72, 8), range(72, 96, 8)
    with start("a.csv", victims) as victim, start("b.csv", others) as other:
        while not any(entry["problem"]["n"] in victims for entry in entries(folder)):
            assert victim.poll() is None
            time.sleep(0.01)
        victim.kill()
    assert (victim.returncode, other.returncode) == (-signal.SIGKILL, 0)
    before = entries(folder)
    assert len(others) < len(before) < len(victims) + len(others)

    log = tmp_path / "log.csv"
    result = CliRunner().invoke(app, ["tune", str(tmp_path / "a.csv"), "--candidates=1", "--workers=1", f"--log={log}"])
    assert result.exit_code == 0 and "gemm: 8 tuned, 0 failed" in result.output
    assert all(entry in entries(folder) for entry in before)
    assert sorted(entry["problem"]["n"] for entry in entries(folder)) == [*victims, *others]
    assert len(list(csv.DictReader(log.read_text().splitlines()))) == 2 * (11 - len(before))


@on_cpu
@pytest.mark.slow
def test_one_problem_is_shared_among_workers():
    [outcome] = tune(lambda: double("slow", "wrong", "a", "b", "c", "d"), workers=2)
    assert sorted(trial.config.name for trial in outcome.trials if trial.config) == [*"abcd", "slow", "wrong"]
    assert outcome.config.name in "abcd"


def test_the_looped_timer_returns_the_result_and_a_time():
    x = np.arange(8, dtype=np.float32)
    program = sustained.Loop(jnp.negative, [x])
    np.testing.assert_array_equal(program(x), -x)
    start = time.perf_counter()
    microseconds = sustained.race([(program, [x])], 1, 0.01)[0]
    assert 0 < microseconds < (time.perf_counter() - start) * 1e6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"candidates": 0}, "candidates must be"),
        ({"workers": 1.5}, "workers must be"),
        ({"timeout": -1}, "timeout must"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(ValueError, match=message):
        tune(lambda: double("fast"), **options)


def test_nothing_to_tune():
    with pytest.raises(ValueError, match="calls no op to tune"):
        tune(functools.partial(jaxattn.gemm, implementation="xla"), np.ones((2, 2)), np.ones((2, 2)))


def test_lengths_must_be_real():
    x, lengths = jax.ShapeDtypeStruct((1, 8, 1, 16), jnp.bfloat16), jax.ShapeDtypeStruct((1,), jnp.int32)
    with pytest.raises(TypeError, match=r"args\[1\] must be a real array"):
        tune(lambda x, n: jaxattn.flash_attention(x, x, x, q_lengths=n, kv_lengths=n), x, lengths)


@pytest.mark.skipif(target.local_gpu() is not None, reason="a GPU overrides JAXATTN_ARCH")
def test_an_absent_gpu_cannot_be_tuned(monkeypatch):
    monkeypatch.setenv("JAXATTN_ARCH", "gfx942")
    with pytest.raises(ValueError, match="tuning for gfx942 needs such a GPU"):
        tune(lambda: double("fast"))


@pytest.mark.parametrize("options", [{"bias": True, "activation": "swiglu"}, {"scaling": "block", "transpose_b": True}])
def test_bench_compares_like_with_like(options):
    case = Listed("dispatch", "small", Gemm(4, 256, 256, **options))
    assert bench.run(bench.prepare(case))["over_jnp"] > 0  # It raises otherwise.


@pytest.mark.slow
def test_bench(tmp_path):
    arguments = ["bench", "gemm", "--only=lfm2-24b 64x", "--m=1", "--table=kernels", f"--csv={tmp_path / 'rows.csv'}"]
    result = CliRunner().invoke(app, arguments)
    [row] = csv.DictReader((tmp_path / "rows.csv").read_text(encoding="utf-8").splitlines())
    assert float(row["over_jnp"]) == pytest.approx(float(row["jnp_µs"]) / float(row["µs"]))
    assert f"{row['backend']} 1" in result.output
