"""What every workload must give the tools."""

import csv
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from jaxattn.tools import workloads
from jaxattn.tools.bench import generic
from jaxattn.tools.cli import app
from jaxattn.tools.workloads.attention import Attention
from jaxattn.tools.workloads.gemm import Gemm
from jaxattn.tools.workloads.paged_attention import Paged
from jaxattn.tools.workloads.workload import Peer, Workload

OWN_PEERS = [x for x in workloads.named(None) if type(x.small).peer is not Workload.peer and not x.small.grad]


@pytest.mark.parametrize("kind", workloads.kinds(), ids=lambda kind: kind.NAME)
def test_its_columns_lead_to_it(kind):
    assert kind in workloads.for_columns([*kind.NEEDED, *kind.OPTIONAL])


@pytest.mark.parametrize("example", OWN_PEERS, ids=lambda example: example.name)
def test_a_peer_gives_our_result(example):
    assert generic.measure(example.name, example.small)["vs_peer"] > 0  # It raises otherwise.


def test_a_wrong_result_is_not_timed(monkeypatch):
    monkeypatch.setattr(Gemm, "peer", lambda _: Peer("a guess", lambda x: 1.1 * x["a"] @ x["b"]))
    with pytest.raises(RuntimeError, match="differs from a guess's"):
        generic.measure("gemm", Gemm(4, 8, 16))


def test_an_op_with_no_suite_has_a_bench_command(tmp_path):
    result = CliRunner().invoke(app, ["bench", "write-pages", "--only", "fp8", "--csv", str(tmp_path / "rows.csv")])
    assert result.exit_code == 0 and "vs peer: geomean" in result.output, result.output
    [row] = csv.DictReader((tmp_path / "rows.csv").read_text(encoding="utf-8").splitlines())
    assert float(row["vs_peer"]) == pytest.approx(float(row["peer_µs"]) / float(row["µs"])) and float(row["GB/s"]) > 0


def test_flops_and_bytes():
    product, prefill = Gemm(2, 3, 4), Attention(2, 10, 10, 4, 2, 8, 8)
    assert (product.flops(), product.bytes_moved()) == (48, 2 * (8 + 12 + 6))
    assert prefill.flops() == 2 * replace(prefill, causal=True).flops() == 2 * 4 * 100 * 4 * 8
    assert replace(prefill, grad=True).flops() == 3.5 * prefill.flops()
    latent = Paged(2, 1, 100, 4, 1, 24, 16, latent=True)
    assert (latent.flops(), latent.bytes_moved()) == (2 * 200 * 4 * 40, 2 * (200 * 24 + 8 * 40))
