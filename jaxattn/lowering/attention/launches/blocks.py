"""The launch that finds exactly which blocks `mask_fn` hides, and which it shows whole."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.tiles import cdiv
from jaxattn.kernels.attention.description import ScoreChanges, Visibility
from jaxattn.kernels.attention.portable.blocks import EDGE, HIDDEN, SHARE, WHOLE, attention_blocks
from jaxattn.kernels.attention.records import Params, Tiling
from jaxattn.lowering.runtime.launch import launch
from jaxattn.lowering.runtime.records import Output


def settle(
    some: jax.Array,
    whole: jax.Array,
    params: Params,
    batch: tuple[int, ...],
    block_q: int,
    block_k: int,
    arch: Architecture,
) -> tuple[jax.Array, jax.Array]:
    """Makes exact which blocks have `some` visible pair, and which are `whole`. Axes of size 1 stay so.

    The launch takes only what the mask depends on, so XLA merges those of layers that share it.
    """
    guesses = jnp.where(some, jnp.where(whole, WHOLE.value, EDGE.value), HIDDEN.value).astype(jnp.uint8)
    examples = np.arange(math.prod(batch), dtype=np.int32).reshape(batch)[tuple(map(slice, guesses.shape[:-3]))]
    mask = Visibility(mask_fn=params.visibility.mask_fn)
    [kinds] = launch(
        attention_blocks,
        cdiv(guesses.size, SHARE.value),
        arch,
        {"num_warps": 4},
        params=Params(params.q_size, params.kv_size, mask, ScoreChanges(scale=1.0), None),
        examples=np.ravel(examples),
        heads=guesses.shape[-3],
        total=guesses.size,
        guesses=guesses,
        kinds=Output(guesses.shape, jnp.uint8),
        tiling=Tiling(block_q, block_k, key_major=False, never_empty=False),
    )
    return kinds != HIDDEN.value, kinds == WHOLE.value
