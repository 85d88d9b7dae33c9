"""Tokens a second of one model with random weights: on jaxattn, and on cuDNN and `jnp`."""

from collections.abc import Callable
from typing import Annotated, Any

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
from measuring import (
    LARGEST_DIFFERENCE,
    SIZES,
    Size,
    Work,
    best_attention,
    checked_difference,
    random_tokens,
    tokens_a_second,
)
from plain_layers import plain_layers
from serving import decoding

LARGEST_FP8_DIFFERENCE = 0.25


def random_model(config: Config, layers: Layers, param_dtype: Any, mlp_dtype: Any = None) -> Llama:
    """The same weights whatever the layers."""
    return Llama(config, layers, dtype=jnp.bfloat16, param_dtype=param_dtype, mlp_dtype=mlp_dtype, rngs=nnx.Rngs(0))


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


def compare(name: str, ours: Work, theirs: Work) -> list[str]:
    """A row of the table."""
    difference = checked_difference(name, ours, theirs, LARGEST_FP8_DIFFERENCE if "FP8" in name else LARGEST_DIFFERENCE)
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
    peer = best_attention()
    count = sum(x.size for x in jax.tree.leaves(nnx.eval_shape(lambda: random_model(config, JAXATTN, jnp.float32))))
    title = f"Tokens a second on {device.device_kind}: {count:,} parameters, context {config.max_position_embeddings}"
    columns = "", "jaxattn", f"{peer} and jnp", "ratio", "temporaries, GiB", "difference"
    table = Table(*columns, title=title, min_width=len(title))
    cases: dict[str, Callable[[Layers], Work]] = {
        "training": lambda layers: training(config, layers, batch),
        "training, FP8": lambda layers: training(config, layers, batch, fp8=layers is JAXATTN),
        "training, packed": lambda layers: training(config, layers, batch, packed=True),
        "decoding": lambda layers: decoding(config, layers, decode_batch, config.max_position_embeddings),
    }
    for name, make in cases.items():
        typer.echo(f"Measuring {name}", err=True)
        table.add_row(name, *compare(name, make(JAXATTN), make(plain_layers(peer))))
    Console().print(table)


if __name__ == "__main__":
    typer.run(main)
