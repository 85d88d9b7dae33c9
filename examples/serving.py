"""Prefill and decoding of whole models with random weights: on jaxattn, and on cuDNN and `jnp`."""

import functools
from dataclasses import replace
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import typer
from flax import nnx
from rich.console import Console
from rich.table import Table

from llama import JAXATTN, Config, Layers, Llama
from measuring import SIZES, Size, Work, best_attention, checked_difference, random_tokens, tokens_a_second
from plain_layers import PlainLlama, plain_layers
from weights import Weights, convert, copy_dequantised

STEPS = 32
"""Of decoding, in one call."""
LLAMA_3_8B = Config(128256, 4096, 14336, 32, 32, 8, rope_theta=500_000.0)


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
def decode(state: tuple[Llama, jax.Array], length: int) -> tuple[Llama, jax.Array]:
    """Greedily, after the first `length` tokens of the cache."""

    def step(_: jax.Array, state: tuple[Llama, jax.Array]) -> tuple[Llama, jax.Array]:
        model, logits = state
        return model, model.extend(logits.argmax(-1)[:, None])

    _rewind(state[0], length)
    return jax.lax.fori_loop(0, STEPS, step, state)


def prefilling(config: Config, layers: Layers, batch: int, length: int, variant: Variant = DEFAULT) -> Work:
    model, prompts = random_model(config, layers, variant), random_tokens(config, batch, length)
    model.init_cache(batch, length)
    state = model, jnp.zeros((batch, config.vocab_size))
    step = prefill.lower(state, prompts).compile()
    model, logits = step(state, prompts)
    return Work(lambda state: step(state, prompts), (model, logits.copy()), prompts.size, logits)


def decoding(config: Config, layers: Layers, batch: int, length: int, variant: Variant = DEFAULT) -> Work:
    """The logits to compare are those of a first step after the prompts."""
    model, tokens = random_model(config, layers, variant), random_tokens(config, batch, length + 1)
    model.init_cache(batch, length + STEPS)
    model, _ = prefill((model, jnp.zeros(0)), tokens[:, :-1])
    logits = jax.jit(Llama.extend)(model, tokens[:, -1:])
    state = model, logits.copy()
    return Work(decode.lower(state, length).compile(), state, batch * STEPS, logits)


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
