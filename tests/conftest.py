import importlib.util
import os

# Before JAX starts: tests share a GPU between processes, and `shard_map` needs several CPU devices.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")

import hypothesis
import jax
import pytest

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

if jax.default_backend() == "cpu":  # These programs run once, so compiling them is most of the suite's time.
    jax.config.update("jax_disable_most_optimizations", True)

PLUGINS = {"cuda": "jax_cuda13_plugin", "rocm": "jax_rocm7_plugin"}


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")
    for marker in item.iter_markers("lowering"):
        plugin = PLUGINS[marker.args[0]]
        if not importlib.util.find_spec(plugin):
            if os.environ.get("LOWERING_PLATFORM") == marker.args[0]:
                pytest.fail(f"{plugin} is not installed")
            pytest.skip(f"needs {plugin}; `make lowering` runs this test")
