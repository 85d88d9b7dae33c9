"""Flax layers on this package's ops. What is not exported here is private."""

import importlib.util

if not importlib.util.find_spec("flax"):
    raise ModuleNotFoundError('jaxattn.flax needs Flax: run "pip install flax"', name="flax")

from jaxattn.flax.attention import Attention
from jaxattn.flax.drop_in import attention_fn
from jaxattn.flax.linear import Linear
from jaxattn.flax.mlp import MLP
from jaxattn.flax.moe import MoE
from jaxattn.flax.norm import RMSNorm
from jaxattn.flax.weights import quantize_weights

__all__ = ["MLP", "Attention", "Linear", "MoE", "RMSNorm", "attention_fn", "quantize_weights"]
