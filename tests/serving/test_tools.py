"""The benchmark and the tuner, on the serving ops."""

import csv

import jax.numpy as jnp
import numpy as np
import pytest
from typer.testing import CliRunner

import jaxattn
from jaxattn.configs import table_file, tables
from jaxattn.configs.architectures import architecture
from jaxattn.configs.attention.problem import AttentionProblem
from jaxattn.lowering.attention.families import FORWARD
from jaxattn.tools.bench import decode, listed
from jaxattn.tools.cli import app
from jaxattn.tools.tuning import shapes
from jaxattn.tools.workloads import sparse_attention


@pytest.mark.slow
def test_bench_decode_fills_the_columns_that_need_no_gpu(tmp_path):
    result = CliRunner().invoke(app, ["bench", "decode", "--set", "small", "--csv", str(tmp_path / "rows.csv")])
    assert result.exit_code == 0 and "page16 of contiguous: geomean" in result.output, result.output
    rows = list(csv.DictReader((tmp_path / "rows.csv").read_text().splitlines()))
    empty = {name for name in rows[0] if not any(row[name] for row in rows)}
    assert len(rows) == 4 and empty <= {"vs_cudnn"}


def test_bench_decode_will_not_time_a_wrong_result(monkeypatch):
    [case] = (case for case in listed.cases("decode") if case.name == "sparse")
    monkeypatch.setattr(sparse_attention, "sparse_attention", lambda q, *_, **__: q)
    with pytest.raises(RuntimeError, match="ours differs from jnp"):
        decode.measure(case, 1.0)


@pytest.mark.slow
def test_tune_serves_a_decode_step(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXATTN_CONFIG_DIR", str(tmp_path))
    rng = np.random.default_rng(0)
    pages, x = (jnp.asarray(rng.normal(size=shape), jnp.bfloat16) for shape in ((4, 16, 1, 16), (1, 1, 1, 16)))

    def step(pages, x, slots, table, lengths):
        pages = jaxattn.write_pages(pages, x, slots, implementation="triton")
        return jaxattn.paged_attention(x, pages, pages, table, lengths, implementation="triton")

    arguments = pages, x, np.int32([[35]]), np.int32([[1, 2]]), np.int32([20])
    report = jaxattn.tune(step, *arguments, candidates=1, workers=1, quiet=True)
    assert {outcome.op: outcome.failure for outcome in report} == {"write_pages": None, "paged_attention": None}
    assert {record.source for record in jaxattn.explain(step, *arguments)} == {"tuned"}


def test_a_table_may_name_another_kernel_for_a_call_that_the_rule_decodes():
    problem, arch = AttentionProblem(2, 1, 4096, 8, 2, 128, 128, 2), architecture("sm90")
    assert isinstance(FORWARD.select(problem, arch).config, jaxattn.DecodeAttention)
    for config in (jaxattn.HopperAttention(splits=4), jaxattn.PortableAttention(), jaxattn.DecodeAttention()):
        assert tables.stored_config({"config": table_file.config_fields(config)}, FORWARD, problem, arch) == config


def read(tmp_path, *rows):
    path = tmp_path / "shapes.csv"
    path.write_text("\n".join(["batch,q_len,kv_len,q_heads,kv_heads,head_dim,value_dim,causal,options", *rows]))
    return shapes.read(path, {}).jobs


def test_shape_files_name_the_serving_ops(tmp_path):
    rows = ("2,1,300,4,2,32,32,1,page=16 fp8", "2,1,300,4,1,48,32,1,latent", "2,1,300,4,1,32,32,1,topk=8 sinks")
    found = [(job.op.name, job.problem.page_size, job.problem.key_group) for job in read(tmp_path, *rows)]
    assert found == [("paged_attention", 16, 32), ("paged_attention", 64, 0), ("sparse_attention", 1, 0)]
    for options, message in (("page=x", "page"), ("page=8 bias", "bias cannot go with page"), ("topk=999", "at most")):
        with pytest.raises(ValueError, match=message):
            read(tmp_path, f"2,1,300,4,1,32,32,1,{options}")
