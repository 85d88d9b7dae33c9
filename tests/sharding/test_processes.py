"""Two real processes, joined on loopback. Each runs this file."""

import functools
import os
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxattn
from tests.accuracy import assert_same
from tests.sharding.meshes import mesh, normal, put, with_gradients


@pytest.mark.slow
def test_two_processes(tmp_path):
    """Each has tuned tables of its own, as on two hosts. That must not make their programs differ."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # A proxy would otherwise be asked for the loopback address too.
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "no_grpc_proxy": "127.0.0.1"}
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", __name__, str(port), str(rank)],
            env=os.environ | settings | {"JAXATTN_CONFIG_DIR": str(tmp_path / str(rank))},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        outputs = [worker.communicate(timeout=120)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert all("equal on 2 of 4 devices" in output for output in outputs), "\n".join(outputs)


def work(port, rank):
    jax.config.update("jax_disable_most_optimizations", True)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    on, arrays = mesh("auto", (1, 4)), (normal(1, 32, 4, 16), normal(1, 32, 2, 16), normal(1, 32, 2, 16))
    attend = functools.partial(jaxattn.flash_attention, window=(8, 0))
    expected = jax.jit(with_gradients(attend))(*arrays)
    tokens = jax.P(None, "y")
    ring = functools.partial(jaxattn.ring_attention, axis_name="y", window=(8, 0))
    for function, specs in [
        (functools.partial(attend, implementation="triton"), (jax.P(None, None, "y"), jax.P(), jax.P())),
        (jax.shard_map(ring, mesh=on, in_specs=tokens, out_specs=tokens), (tokens,) * 3),
    ]:
        got = jax.jit(with_gradients(function))(*put(arrays, specs, on))
        for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
            shards = x.addressable_shards
            assert_same(np.stack([s.data for s in shards]), np.stack([np.asarray(y)[s.index] for s in shards]))
    print(f"equal on {jax.local_device_count()} of {jax.device_count()} devices")


if __name__ == "__main__":
    work(*map(int, sys.argv[1:]))
