"""Saves the weights, results and gradients of transformers' MoE blocks, for `test_moe.py`.

Run it in an environment of its own, with torch 2.13.0 and transformers 5.27.1.
"""

from pathlib import Path

import numpy as np
import torch
from transformers import GptOssConfig, MixtralConfig, Qwen3MoeConfig
from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss
from transformers.models.mixtral import modeling_mixtral as mixtral
from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen3

COMMON = {"hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2, "experts_implementation": "eager"}
BLOCKS = {
    "mixtral": mixtral.MixtralSparseMoeBlock(
        MixtralConfig(**COMMON, intermediate_size=8, num_local_experts=4, num_experts_per_tok=2)
    ),
    "qwen3": qwen3.Qwen3MoeSparseMoeBlock(
        Qwen3MoeConfig(**COMMON, moe_intermediate_size=8, num_experts=6, num_experts_per_tok=3, norm_topk_prob=False)
    ),
    "gpt_oss": gpt_oss.GptOssMLP(
        GptOssConfig(**COMMON, intermediate_size=8, num_local_experts=5, num_experts_per_tok=2)
    ),
}

torch.manual_seed(0)
for name, block in BLOCKS.items():
    for parameter in block.parameters():
        torch.nn.init.normal_(parameter, std=1.0 if name == "gpt_oss" else 0.3)  # Enough to reach gpt-oss's clamps
    x, mask = torch.randn(2, 9, 16, requires_grad=True), torch.arange(9) < torch.tensor([[9], [5]])
    router = block.router if name == "gpt_oss" else block.gate
    y = block(x)[0] if name == "gpt_oss" else block(x)
    loss = mixtral.load_balancing_loss_func((router(x.flatten(0, 1))[0],), router.num_experts, router.top_k, mask)
    ((y * mask[..., None] * x.detach()).sum() + loss).backward()
    arrays = {"x": x, "mask": mask, "y": y, "loss": loss, "dx": x.grad, "d_router": router.weight.grad}
    arrays |= {key.replace("gate.", "router."): value for key, value in block.named_parameters()}
    np.savez(Path(__file__).with_name(f"{name}.npz"), **{key: value.detach().numpy() for key, value in arrays.items()})
