"""Tokens a second of one model with random weights: on jaxattn, and on cuDNN and `jnp`."""

import functools
import statistics
import time
from collections.abc import Callable
from enum import StrEnum
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import typer
from flax import nnx
from rich.console import Console
from rich.table import Table

from llama import JAXATTN, Config, Layers, Llama, train_step
from plain_layers import plain_layers

RUNS = 9
DECODE_STEPS = 32
LARGEST_DIFFERENCE = 0.05
"""Between the two models' bfloat16 logits, as a share of their norm."""

type Result = tuple[float, jax.Array]
"""Tokens a second, and logits to compare."""


class Size(StrEnum):
    billion = "1b"
    tiny = "tiny"


SIZES = {
    Size.billion: Config(49152, 2048, 8192, 16, 32, 8, max_position_embeddings=8192),
    Size.tiny: Config(256, 64, 128, 1, 4, 2, max_position_embeddings=128),
}


def median_seconds(step: Callable[[Any], Any], state: Any) -> float:
    """Wall time, so the host's share counts. The first call compiles, and is left out."""
    times = []
    for _ in range(RUNS + 1):
        start = time.perf_counter()
        state = jax.block_until_ready(step(state))
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def random_model(config: Config, layers: Layers, param_dtype: Any) -> Llama:
    """The same weights whatever the layers."""
    return Llama(config, layers, dtype=jnp.bfloat16, param_dtype=param_dtype, rngs=nnx.Rngs(0))


def random_tokens(config: Config, batch: int, length: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(0).integers(config.vocab_size, size=(batch, length)), jnp.int32)


def training(config: Config, layers: Layers, batch: int, packed: bool) -> Result:
    length = config.max_position_embeddings
    model, tokens, segment_ids = random_model(config, layers, jnp.float32), random_tokens(config, batch, length), None
    if packed:  # Eight documents a row, on average.
        segment_ids = jnp.asarray((np.random.default_rng(1).random((batch, length)) < 8 / length).cumsum(1), jnp.int32)
    logits = jax.jit(lambda model, x, ids: model.logits(model(x, segment_ids=ids)[:, -64:]))(model, tokens, segment_ids)
    optimizer = optax.adamw(1e-5)
    seconds = median_seconds(lambda x: train_step(optimizer, x, tokens, segment_ids)[0], (model, optimizer.init(model)))
    return tokens.size / seconds, logits


@functools.partial(jax.jit, static_argnums=2)
def prefill(model: Llama, prompts: jax.Array, max_length: int) -> tuple[Llama, jax.Array]:
    """All but the last token at once, and then that one, so that the logits come from the cache."""
    model.init_cache(len(prompts), max_length)
    model.extend(prompts[:, :-1])
    return model, model.extend(prompts[:, -1:])


@functools.partial(jax.jit, donate_argnums=0)
def decode(state: tuple[Llama, jax.Array]) -> tuple[Llama, jax.Array]:
    def step(_: jax.Array, state: tuple[Llama, jax.Array]) -> tuple[Llama, jax.Array]:
        model, logits = state
        return model, model.extend(logits.argmax(-1)[:, None])

    return jax.lax.fori_loop(0, DECODE_STEPS, step, state)


def decoding(config: Config, layers: Layers, batch: int) -> Result:
    length = config.max_position_embeddings
    model, prompts = random_model(config, layers, jnp.bfloat16), random_tokens(config, batch, length + 1)
    model, logits = prefill(model, prompts, length + (RUNS + 3) * DECODE_STEPS)
    return batch * DECODE_STEPS / median_seconds(decode, (model, logits.copy())), logits


def main(
    size: Annotated[Size | None, typer.Option(help="Default: 1b on a GPU, else tiny.")] = None,
    batch: Annotated[int, typer.Option(min=1, help="Rows of a training step.")] = 1,
    decode_batch: Annotated[int, typer.Option(min=1, help="Sequences that decode together.")] = 8,
) -> None:
    """Measure training and decoding, against the same model on jax.nn attention (cuDNN on CUDA) and jnp."""
    device = jax.local_devices()[0]
    config = SIZES[size or (Size.billion if device.platform == "gpu" else Size.tiny)]
    peer: Any = "cudnn" if "cuda" in device.client.platform_version.lower() else "xla"
    count = sum(x.size for x in jax.tree.leaves(nnx.eval_shape(lambda: random_model(config, JAXATTN, jnp.float32))))
    title = f"Tokens a second on {device.device_kind}: {count:,} parameters, context {config.max_position_embeddings}"
    table = Table("", "jaxattn", f"{peer} and jnp", "ratio", "difference", title=title, min_width=len(title))
    cases: dict[str, Callable[[Layers], Result]] = {
        "training": lambda layers: training(config, layers, batch, packed=False),
        "training, packed": lambda layers: training(config, layers, batch, packed=True),
        "decoding": lambda layers: decoding(config, layers, decode_batch),
    }
    for name, run in cases.items():
        typer.echo(f"Measuring {name}", err=True)
        (ours, got), (theirs, expected) = run(JAXATTN), run(plain_layers(peer))
        difference = float(jnp.linalg.vector_norm(got - expected) / jnp.linalg.vector_norm(expected))
        if not difference < LARGEST_DIFFERENCE:
            raise RuntimeError(f"{name}: the two models' logits differ by {difference:.3g} of their norm")
        table.add_row(name, f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.2f}", f"{difference:.2g}")
    Console().print(table)


if __name__ == "__main__":
    typer.run(main)
