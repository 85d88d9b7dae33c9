"""Fine-tunes SmolLM2 on documents that are packed end to end, each of which sees only itself."""

import itertools
import pydoc_data.topics
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import charset_normalizer
import jax.numpy as jnp
import numpy as np
import optax
import typer

import jaxattn
from llama import train_step
from pretrained import SMOLLM2, Checkpoint, compute_dtype

Files = Annotated[
    list[Path] | None,
    typer.Argument(exists=True, dir_okay=False, help="Text files, a document each. Default: Python's manual."),
]


def pack(texts: Iterable[list[int]], batch: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Tokens and segment ids, `[batches, batch, length]`. A document may span rows. Padding has id -1."""
    pairs = np.concatenate([[document, [number] * len(document)] for number, document in enumerate(texts)], 1)
    padded = np.pad(pairs, [(0, 0), (0, -pairs.shape[1] % (batch * length))], constant_values=-1)
    tokens, segment_ids = padded.astype(np.int32).reshape(2, -1, batch, length)
    return tokens.clip(0), segment_ids


def read(path: Path) -> str:
    text = charset_normalizer.from_path(path).best()
    if text is None or not str(text).strip():
        raise typer.BadParameter(f"{path} holds no text")
    return str(text).replace("\r\n", "\n")


def documents(checkpoint: Checkpoint, files: list[Path] | None) -> list[list[int]]:
    texts = [read(path) for path in files] if files else pydoc_data.topics.topics.values()
    return [[*checkpoint.encode(text), checkpoint.end_token] for text in texts]


def main(
    files: Files = None,
    model: Annotated[str, typer.Option(help="A name on the Hugging Face hub, or a folder.")] = SMOLLM2,
    steps: Annotated[int, typer.Option(min=1)] = 10,
    batch: Annotated[int, typer.Option(min=1, help="Rows a step.")] = 1,
    length: Annotated[int, typer.Option(min=2, help="Tokens a row.")] = 256,
    learning_rate: Annotated[float, typer.Option(min=0)] = 5e-5,
    fp8: Annotated[bool, typer.Option(help="Run the MLPs' products in FP8.")] = False,
    save: Annotated[Path | None, typer.Option(file_okay=False, help="A new folder for the result.")] = None,
) -> None:
    """Fine-tune on packed documents."""
    if save is not None:
        save.mkdir(parents=True, exist_ok=True)
        if any(save.iterdir()):
            raise typer.BadParameter(f"{save} is not empty", param_hint="--save")
    checkpoint = Checkpoint(model)
    texts = documents(checkpoint, files)
    tokens, segment_ids = pack(texts, batch, length)
    print(f"{len(texts)} documents in {len(tokens)} batches of {batch} x {length} tokens")

    llama = checkpoint.load(compute_dtype(), jnp.float32, jaxattn.fp8_dtype() if fp8 else None)
    optimizer = optax.adamw(learning_rate)
    state = llama, optimizer.init(llama)
    order = itertools.cycle(np.random.default_rng(0).permutation(len(tokens)))
    for step, chosen in zip(range(1, steps + 1), order, strict=False):
        state, loss = train_step(optimizer, state, tokens[chosen], segment_ids[chosen])
        print(f"step {step:4}  loss {loss:.3f}", flush=True)
    if save is not None:
        checkpoint.save(state[0], save)
        print(f"Saved in {save}")


if __name__ == "__main__":
    typer.run(main)
