"""The `bench` command of an op that has no suite of its own: its workload's typical calls against their peers."""

import functools
from collections.abc import Callable
from typing import Annotated

import jax
import typer

from jaxattn.lowering.runtime import target
from jaxattn.tools import samples, workloads
from jaxattn.tools.bench import report, sustained
from jaxattn.tools.errors import errors_as_messages
from jaxattn.tools.workloads.workload import Workload


def measure(name: str, call: Workload) -> report.Row:
    """A wrong result is not timed."""
    peer, drawn = call.peer(), call.draw()
    x = jax.jit(call.prepare)(drawn)
    y = jax.jit(peer.operands)(drawn, x)
    ours, theirs = sustained.Loop(call.run, [x]), sustained.Loop(functools.partial(call.step, peer.forward), [y])
    eight_bit = any(leaf.dtype.itemsize == 1 and leaf.dtype != bool for leaf in jax.tree.leaves(x))
    limit = samples.LARGEST_FP8_DIFFERENCE if eight_bit or call.rounds_to_fp8_inside else samples.LARGEST_DIFFERENCE
    if not (error := float(samples.difference(ours(x), theirs(y)))) <= limit:
        raise RuntimeError(f"{name}: the result differs from {peer.name}'s by {error:.3g} of its norm")
    (time, peer_time), flops = sustained.race([(ours, [x]), (theirs, [y])]), call.flops()
    return {
        "name": name,
        "µs": time,
        "TFLOP/s": flops and flops / time / 1e6,
        "GB/s": call.bytes_moved() / time / 1e3,
        "peer": peer.name,
        "peer_µs": peer_time,
        "vs_peer": peer_time / time,
    }


def command(kind: type[Workload]) -> Callable[..., None]:
    def bench(
        only: Annotated[str, typer.Option(help="Run the calls whose name holds this text.")] = "",
        csv: report.CsvOption = None,
    ) -> None:
        with errors_as_messages():
            examples = workloads.named(only, kind)
        rows = report.collect(examples, lambda x: measure(x.name, x.typical if target.local_gpu() else x.small), csv)
        report.show(kind.NAME, rows, ["vs_peer"])

    bench.__doc__ = f"Typical calls of {kind.NAME.replace('-', '_')} against their peer; small ones without a GPU."
    return bench
