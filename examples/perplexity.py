"""SmolLM2's perplexity with its weights in each format, and that of plain JAX on the same weights, dequantised."""

import math
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
import typer
from flax import nnx
from rich.console import Console
from rich.table import Table

from finetune import Files, documents, pack
from llama import Llama
from plain_layers import plain_layers
from pretrained import SMOLLM2, Checkpoint, compute_dtype
from weights import Weights, convert, copy_dequantised

LARGEST_DIFFERENCE = {jnp.float32: 1e-4, jnp.bfloat16: 1e-2}
"""Between the two perplexities, as a share of them."""

_loss = jax.jit(Llama.loss)


def perplexity(model: Llama, tokens: np.ndarray, segment_ids: np.ndarray) -> float:
    """Over every token that follows one of its own document, a row at a time."""
    counts = ((segment_ids[..., :-1] == segment_ids[..., 1:]) & (segment_ids[..., 1:] >= 0)).sum((1, 2))
    return math.exp(np.average([_loss(model, *row) for row in zip(tokens, segment_ids, strict=True)], weights=counts))


def main(
    files: Files = None,
    model: Annotated[str, typer.Option(help="A name on the Hugging Face hub, or a folder.")] = SMOLLM2,
    weights: Annotated[list[Weights] | None, typer.Option(help="Repeatable. Default: every format.")] = None,
    rows: Annotated[int, typer.Option(min=1, help="The most to read, evenly spread over the text.")] = 8,
    length: Annotated[int, typer.Option(min=2, help="Tokens a row.")] = 512,
    kernels: Annotated[bool, typer.Option(help="Run the kernels even on a CPU, which interprets them.")] = False,
) -> None:
    """Measure what each format of weights costs in perplexity."""
    checkpoint, dtype = Checkpoint(model), compute_dtype()
    tokens, segment_ids = pack(documents(checkpoint, files), 1, length)
    chosen = np.linspace(0, len(tokens), min(rows, len(tokens)), endpoint=False, dtype=int)
    text = tokens[chosen], segment_ids[chosen]
    dtypes: dict[str, Any] = {"dtype": dtype, "param_dtype": dtype}
    plain = nnx.eval_shape(lambda: Llama(checkpoint.config, plain_layers(), rngs=nnx.Rngs(0), **dtypes))
    table = Table("weights", "jaxattn", "plain JAX", title=f"Perplexity of {(text[1] >= 0).sum():,} tokens")
    for each in weights or Weights:
        typer.echo(f"Measuring {each}", err=True)
        llama = checkpoint.load(dtype, dtype)
        convert(llama, each)
        copy_dequantised(llama, plain)
        if kernels:
            llama.set_attributes(implementation="triton")
        ours, theirs = perplexity(llama, *text), perplexity(plain, *text)
        if not abs(ours / theirs - 1) < LARGEST_DIFFERENCE[dtype]:
            raise RuntimeError(f"{each}: the perplexity is {ours}, and that of plain JAX {theirs}")
        table.add_row(each, f"{ours:.4f}", f"{theirs:.4f}")
    Console().print(table)


if __name__ == "__main__":
    typer.run(main)
