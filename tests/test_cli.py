import csv
import re

import jax.numpy as jnp
import numpy as np
import pytest
from typer.testing import CliRunner

from jaxattn.tools.bench import attention
from jaxattn.tools.cli import app


def test_demo_learns():
    result = CliRunner().invoke(app, ["demo", "--steps", "30"])
    assert result.exit_code == 0, result.output
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", result.output)]
    error, largest = map(float, re.search(r"attention: (\S+), in outputs up to (\S+)", result.output).groups())
    assert losses[-1] < 0.7 * losses[0] and error < largest / 128 and "attention_grad" in result.output


@pytest.mark.slow
def test_bench_attention_prints_and_saves_its_rows(tmp_path):
    result = CliRunner().invoke(app, ["bench", "attention", "--set", "small", "--csv", str(tmp_path / "rows.csv")])
    assert result.exit_code == 0 and "vs unfused: geomean" in result.output, result.output
    rows = list(csv.DictReader((tmp_path / "rows.csv").read_text().splitlines()))
    assert len(rows) == 3 and all(float(row["ms"]) > 0 for row in rows)


def test_bench_refuses_a_missing_folder_before_it_starts(tmp_path):
    result = CliRunner().invoke(app, ["bench", "attention", "--csv", str(tmp_path / "absent" / "rows.csv")])
    assert result.exit_code == 2 and "no folder" in result.output


def test_packed_documents_reach_cudnn_where_they_lie():
    from jax._src.cudnn.fused_attention_stablehlo import _fix_seqlen_offsets

    [call] = (case.call for case in attention.all_cases() if case.name == "varlen")
    tokens = np.zeros((call.batch, call.q_len, 1, 1))
    given = map(jnp.asarray, call.cudnn_packing().values())
    lengths, _, offsets, _ = (np.ravel(x) for x in _fix_seqlen_offsets(*given, tokens, tokens))
    np.testing.assert_array_equal(offsets[: lengths.size + 1], np.cumsum([0, *lengths]))


def test_bench_takes_a_models_own_inputs(tmp_path):
    q, k = np.random.default_rng(0).standard_normal((2, 2, 4096, 1, 8)).astype(np.float16)
    np.savez(tmp_path / "model.npz", q=q, k=k, v=k)
    [call] = (case.call for case in attention.all_cases(tmp_path / "model.npz") if case.name == "model-float16")
    np.testing.assert_array_equal(call.draw()["q"], np.tile(q, (4, 1, 1, 1)))
    np.savez(tmp_path / "model.npz", q=q, k=k)
    result = CliRunner().invoke(app, ["bench", "attention", "--set", "scores", "--qkv", str(tmp_path / "model.npz")])
    assert result.exit_code == 2 and "--qkv must be" in result.output


def test_bench_will_not_time_a_wrong_result():
    case = attention.all_cases()[-1]
    programs = attention.Programs({"ours": lambda x: {"out": 1.1 * x["q"]}}, {"reference": lambda x: {"out": x["q"]}})
    with pytest.raises(RuntimeError, match="differs from the reference"):
        attention._measure(case, programs)
