"""The kernel families of each attention primitive, the fastest first."""

from jaxattn.configs.attention import decode, hopper, latent, paged, portable
from jaxattn.configs.selection import Family, Registry, on_sm90

_DECODE = "jaxattn.lowering.attention.launches.decode"
_HOPPER = "jaxattn.lowering.attention.launches.hopper"
_PAGED = "jaxattn.lowering.attention.launches.paged"
_PORTABLE = "jaxattn.lowering.attention.launches.portable"

FORWARD = Registry(
    [
        Family(decode.DecodeAttention, decode.rule, _DECODE, decode.few_queries),
        Family(hopper.HopperAttention, hopper.forward_rule, _HOPPER, on_sm90),
        Family(portable.PortableAttention, portable.forward_rule, _PORTABLE),
    ]
)
BACKWARD = Registry(
    [
        Family(hopper.HopperAttentionGrad, hopper.backward_rule, _HOPPER, on_sm90),
        Family(portable.PortableAttentionGrad, portable.backward_rule, _PORTABLE),
    ]
)
PAGED = Registry(
    [
        Family(latent.HopperLatentAttention, latent.rule, _DECODE, latent.eligible),
        Family(paged.HopperPagedAttention, paged.rule, _PAGED, paged.eligible),
        Family(decode.DecodeAttention, decode.rule, _DECODE),
    ]
)
