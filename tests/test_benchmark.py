import time

import jax
import numpy as np
import pytest

from jaxattn.tools.benchmark import benchmark


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a sleep on the host is no kernel")
def test_it_times_calls_and_not_tracing():
    def slow_to_trace(x):
        time.sleep(0.5)
        return x + 1

    def slow_to_run(x):
        return jax.pure_callback(lambda x: time.sleep(0.1) or x, x, x)

    functions = {"trace": slow_to_trace, "run": slow_to_run}
    trace, run = benchmark(functions, np.ones(4, np.float32), flops=2e12, bytes_moved=3e9, labels={"n": 4}, runs=2)
    assert list(run) == ["name", "device", "n", "ms", "wall_ms", "tflop_per_s", "gb_per_s"]
    assert (trace["name"], trace["n"]) == ("trace", 4) and trace["ms"] < 100 <= run["ms"]
    assert (run["tflop_per_s"], run["gb_per_s"]) == pytest.approx((2e3 / run["ms"], 3e3 / run["ms"]))


def test_one_function_gives_one_record():
    [record] = benchmark(jax.numpy.sin, np.ones(4))
    assert record["name"] == "sin" and record["ms"] > 0 and "tflop_per_s" not in record


@pytest.mark.parametrize(
    ("fn", "x", "options", "message"),
    [
        (3, 1.0, {}, "fn must be a function"),
        (abs, 1.0, {"runs": 0}, "runs must be"),
        (abs, 1.0, {"labels": {"ms": 1}}, "measured column, got ms"),
        (abs, 1.0, {"flops": "many"}, "flops must be"),
        (abs, jax.ShapeDtypeStruct((1,), "float32"), {}, "real arrays"),
    ],
)
def test_bad_arguments_are_named(fn, x, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        benchmark(fn, x, **options)
