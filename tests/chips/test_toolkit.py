"""The README's example, compiled for an H100 that is not here by XLA, jaxlib's launcher and the installed CUDA toolkit.

`make lowering` installs toolkits that are too old to read Triton's PTX.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from jax._src.lib import cuda_path
from jax.experimental import topologies

ROOT = Path(__file__).parents[2]

# What XLA would ask the driver, as the text of a GpuTargetConfigProto.
H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 12 }
gpu_device_info {
  cuda_compute_capability { major: 9 minor: 0 }
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  l2_cache_size: 52428800
  device_memory_size: 85000000000
  memory_bandwidth: 3350000000000
}
"""


def compile_example():
    """Prints the program that XLA makes of the whole example."""
    source = re.search(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"))[1]

    def example():
        exec(source, names := {})
        return names["out"]

    [device] = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1").devices
    there = jax.NamedSharding(jax.sharding.Mesh([device], ("only",)), jax.P())
    print(jax.jit(example, out_shardings=there).lower().compile().as_text())


@pytest.mark.lowering("cuda")
def test_the_readmes_example_compiles():
    if cuda_path is None and "LOWERING_PLATFORM" not in os.environ:
        pytest.skip("needs CUDA from pip; `make lowering` runs this test")
    tools = Path(cuda_path) / "bin"
    environment = {
        "JAX_PLATFORMS": "cpu",
        "JAXATTN_ARCH": "sm90",
        "PATH": f"{tools}{os.pathsep}{os.environ['PATH']}",  # The launcher looks here first.
        "TF_CPP_MIN_LOG_LEVEL": "0",
        "TF_CPP_VMODULE": "subprocess_compilation=2",
    }
    command = [sys.executable, "-c", f"import {__name__} as this; this.compile_example()"]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "triton_kernel_call" in result.stdout
    assert set(re.findall(r"Using (\S+/ptxas) with version", result.stderr)) == {str(tools / "ptxas")}, result.stderr
