"""The portable kernels' order of work: chiplets, paired tiles, the reversed walk, and Radeon's one loop."""

import jax
import numpy as np
import pytest

from jaxattn import PortableAttention, PortableAttentionGrad, explain
from jaxattn.kernels.attention.description import Visibility
from jaxattn.kernels.attention.records import Tiling
from jaxattn.lowering.attention import visits
from jaxattn.lowering.attention.operands import AttentionOperands, Cache, DenseKV
from jaxattn.lowering.runtime import target
from tests.attention.cases import case, check, ints, normal, program

SWITCHES = {"chiplets": 8, "paired": True, "reverse": True}


def configs(splits=1):
    return (
        PortableAttention(32, 32, splits=splits, **SWITCHES),
        PortableAttentionGrad(32, 32, 4, 1, 32, 32, splits=splits, **SWITCHES),
    )


@pytest.mark.parametrize(
    ("call", "splits"),
    [
        # Five query tiles and six key tiles; 9 programs, which 8 chiplets do not divide.
        (case(1, 150, 170, heads=(3, 1), dims=(16, 16), causal=True, window=(100, 0)), 1),
        (case(1, 150, heads=(2, 1), dims=(16, 16), cu_seqlens=(ints(0, 100, 101, 140),) * 2, causal=True), 1),
        (case(2, 70, heads=(2, 2), dims=(16, 16), mask=normal(2, 2, 70, 70) > -1, causal=True, sinks=normal(2)), 2),
    ],
    ids=["window", "packed", "masked-split"],
)
def test_every_tile_is_still_computed_once(call, splits):
    check(call, config=configs(splits))


def test_radeons_kernels():
    """They have one loop, reload their own rows in parts, and round their weights with integer instructions."""
    call = case(1, 70, heads=(1, 1), dims=(152, 80), causal=True)
    run, arguments = program(call)
    walking = [x for x in explain(run, *arguments, arch="gfx1100") if x.kernel != "attention_statistics"]
    assert len(walking) == 4 and all(record.config.reload for record in walking)
    with target.assume("gfx1100"):
        check(call, implementation="portable")


def test_paired_tiles_take_half_the_programs():
    run, arguments = program(case(1, 150, 170, heads=(4, 2), causal=True), config=configs())
    programs = {record.kernel: record.programs for record in explain(run, *arguments, arch="gfx942")}
    assert (programs["attention_forward"], programs["attention_dq"], programs["attention_dkdv"]) == (12, 12, 6)


def test_packed_tiles_are_paired_by_their_work():
    """Causal sequences of four tiles and of two."""
    rows, x = np.arange(96, dtype=np.int32), jax.ShapeDtypeStruct((96, 1, 16), "bfloat16")
    operands = AttentionOperands(
        x, DenseKV(Cache(x), Cache(x)), Visibility(first_key=np.where(rows < 64, 0, 64), last_key=rows)
    )
    listed = np.asarray(
        visits.visit_list(*visits.classify(operands, 16, 16), Tiling(16, 16, False, False, paired=True))
    )[0]
    assert listed[:, 1].tolist() == [1, 2, 3, 4, 1, 2] and listed[:, -1].tolist() == [0, 4, 1, 5, 2, 3]
