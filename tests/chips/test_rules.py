"""What the rules choose on AMD's chips."""

import warnings

import pytest

from jaxattn.configs.architectures import architecture
from jaxattn.configs.attention.problem import AttentionProblem
from jaxattn.configs.gemm.problem import GemmProblem
from jaxattn.lowering.attention import families
from jaxattn.lowering.gemm.primitive import REGISTRY


def forward(batch, heads, size, dim=128, arch="gfx942", units=None, **fields):
    problem = AttentionProblem(batch, size, size, heads, heads, dim, dim, 2, **fields)
    return families.FORWARD.select(problem, architecture(arch, units)).config


@pytest.mark.parametrize("arch", ["gfx90a", "gfx942", "gfx950", "gfx1250", "gfx1100", "gfx1201"])
def test_tiles_shrink_and_then_keys_split_as_work_runs_short(arch):
    plenty, scarce = forward(8, 32, 4096, arch=arch), forward(1, 1, 2048, arch=arch)
    assert plenty.block_q > scarce.block_q and plenty.splits == 1 < scarce.splits


def test_the_same_shape_fills_a_smaller_card():
    assert [forward(1, 8, 2048, units=units).splits for units in (304, 80)] == [2, 1]
    assert [forward(1, 16, 2048, 64, units=units).block_q for units in (304, 80)] == [64, 128]


@pytest.mark.parametrize(("units", "chiplets"), [(304, 8), (228, 6), (80, 4), (38, 1)])
def test_chiplets_follow_the_units(units, chiplets):
    product = REGISTRY.select(GemmProblem(4096, 4096, 4096, "bfloat16"), architecture("gfx942", units)).config
    assert forward(8, 24, 4096, units=units).chiplets == product.chiplets == chiplets


def test_tiles_are_paired_where_their_work_differs_and_there_are_enough():
    assert forward(2, 32, 4096, upper=0).paired and forward(1, 32, 8192, irregular=True).paired
    for config in (forward(2, 32, 4096), forward(2, 32, 4096, lower=-255, upper=0), forward(1, 8, 1024, upper=0)):
        assert not config.paired


def test_examples_of_unknown_lengths_are_not_tied_to_chiplets():
    assert forward(8, 16, 4096, irregular=True).chiplets == 1 < forward(1, 16, 4096, irregular=True).chiplets


@pytest.mark.parametrize(("name", "family"), [("gfx9ff", "Instinct"), ("gfx1299", "Radeon")])
def test_an_unlisted_chip_gets_safe_rules_and_one_warning(name, family):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        configs = [forward(8, 32, 4096, arch=name) for _ in range(2)]
    assert configs[0] is not None and len(caught) == 1 and f"safe ones for {family}" in str(caught[0].message)
