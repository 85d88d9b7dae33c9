"""Programs compiled for an H100 that is not here by XLA, jaxlib's launcher and the installed CUDA toolkit.

`make lowering` installs toolkits that are too old to read Triton's PTX.
"""

import collections
import functools
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax._src.lib import cuda_path
from jax.experimental import topologies

import jaxattn
from jaxattn.tools.workloads.rope_append import RopeAppend

ROOT = Path(__file__).parents[2]

# What XLA would ask the driver, as the text of a GpuTargetConfigProto.
H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 12 }
runtime_version { major: 13 }
gpu_device_info {
  cuda_compute_capability { major: 9 minor: 0 }
  driver_version: "13.0.0"
  runtime_version: "13.0.0"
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

    print(jax.jit(example, out_shardings=on_an_h100()).lower().compile().as_text())


def compile_writes():
    """Prints a program that writes to each of a stack of small caches, and again and again to a large one."""

    def writes(large, stack, x, slots):
        def step(large, layer):
            return jaxattn.write_pages(large, layer[1], slots), jaxattn.write_pages(*layer, slots)

        return jax.lax.scan(step, large, (stack, x))

    shapes = [((*pages, 16, 2, 64), jnp.bfloat16) for pages in ((4096,), (3, 5))]
    shapes += [((3, 8, 2, 64), jnp.bfloat16), ((8,), jnp.int32)]
    like = [jax.ShapeDtypeStruct(*each, sharding=on_an_h100()) for each in shapes]
    print(jax.jit(writes, donate_argnums=0).lower(*like).compile().as_text())


def compile_decoding():
    """Prints what XLA launches for a loop that turns, caches and attends to a token in each of three layers."""
    call = RopeAppend(2, 1, 4, 2, 64, 4, 8)

    def layer(x):
        q, (keys, _), (values, _), lengths = call.forward(x)
        out = jaxattn.paged_attention(q, keys, values, x["table"], lengths)
        return x | {"keys": keys, "values": values, "lengths": lengths}, out

    def decode(layers):
        return jax.lax.fori_loop(0, 9, lambda _, y: [layer(x) for x, _ in y], layers)

    like = [(call.like(), jax.eval_shape(layer, call.like())[1])] * 3
    like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on_an_h100()), like)
    with tempfile.TemporaryDirectory() as folder:
        jax.jit(decode, donate_argnums=0).lower(like).compile({"xla_dump_to": folder})
        print(next(Path(folder).glob("*thunk_sequence_after_thunk_passes.txt")).read_text())


@functools.cache
def on_an_h100():
    [device] = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1").devices
    return jax.NamedSharding(jax.sharding.Mesh([device], ("only",)), jax.P())


def output_of(function):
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
    command = [sys.executable, "-c", f"import {__name__} as this; this.{function.__name__}()"]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.lowering("cuda")
def test_an_update_in_place_stays_out_of_xlas_slice_fusions():
    """Inside one, the result would not be the operand's buffer."""
    program = output_of(compile_writes).stdout
    in_place = [text for text in program.split("\n\n") if "output_to_operand_aliasing" in text]
    assert in_place and not any(text.lstrip().startswith("%dynamic-slice-fusion") for text in in_place)
    assert not re.search(r"\[4096,16,2,64\]\S* copy", program)


@pytest.mark.lowering("cuda")
def test_a_decoding_step_is_one_cuda_graph_with_nothing_between_our_kernels():
    body = output_of(compile_decoding).stdout.partition("body:")[2]
    thunks = collections.Counter(re.findall(r"^ {4,}\d+: (k\w+)", body, re.MULTILINE))
    assert thunks == {"kCommandBuffer": 1, "kCustomCall": 6, "kCustomKernel": 1}, body  # The last counts the steps.


@pytest.mark.lowering("cuda")
def test_the_readmes_example_compiles():
    result, tools = output_of(compile_example), Path(cuda_path) / "bin"
    assert "triton_kernel_call" in result.stdout
    assert set(re.findall(r"Using (\S+/ptxas) with version", result.stderr)) == {str(tools / "ptxas")}, result.stderr
