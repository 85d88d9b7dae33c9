"""Generates text with SmolLM2: one prefill of all the prompts, then a token at a time from a pool of pages."""

import functools
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
import typer
from flax import nnx

import jaxattn
from llama import PAGE_SIZE, Llama
from pretrained import SMOLLM2, Checkpoint, compute_dtype
from weights import Weights, convert

SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
BEFORE, AFTER = f"<|im_start|>system\n{SYSTEM}<|im_end|>\n<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n"


@functools.partial(jax.jit, static_argnames=("steps", "temperature", "cache_dtype", "pages"))
def generate(
    model: Llama,
    prompts: Any,
    lengths: Any,
    key: jax.Array,
    *,
    steps: int,
    end_token: int,
    temperature: float = 0.0,
    cache_dtype: Any = None,
    pages: int | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Up to `steps` tokens after each right-padded prompt, then `end_token`s; and their log-probabilities.

    The sequences share a pool of so many `pages`. With None, each has room for the longest.
    """
    model.init_cache(len(prompts), prompts.shape[1] + steps, cache_dtype, pages=pages)
    model.reserve(lengths + steps)
    logits = model.extend(prompts, lengths)
    graph, cache, *parameters = nnx.split(model, nnx.Cache, ...)

    def unfinished(state: Any) -> jax.Array:
        step, ended, *_ = state
        return (step < steps) & ~ended.all()

    def advance(state: Any) -> Any:
        step, ended, tokens, scores, logits, cache = state
        noise = temperature * jax.random.gumbel(jax.random.fold_in(key, step), logits.shape) if temperature else 0
        token = jnp.where(ended, end_token, (logits + noise).argmax(-1))
        score = jnp.where(ended, 0, jax.nn.log_softmax(logits)[jnp.arange(len(token)), token])
        tokens, scores = tokens.at[:, step].set(token), scores.at[:, step].set(score)
        model = nnx.merge(graph, cache, *parameters)
        logits = model.extend(token[:, None])
        return step + 1, token == end_token, tokens, scores, logits, nnx.state(model, nnx.Cache)

    shape = len(prompts), steps
    start = 0, jnp.zeros(len(prompts), bool), jnp.full(shape, end_token), jnp.zeros(shape), logits, cache
    return jax.lax.while_loop(unfinished, advance, start)[2:4]


def encoded(checkpoint: Checkpoint, texts: list[str], chat: bool) -> tuple[np.ndarray, np.ndarray]:
    """Right-padded tokens, and their lengths."""
    before, after = (checkpoint.encode(part, markup=True) if chat else [] for part in (BEFORE, AFTER))
    prompts = [before + checkpoint.encode(text) + after for text in texts]
    lengths = np.array(list(map(len, prompts)), np.int32)
    return np.array([prompt + [0] * (lengths.max() - len(prompt)) for prompt in prompts], np.int32), lengths


def main(
    prompts: Annotated[list[str], typer.Argument(help="One or more, answered in one batch.")],
    model: Annotated[str, typer.Option(help="A name on the Hugging Face hub, or a folder.")] = SMOLLM2,
    tokens: Annotated[int, typer.Option(min=1, help="The most to generate.")] = 64,
    temperature: Annotated[float, typer.Option(min=0, help="0 takes the likeliest token.")] = 0.0,
    seed: int = 0,
    chat: Annotated[bool, typer.Option(help="Treat each prompt as a user's message.")] = True,
    fp8: Annotated[bool, typer.Option(help="Keep the cache in FP8.")] = False,
    weights: Annotated[Weights, typer.Option(help="Their format.")] = Weights.bf16,
    batch_invariant: Annotated[bool, typer.Option(help="No prompt changes another's logits by a bit.")] = False,
) -> None:
    """Generate text with prefill and a paged cache."""
    checkpoint = Checkpoint(model)
    batch, lengths = encoded(checkpoint, prompts, chat)
    if not lengths.all():
        raise typer.BadParameter("a prompt is empty")
    if lengths.max() + tokens > (most := checkpoint.config.max_position_embeddings):
        raise typer.BadParameter(f"{lengths.max()} tokens of prompt and {tokens} more exceed the model's {most}")
    llama = checkpoint.load(compute_dtype(), compute_dtype(), batch_invariant=batch_invariant)
    llama.merge_projections()
    convert(llama, weights)
    answers, _ = generate(
        llama,
        batch,
        lengths,
        jax.random.key(seed),
        steps=tokens,
        end_token=checkpoint.end_token,
        temperature=temperature,
        cache_dtype=jaxattn.fp8_dtype() if fp8 else None,
        pages=int(np.ceil((lengths + tokens) / PAGE_SIZE).sum()),
    )
    for prompt, answer in zip(prompts, answers.tolist(), strict=True):
        print(f"> {prompt}\n{checkpoint.tokenizer.decode(answer, skip_special_tokens=True)}\n")


if __name__ == "__main__":
    typer.run(main)
