"""Reads and writes the model in Hugging Face's format."""

import contextlib
import dataclasses
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import typer
from flax import nnx
from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from llama import Config, Llama

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
"""By Hugging Face, under Apache-2.0."""
FILES = CONFIG, TOKENIZER, WEIGHTS = "config.json", "tokenizer.json", "model.safetensors"

_ASSUMED = {"model_type": "llama", "hidden_act": "silu", "tie_word_embeddings": True, "rope_scaling": None}


def compute_dtype() -> Any:
    return jnp.bfloat16 if jax.default_backend() == "gpu" else jnp.float32


class Checkpoint:
    """A folder, or a model on the hub, which is downloaded once."""

    def __init__(self, source: str = SMOLLM2) -> None:
        self.folder = Path(source).expanduser()
        if not self.folder.is_dir():
            try:
                self.folder = Path(snapshot_download(source, allow_patterns=list(FILES)))
            except (OSError, ValueError) as error:
                raise typer.BadParameter(f"{source} is no folder, and the hub did not give it: {error}") from None
        if missing := [name for name in FILES if not (self.folder / name).is_file()]:
            raise typer.BadParameter(f"{source} has no {', '.join(missing)}")
        with _reading(self.folder / CONFIG) as path:
            settings = json.loads(path.read_bytes())
            for name, value in _ASSUMED.items():
                if settings.get(name) != value:
                    raise ValueError(f"this example needs {name} = {value}, got {settings.get(name)}")
            self.config = Config(**{field.name: settings[field.name] for field in dataclasses.fields(Config)})
            self.end_token: int = settings["eos_token_id"]
        with _reading(self.folder / TOKENIZER) as path:
            self.tokenizer = Tokenizer.from_file(str(path)).compile()

    def encode(self, text: str, *, markup: bool = False) -> list[int]:
        """Only in `markup` does the name of a special token stand for that token."""
        return list(map(int, self.tokenizer.encode(text, encode_special_tokens=not markup).ids))

    def load(self, dtype: Any, param_dtype: Any, mlp_dtype: Any = None, **options: Any) -> Llama:
        options |= {"dtype": dtype, "param_dtype": param_dtype, "mlp_dtype": mlp_dtype}
        model = nnx.eval_shape(lambda: Llama(self.config, rngs=nnx.Rngs(0), **options))
        with _reading(self.folder / WEIGHTS) as path:
            weights = load_file(path)
            for parameter, name, is_kernel in _places(model):
                value = weights.pop(name).astype(param_dtype)
                parameter.set_value(jax.device_put((value.T if is_kernel else value).reshape(parameter.shape)))
            if weights.keys() - {"lm_head.weight"}:
                raise ValueError(f"the model has no place for {min(weights)}")
        return model

    def save(self, model: Llama, folder: Path) -> None:
        """Writes `model`'s parameters, next to this checkpoint's config and tokenizer."""
        weights: dict[str, np.ndarray] = {}
        for parameter, name, is_kernel in _places(model):
            value = np.asarray(parameter[...])
            if is_kernel:
                # The heads' two axes become one: the first two of the output projection, and else the last two.
                value = (value.reshape(-1, value.shape[-1]) if "o_proj" in name else value.reshape(len(value), -1)).T
            weights[name] = np.ascontiguousarray(value)
        save_file(weights, folder / WEIGHTS, {"format": "pt"})
        for name in (CONFIG, TOKENIZER):
            shutil.copyfile(self.folder / name, folder / name)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[Path]:
    try:
        yield path
    except KeyError as error:
        raise typer.BadParameter(f"{path} has no {error}") from None
    except (ValueError, SafetensorError) as error:
        raise typer.BadParameter(f"{path}: {error}") from None


def _places(model: Llama) -> Iterator[tuple[Any, str, bool]]:
    """Each parameter, its tensor, and whether that is stored as `[out, in]`."""
    yield model.embed.embedding, "model.embed_tokens.weight", False
    yield model.norm.scale, "model.norm.weight", False
    for number, block in enumerate(model.blocks):
        name = f"model.layers.{number}.{{}}.weight".format
        yield block.attention_norm.scale, name("input_layernorm"), False
        yield block.mlp_norm.scale, name("post_attention_layernorm"), False
        for projection in ("query", "key", "value", "out"):
            yield getattr(block.attention, projection).kernel, name(f"self_attn.{projection[0]}_proj"), True
        for projection in ("gate", "up", "down"):
            yield getattr(block.mlp, projection).kernel, name(f"mlp.{projection}_proj"), True
