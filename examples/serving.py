"""Prefill and decoding of whole models with random weights: on jaxattn, and on cuDNN and `jnp`."""

import functools
import math
from dataclasses import replace
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import typer
from flax import nnx
from rich.console import Console
from rich.table import Table

from llama import JAXATTN, PAGE_SIZE, Config, Layers, Llama
from measuring import SIZES, Size, Work, best_attention, checked_difference, random_tokens, tokens_a_second
from plain_layers import PlainLlama, plain_layers
from weights import Weights, convert, copy_dequantised

STEPS = 32
"""Of decoding, in one call."""
LLAMA_3_8B = Config(128256, 4096, 14336, 32, 32, 8, rope_theta=500_000.0)
PREFILL_OPTIONS = {"xla_gpu_enable_triton_gemm": False}
"""At these sizes cuBLAS sustains more than the products that XLA's autotuner picks."""


class Variant(NamedTuple):
    weights: Weights = Weights.bf16
    batch_invariant: bool = False


DEFAULT = Variant()


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _random_model(config: Config, layers: Layers, variant: Variant, seed: int) -> Llama:
    def made(kind: type[Llama], layers: Layers, **options: Any) -> Llama:
        rngs = nnx.Rngs(jax.random.key(seed, impl="rbg"))
        return kind(config, layers, dtype=jnp.bfloat16, param_dtype=jnp.bfloat16, rngs=rngs, **options)

    model = made(Llama, JAXATTN, batch_invariant=variant.batch_invariant)
    if layers is JAXATTN:
        model.merge_projections()
    if model.blocks:
        convert(model, variant.weights)
    if layers is not JAXATTN:
        copy_dequantised(model, model := made(PlainLlama, layers))
        model.merge_projections()
    return model


def random_model(config: Config, layers: Layers, variant: Variant) -> Llama:
    """One small program makes each block. The plain layers get the same weights, in bfloat16."""
    model: Llama = _random_model(
        replace(config, num_hidden_layers=0), layers, variant._replace(weights=Weights.bf16), 0
    )
    one = replace(config, num_hidden_layers=1, vocab_size=1)
    seeds = range(1, 1 + config.num_hidden_layers)
    model.blocks = nnx.List(_random_model(one, layers, variant, seed).blocks[0] for seed in seeds)
    return model


def _rewind(model: Llama, length: int) -> None:
    for path, variable in nnx.iter_graph(model):
        if path[-1:] == ("lengths",):
            variable.set_value(jnp.full_like(variable[...], length))


@functools.partial(jax.jit, donate_argnums=0)
def prefill(state: tuple[Llama, jax.Array], prompts: jax.Array) -> tuple[Llama, jax.Array]:
    model, _ = state
    _rewind(model, 0)
    return model, model.extend(prompts)


@functools.partial(jax.jit, static_argnums=1, donate_argnums=0)
def decode(state: tuple[Llama, jax.Array], length: int, given: jax.Array) -> tuple[Llama, jax.Array]:
    """After the first `length` tokens of the cache. Where `given [batch, STEPS]` has -1, takes the likeliest token."""

    def step(number: jax.Array, state: tuple[Llama, jax.Array]) -> tuple[Llama, jax.Array]:
        model, logits = state
        return model, model.extend(jnp.where(given[:, number] < 0, logits.argmax(-1), given[:, number])[:, None])

    _rewind(state[0], length)
    return jax.lax.fori_loop(0, STEPS, step, state)


@functools.partial(jax.jit, donate_argnums=1)
def _noise(seed: int, like: jax.Array) -> jax.Array:
    return jax.random.normal(jax.random.key(seed, impl="rbg"), (like.size,), like.dtype).reshape(like.shape)


def started(config: Config, layers: Layers, batch: int, length: int, variant: Variant) -> tuple[Llama, jax.Array]:
    """A model whose cache has room for `STEPS` after `length`. It is full of noise, the same whether paged or dense."""
    model = random_model(config, layers, variant)
    model.init_cache(batch, PAGE_SIZE * math.ceil((length + STEPS) / PAGE_SIZE))
    caches = (x for _, x in nnx.iter_graph(model) if isinstance(x, nnx.Cache) and x.ndim == 4)
    for seed, cache in enumerate(caches):
        cache.set_value(_noise(seed, cache[...]))
    return model, jnp.zeros((batch, config.vocab_size))


def prefilling(config: Config, layers: Layers, batch: int, length: int, variant: Variant = DEFAULT) -> Work:
    state, prompts = started(config, layers, batch, length, variant), random_tokens(config, batch, length)
    step = prefill.lower(state, prompts).compile(PREFILL_OPTIONS)
    state = step(state, prompts)
    return Work(step, state, prompts.size, state[1].copy(), (prompts,))


def decoding(config: Config, layers: Layers, batch: int, length: int, variant: Variant = DEFAULT) -> Work:
    """The logits to compare follow given tokens, since two models' greedy choices soon part."""
    state, given = started(config, layers, batch, length, variant), random_tokens(config, batch, STEPS)
    step = decode.lower(state, length, given).compile()
    state = step(state, given)
    return Work(step, state, given.size, state[1].copy(), (jnp.full_like(given, -1),))


class Case(NamedTuple):
    work: Any
    config: Config
    batch: int
    length: int
    variant: Variant = DEFAULT


_CASES = {
    "1B prefill": Case(prefilling, SIZES[Size.billion], 1, 8192),
    "1B decode": Case(decoding, SIZES[Size.billion], 8, 8192),
    "8B decode": Case(decoding, LLAMA_3_8B, 1, 2048),
}
CASES = {
    **{f"{name}, bf16": case for name, case in _CASES.items()},
    **{f"8B decode, {each}": _CASES["8B decode"]._replace(variant=Variant(each)) for each in Weights},
    **{f"{name}, invariant": case._replace(variant=Variant(batch_invariant=True)) for name, case in _CASES.items()},
}


def main(
    only: Annotated[str, typer.Option(help="Only the rows whose name holds this.")] = "",
    tiny: Annotated[bool | None, typer.Option(help="A tiny model in every row. Default: if there is no GPU.")] = None,
) -> None:
    """Measure prefill and decoding, against the same model on jax.nn attention (cuDNN on CUDA) and jnp."""
    if not (cases := {name: case for name, case in CASES.items() if only in name}):
        raise typer.BadParameter(f"{only!r} is part of none of these: {'; '.join(CASES)}", param_hint="--only")
    device, peer = jax.local_devices()[0], best_attention()
    title = f"Milliseconds a prefill or a step on {device.device_kind}"
    table, plain = Table("", "jaxattn", f"{peer} and jnp", "ratio", "difference", title=title), plain_layers(peer)
    for name, case in cases.items():
        typer.echo(f"Measuring {name}", err=True)
        if device.platform != "gpu" if tiny is None else tiny:
            case = case._replace(config=SIZES[Size.tiny], batch=2, length=16)
        works = [case.work(case.config, layers, case.batch, case.length, case.variant) for layers in (JAXATTN, plain)]
        difference, tokens = (
            checked_difference(name, *works),
            works[0].tokens // (STEPS if case.work is decoding else 1),
        )
        ours, theirs = (1e3 * tokens / speed for speed in tokens_a_second(works))
        table.add_row(name, f"{ours:.3f}", f"{theirs:.3f}", f"{theirs / ours:.2f}", f"{difference:.2g}")
        del works
    Console().print(table)


if __name__ == "__main__":
    typer.run(main)
