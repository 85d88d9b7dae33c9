"""`benchmark`."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

from jaxattn.ops.arguments import static_number
from jaxattn.tools.bench.timing import RUNS, device_name, measure

_MEASURED = ("name", "device", "ms", "wall_ms", "tflop_per_s", "gb_per_s")


def benchmark(
    fn: Callable[..., Any] | Mapping[str, Callable[..., Any]],
    *args: Any,
    flops: float | None = None,
    bytes_moved: float | None = None,
    labels: Mapping[str, Any] | None = None,
    runs: int = RUNS,
) -> list[dict[str, Any]]:
    """Jits `fn`, and times it on `args`. Compiling is not timed, and every call reuses the same inputs.

    Args:
        fn: A function, or a dict of them by name.
        args: Arrays, or pytrees of them. NumPy arrays are copied to the device first.
        flops: Of one call. It gives the column `tflop_per_s`.
        bytes_moved: By one call. It gives the column `gb_per_s`.
        labels: More columns, such as the sizes of a sweep.
        runs: How many calls to time.

    Returns:
        A dict for each function, as `pandas.DataFrame` reads them: `name`, `device`, the labels, `ms` and `wall_ms`.
        `wall_ms` is the mean by the host's clock. On CUDA `ms` is the median of the summed times of a call's kernels,
        and elsewhere it is `wall_ms`.
    """
    functions = fn if isinstance(fn, Mapping) else {getattr(fn, "__name__", type(fn).__name__): fn}
    if not all(map(callable, functions.values())):
        raise TypeError(f"fn must be a function or a dict of functions, got {type(fn).__name__}")
    if type(runs) is not int or runs < 1:
        raise ValueError(f"runs must be a positive integer, got {runs!r}")
    if taken := [name for name in labels or {} if name in _MEASURED]:
        raise ValueError(f"labels must not reuse the name of a measured column, got {', '.join(taken)}")
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(args)):
        raise TypeError("args must be real arrays, since the function is run, got a ShapeDtypeStruct")
    work = {
        column: static_number(name, amount) / unit
        for column, name, amount, unit in (
            ("tflop_per_s", "flops", flops, 1e9),
            ("gb_per_s", "bytes_moved", bytes_moved, 1e6),
        )
        if amount is not None
    }
    arrays, records = jax.block_until_ready(jax.device_put(args)), []
    for name, function in functions.items():
        timing = measure(jax.jit(function), arrays, runs=runs)
        record = {"name": name, "device": device_name(), **(labels or {}), "ms": timing.time, "wall_ms": timing.wall}
        records.append(record | {column: amount / timing.time for column, amount in work.items()})
    return records
