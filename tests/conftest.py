import atexit
import collections
import gc
import importlib.util
import os
import tempfile

# Before JAX starts: tests share a GPU between processes, and meshes need several CPU devices.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
# Python's stack would go into every operation, and through each of XLA's passes.
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
# XLA would try to tile each CPU kernel first, which is a fifth of its compile time.
# On a GPU it would time candidates for each product, which takes minutes when a dozen processes share the card.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_extra_options=xla_cpu_disable_tiled_emitter"
    " --xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false",
)
# Before NumPy starts: on the interpreter's small products, BLAS threads spend their time waiting for each other.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import hypothesis
import jax
import pytest

from tests import sampling

# The tuned tables of whoever runs the tests must not change them.
NO_TABLES = tempfile.TemporaryDirectory()
os.environ["JAXATTN_CONFIG_DIR"] = NO_TABLES.name

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

if jax.default_backend() == "cpu":  # These programs run once, so compiling them is most of the suite's time.
    jax.config.update("jax_disable_most_optimizations", True)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # For the processes that tests start
    gc.set_threshold(50_000)  # JAX keeps a great many small objects, which the collector would walk again and again.

PLUGINS = {"cuda": ("jax_cuda13_plugin", "jax_cuda12_plugin"), "rocm": ("jax_rocm7_plugin",)}


@pytest.hookimpl(tryfirst=True)  # Before xdist reads the groups
def pytest_collection_modifyitems(items):
    for item in items:  # One worker runs all the tests of a named case, and so works out its reference once.
        if item.get_closest_marker("shares_references"):
            item.add_marker(pytest.mark.xdist_group(f"{item.module.__name__}.{item.callspec.params['name']}"))
    # `scripts/check-lowering` names a platform, and gets only that one's tests.
    if platform := os.environ.get("LOWERING_PLATFORM"):
        marked = [item for item in items if item.get_closest_marker("lowering")]
        drawn = marked if sampling.WHOLE else one_case_of_each(marked)
        items[:] = [item for item in drawn if any(mark.args == (platform,) for mark in item.iter_markers("lowering"))]


def one_case_of_each(items):
    cases = collections.defaultdict(list)
    for item in items:
        cases[item.function].append(item)
    return [sampling.sample(each, 1, lambda item: item.nodeid)[0] for each in cases.values()]


def pytest_sessionfinish(session):
    if hasattr(session.config, "workerinput"):  # Collecting at exit takes so long that xdist interrupts its workers.
        atexit.register(os._exit, 0)


def pytest_terminal_summary(terminalreporter):
    if "LOWERING_PLATFORM" in os.environ and not sampling.WHOLE:
        terminalreporter.line(f"This was a sample. To repeat it: make lowering SEED={sampling.seed()}")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")
    for marker in item.iter_markers("lowering"):
        plugins = PLUGINS[marker.args[0]]
        if "LOWERING_PLATFORM" not in os.environ and not any(map(importlib.util.find_spec, plugins)):
            pytest.skip(f"needs {plugins[0]}; `make lowering` runs this test")
