"""What the two benchmarks share: sizes of models, and timing one against another."""

import statistics
import time
from enum import StrEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from llama import Config

ROUNDS = 5
CALLS = 3
"""In a round."""
LARGEST_DIFFERENCE = 0.05
"""Between the two models' bfloat16 logits, as a share of their norm."""


class Work(NamedTuple):
    step: Any
    """Compiled. It gives the next state."""
    state: Any
    tokens: int
    logits: jax.Array
    """To compare."""
    arguments: tuple[Any, ...] = ()
    """Of `step`, after the state."""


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
                states[number] = work.step(states[number], *work.arguments)
            jax.block_until_ready(states[number])
            speeds[number].append(CALLS * work.tokens / (time.perf_counter() - start))
    return [statistics.median(each[1:]) for each in speeds]


def random_tokens(config: Config, batch: int, length: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(0).integers(config.vocab_size, size=(batch, length)), jnp.int32)


def best_attention() -> Any:
    """Of `jax.nn`, on this device."""
    return "cudnn" if "cuda" in jax.local_devices()[0].client.platform_version.lower() else "xla"


def checked_difference(name: str, ours: Work, theirs: Work, largest: float = LARGEST_DIFFERENCE) -> float:
    difference = float(jnp.linalg.vector_norm(ours.logits - theirs.logits) / jnp.linalg.vector_norm(theirs.logits))
    if not difference < largest:
        raise RuntimeError(f"{name}: the two models' logits differ by {difference:.3g} of their norm")
    return difference
