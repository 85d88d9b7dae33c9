"""JAX's real ROCm plugin, on a HIP runtime that only pretends to have a card: see rocm/hip.c.

XLA compiles and runs each program, and jaxlib's launcher loads and launches our kernels. They compute nothing.
"""

import functools
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import jaxattn
from jaxattn.configs.architectures import architecture
from jaxattn.lowering.runtime import compiler, target
from jaxattn.tools import workloads
from jaxattn.tools.chips import rocm
from tests.sampling import WHOLE

ROOT = Path(__file__).parents[2]

# What the runtime reports of an MI300X, an MI355X and an RX 7900 XTX; and the number that ELF has for the chip.
CARDS = {
    "gfx942": ({"ARCH": "gfx942:sramecc+:xnack-", "UNITS": 304, "CHIPLETS": 8, "WAVE": 64, "LDS": 65536}, 0x4C),
    "gfx950": ({"ARCH": "gfx950:sramecc+:xnack-", "UNITS": 256, "CHIPLETS": 8, "WAVE": 64, "LDS": 163840}, 0x4F),
    "gfx1100": ({"ARCH": "gfx1100", "UNITS": 48, "CHIPLETS": 1, "WAVE": 32, "LDS": 65536}, 0x41),
}

pytestmark = pytest.mark.lowering("rocm")


@pytest.fixture(autouse=True)
def plugin():
    if "LOWERING_PLATFORM" not in os.environ or not (installed := rocm.plugin()):
        pytest.skip("needs jax-rocm7-pjrt and the stand-in runtime; `make lowering` has them for the oldest jax")
    return installed


def set_card(monkeypatch, name, **changes):
    for key, value in (CARDS[name][0] | changes).items():
        monkeypatch.setenv(f"STAND_IN_{key}", str(value))


def call_each_op(name):
    """Prints the launches that should have reached the runtime."""
    with mock.patch("jax._src.hardware_utils.num_available_amd_gpus", return_value=1):  # It reads /sys.
        assert target.local_gpu() == architecture(name)
    examples = workloads.examples()
    calls = [x.small for x in examples]
    if not WHOLE:  # One forward pass of each op
        calls = {type(call): replace(call, grad=False) for call in calls}.values()
    expected = []
    for call in calls:
        run, like = functools.partial(call.run, implementation="triton"), call.like()
        for launch in (record.launch for record in jaxattn.explain(run, like) if record.launch):
            binary = compiler.build(launch)
            expected.append(f"{launch.name} {CARDS[name][1]} {launch.programs} {binary.threads} {binary.shared_memory}")
        jax.block_until_ready(jax.jit(run)(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), like)))
    print(json.dumps(expected))


@pytest.mark.parametrize("name", CARDS)
def test_each_ops_kernels_reach_the_runtime_as_planned(name, tmp_path, monkeypatch):
    set_card(monkeypatch, name, LOG=tmp_path / "launches")
    monkeypatch.setenv("JAX_PLATFORMS", "rocm")
    command = [sys.executable, "-c", f"from {__name__} import *; call_each_op({name!r})"]
    expected = json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)
    ours = {line.split()[0] for line in expected}
    launched = {line for line in (tmp_path / "launches").read_text().splitlines() if line.split()[0] in ours}
    assert len(ours) >= 8 and launched == set(expected)


def test_doctor_compares_our_table_with_the_runtime(monkeypatch):
    set_card(monkeypatch, "gfx950")
    assert not list(rocm.disagreements(architecture("gfx950"), 0))
    set_card(monkeypatch, "gfx950", CHIPLETS=4, WAVE=32, LDS=65536)
    assert [text.partition(" by")[0] for text in rocm.disagreements(architecture("gfx950"), 0)] == [
        "wave_size is 32",
        "shared_memory is 65536",
        "chiplets is 4",
    ]


def test_doctor_names_a_wrong_release(monkeypatch):
    assert not list(rocm.install_faults())
    monkeypatch.setenv("STAND_IN_VERSION", "70253210")
    [fault] = rocm.install_faults()
    assert "needs ROCm 7.14" in fault and fault.endswith("is 7.2")


def test_doctor_names_a_missing_library(plugin, tmp_path, monkeypatch):
    for path in Path(plugin.libraries["librccl.so.1"]).parent.iterdir():
        if path.name != "librccl.so.1":
            (tmp_path / path.name).symlink_to(path)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    [fault] = rocm.install_faults()
    assert fault.endswith("missing: librccl.so.1")


def test_the_readme_names_the_release_that_the_plugin_needs(plugin):
    assert "ROCm {}.{}".format(*plugin.release) in (ROOT / "README.md").read_text(encoding="utf-8")
