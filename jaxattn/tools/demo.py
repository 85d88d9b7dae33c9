"""`jaxattn demo`: trains a small character-level transformer."""

import functools
import pydoc_data.topics
import time
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
import typer
from rich.console import Console

from jaxattn.lowering.runtime import target
from jaxattn.ops.attention.dense import flash_attention
from jaxattn.tools.explain import explain

type Parameters = dict[str, Any]

HEADS, HEAD_DIM, LAYERS = 2, 64, 2
WIDTH = HEADS * HEAD_DIM
LEARNING_RATE = 3e-3


def demo(steps: Annotated[int, typer.Option(min=1, help="Training steps.")] = 100) -> None:
    """Train a small causal transformer on Python's own reference manual, on whatever device is here."""
    text = np.frombuffer("".join(pydoc_data.topics.topics.values()).encode("ascii", "ignore"), np.uint8)
    batch, length = (32, 512) if target.local_gpu() else (4, 128)
    random = np.random.default_rng(0)

    def sample() -> np.ndarray:
        return text[random.integers(0, text.size - length - 1, (batch, 1)) + np.arange(length + 1)].astype(np.int32)

    console = Console(highlight=False)
    console.print(f"{jax.local_devices()[0].device_kind}: {batch} sequences of {length} characters a step")
    parameters = _initial(random, length)
    for record in dict.fromkeys(explain(jax.grad(_loss), parameters, sample())):
        console.print(f"{record.op}: [bold]{record.kernel}[/bold] ({record.reason})")

    state = parameters, *(jax.tree.map(np.zeros_like, parameters) for _ in range(2))
    start = time.perf_counter()
    for number in range(1, steps + 1):
        state, loss = _train(state, sample(), number)
        if number in (1, steps) or number % max(1, steps // 10) == 0:
            console.print(f"step {number:4}  loss {loss:.3f}  ({time.perf_counter() - start:.1f} s)")

    error, largest = _error(state[0], sample())
    console.print(f"Largest error against plain float32 attention: {error:.2g}, in outputs up to {largest:.2g}")


def _initial(random: np.random.Generator, length: int) -> Parameters:
    def matrix(rows: int, columns: int, gain: float = 1.0) -> np.ndarray:
        return random.normal(0, gain * rows**-0.5, (rows, columns)).astype(np.float32)

    def layer() -> Parameters:
        attention = {"qkv": matrix(WIDTH, 3 * WIDTH), "out": matrix(WIDTH, WIDTH, 0.5)}
        return attention | {"up": matrix(WIDTH, 4 * WIDTH), "down": matrix(4 * WIDTH, WIDTH, 0.5)}

    embeddings = {"characters": matrix(128, WIDTH, 8), "positions": matrix(length, WIDTH)}
    return embeddings | {"layers": [layer() for _ in range(LAYERS)], "head": matrix(WIDTH, 128, 0.1)}


def _embed(parameters: Parameters, characters: jax.Array) -> jax.Array:
    return parameters["characters"][characters[:, :-1]] + parameters["positions"]


def _qkv(layer: Parameters, x: jax.Array) -> tuple[jax.Array, ...]:
    qkv = (jax.nn.standardize(x) @ layer["qkv"]).astype(jnp.bfloat16)
    return jnp.unstack(qkv.reshape(*x.shape[:2], 3, HEADS, HEAD_DIM), axis=2)


def _loss(parameters: Parameters, characters: jax.Array) -> jax.Array:
    x = _embed(parameters, characters)
    for layer in parameters["layers"]:
        x += flash_attention(*_qkv(layer, x), causal=True).reshape(x.shape) @ layer["out"]
        x += jax.nn.gelu(jax.nn.standardize(x) @ layer["up"]) @ layer["down"]
    logs = jax.nn.log_softmax(jax.nn.standardize(x) @ parameters["head"])
    return -jnp.take_along_axis(logs, characters[:, 1:, None], -1).mean()


@functools.partial(jax.jit, donate_argnums=0)
def _train(state: Any, characters: jax.Array, number: int) -> tuple[Any, jax.Array]:
    """One step of Adam."""
    parameters, mean, square = state
    loss, gradients = jax.value_and_grad(_loss)(parameters, characters)
    mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mean, gradients)
    square = jax.tree.map(lambda s, g: 0.99 * s + 0.01 * g * g, square, gradients)
    rate = LEARNING_RATE * jnp.sqrt(1 - 0.99**number) / (1 - 0.9**number)
    parameters = jax.tree.map(lambda p, m, s: p - rate * m / (jnp.sqrt(s) + 1e-8), parameters, mean, square)
    return (parameters, mean, square), loss


@jax.jit
def _error(parameters: Parameters, characters: jax.Array) -> tuple[jax.Array, jax.Array]:
    """In the trained first layer."""
    q, k, v = _qkv(parameters["layers"][0], _embed(parameters, characters))
    with jax.default_matmul_precision("highest"):
        plain = jax.nn.dot_product_attention(
            q.astype("float32"), k.astype("float32"), v.astype("float32"), is_causal=True
        )
    return jnp.abs(flash_attention(q, k, v, causal=True) - plain).max(), jnp.abs(plain).max()
