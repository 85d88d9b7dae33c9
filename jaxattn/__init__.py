"""Triton kernels for attention, GEMM, RoPE and FP8, as JAX primitives. What is not exported here is private."""

from jaxattn.configs.attention.decode import DecodeAttention
from jaxattn.configs.attention.hopper import HopperAttention, HopperAttentionGrad
from jaxattn.configs.attention.latent import HopperLatentAttention
from jaxattn.configs.attention.paged import HopperPagedAttention
from jaxattn.configs.attention.portable import PortableAttention, PortableAttentionGrad
from jaxattn.configs.gemm.hopper import HopperGemm
from jaxattn.configs.gemm.portable import PortableGemm
from jaxattn.configs.gemm.serving import HopperServingGemm
from jaxattn.configs.loss import LossConfig
from jaxattn.configs.norm import NormConfig
from jaxattn.configs.pages import WritePagesConfig
from jaxattn.configs.quantize import QuantizeConfig
from jaxattn.configs.rope import RopeConfig
from jaxattn.lowering.quantize.operands import Quantized, fp8_dtype
from jaxattn.ops.activations import gated
from jaxattn.ops.attention.core import ATTENTION_CHECKPOINT_NAMES
from jaxattn.ops.attention.dense import flash_attention
from jaxattn.ops.attention.drop_in import dot_product_attention
from jaxattn.ops.attention.merge import merge_attention
from jaxattn.ops.attention.paged import paged_attention, sparse_attention
from jaxattn.ops.attention.ring import ring_attention
from jaxattn.ops.attention.varlen import flash_attention_varlen
from jaxattn.ops.experts.moe import moe
from jaxattn.ops.experts.ragged import ragged_dot
from jaxattn.ops.gemm import gemm
from jaxattn.ops.loss import linear_cross_entropy
from jaxattn.ops.mlp.dense import mlp
from jaxattn.ops.norm import rms_norm
from jaxattn.ops.pages import page_slots, write_pages
from jaxattn.ops.quantize import quantize
from jaxattn.ops.rope import qk_norm_rope_quant, rope
from jaxattn.tools.benchmark import benchmark
from jaxattn.tools.explain import explain
from jaxattn.tools.tuning.tuner import tune
from jaxattn.version import VERSION

__version__ = VERSION

__all__ = [
    "ATTENTION_CHECKPOINT_NAMES",
    "DecodeAttention",
    "HopperAttention",
    "HopperAttentionGrad",
    "HopperGemm",
    "HopperLatentAttention",
    "HopperPagedAttention",
    "HopperServingGemm",
    "LossConfig",
    "NormConfig",
    "PortableAttention",
    "PortableAttentionGrad",
    "PortableGemm",
    "QuantizeConfig",
    "Quantized",
    "RopeConfig",
    "WritePagesConfig",
    "benchmark",
    "dot_product_attention",
    "explain",
    "flash_attention",
    "flash_attention_varlen",
    "fp8_dtype",
    "gated",
    "gemm",
    "linear_cross_entropy",
    "merge_attention",
    "mlp",
    "moe",
    "page_slots",
    "paged_attention",
    "qk_norm_rope_quant",
    "quantize",
    "ragged_dot",
    "ring_attention",
    "rms_norm",
    "rope",
    "sparse_attention",
    "tune",
    "write_pages",
]
