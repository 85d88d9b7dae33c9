"""The kernel families of each attention primitive, the fastest first."""

from jaxattn.configs.attention import decode, hopper, latent, portable
from jaxattn.configs.selection import Family, Registry, on_sm90

FORWARD = Registry(
    [
        Family(decode.DecodeAttention, decode.rule, "jaxattn.lowering.attention.decode", decode.few_queries),
        Family(hopper.HopperAttention, hopper.forward_rule, "jaxattn.lowering.attention.hopper", on_sm90),
        Family(portable.PortableAttention, portable.forward_rule, "jaxattn.lowering.attention.portable"),
    ]
)
BACKWARD = Registry(
    [
        Family(hopper.HopperAttentionGrad, hopper.backward_rule, "jaxattn.lowering.attention.hopper", on_sm90),
        Family(portable.PortableAttentionGrad, portable.backward_rule, "jaxattn.lowering.attention.portable"),
    ]
)
PAGED = Registry(
    [
        Family(latent.HopperLatentAttention, latent.rule, "jaxattn.lowering.serving.launches", latent.eligible),
        Family(decode.DecodeAttention, decode.rule, "jaxattn.lowering.serving.launches"),
    ]
)
