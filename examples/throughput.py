"""Tokens a second of one model with random weights: on jaxattn, and on cuDNN and `jnp`."""

import functools
import statistics
import time
from collections.abc import Callable
from enum import StrEnum
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import typer
from flax import nnx
from rich.console import Console
from rich.table import Table

import jaxattn
from llama import JAXATTN, Config, Layers, Llama, train_step
from plain_layers import plain_layers

ROUNDS = 5
CALLS = 3
"""In a round."""
DECODE_STEPS = 32
LARGEST_DIFFERENCE = 0.05
"""Between the two models' bfloat16 logits, as a share of their norm."""
LARGEST_FP8_DIFFERENCE = 0.25


class Work(NamedTuple):
    step: Any
    """Compiled. It gives the next state."""
    state: Any
    tokens: int
    logits: jax.Array
    """To compare."""


class Size(StrEnum):
    billion = "1b"
    tiny = "tiny"


SIZES = {
    Size.billion: Config(49152, 2048, 8192, 16, 32, 8, max_position_embeddings=8192),
    Size.tiny: Config(256, 64, 128, 1, 4, 2, max_position_embeddings=128),
}


def tokens_a_second(works: list[Work]) -> list[float]:
    """By the wall clock, over calls back to back. The models take turns, after a round that warms them up."""
    states, speeds = [work.state for work in works], [list[float]() for _ in works]
    for _ in range(1 + ROUNDS):
        for number, work in enumerate(works):
            start = time.perf_counter()
            for _ in range(CALLS):
                states[number] = work.step(states[number])
            jax.block_until_ready(states[number])
            speeds[number].append(CALLS * work.tokens / (time.perf_counter() - start))
    return [statistics.median(each[1:]) for each in speeds]


def random_model(config: Config, layers: Layers, param_dtype: Any, mlp_dtype: Any = None) -> Llama:
    """The same weights whatever the layers."""
    return Llama(config, layers, dtype=jnp.bfloat16, param_dtype=param_dtype, mlp_dtype=mlp_dtype, rngs=nnx.Rngs(0))


def random_tokens(config: Config, batch: int, length: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(0).integers(config.vocab_size, size=(batch, length)), jnp.int32)


def training(config: Config, layers: Layers, batch: int, *, packed: bool = False, fp8: bool = False) -> Work:
    length, optimizer = config.max_position_embeddings, optax.adamw(1e-5)
    model = random_model(config, layers, jnp.float32, jaxattn.fp8_dtype() if fp8 else None)
    tokens, segment_ids = random_tokens(config, batch, length), None
    if packed:  # Eight documents a row, on average.
        segment_ids = jnp.asarray((np.random.default_rng(1).random((batch, length)) < 8 / length).cumsum(1), jnp.int32)
    logits = jax.jit(lambda model, x, ids: model.logits(model(x, segment_ids=ids)[:, -64:]))(model, tokens, segment_ids)
    state = model, optimizer.init(model)
    step = jax.jit(lambda state: train_step(optimizer, state, tokens, segment_ids)[0], donate_argnums=0)
    return Work(step.lower(state).compile(), state, tokens.size, logits)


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


def decoding(config: Config, layers: Layers, batch: int) -> Work:
    length = config.max_position_embeddings
    model, prompts = random_model(config, layers, jnp.bfloat16), random_tokens(config, batch, length + 1)
    model, logits = prefill(model, prompts, length + ((1 + ROUNDS) * CALLS + 2) * DECODE_STEPS)
    state = model, logits.copy()
    return Work(decode.lower(state).compile(), state, batch * DECODE_STEPS, logits)


def compare(name: str, ours: Work, theirs: Work) -> list[str]:
    """A row of the table."""
    difference = float(jnp.linalg.vector_norm(ours.logits - theirs.logits) / jnp.linalg.vector_norm(theirs.logits))
    if not difference < (LARGEST_FP8_DIFFERENCE if "FP8" in name else LARGEST_DIFFERENCE):
        raise RuntimeError(f"{name}: the two models' logits differ by {difference:.3g} of their norm")
    speed, peer_speed = tokens_a_second([ours, theirs])
    sizes = " / ".join(f"{work.step.memory_analysis().temp_size_in_bytes / 2**30:.1f}" for work in (ours, theirs))
    return [f"{speed:,.0f}", f"{peer_speed:,.0f}", f"{speed / peer_speed:.2f}", sizes, f"{difference:.2g}"]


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
    columns = "", "jaxattn", f"{peer} and jnp", "ratio", "temporaries, GiB", "difference"
    table = Table(*columns, title=title, min_width=len(title))
    cases: dict[str, Callable[[Layers], Work]] = {
        "training": lambda layers: training(config, layers, batch),
        "training, FP8": lambda layers: training(config, layers, batch, fp8=layers is JAXATTN),
        "training, packed": lambda layers: training(config, layers, batch, packed=True),
        "decoding": lambda layers: decoding(config, layers, decode_batch),
    }
    for name, make in cases.items():
        typer.echo(f"Measuring {name}", err=True)
        table.add_row(name, *compare(name, make(JAXATTN), make(plain_layers(peer))))
    Console().print(table)


if __name__ == "__main__":
    typer.run(main)
