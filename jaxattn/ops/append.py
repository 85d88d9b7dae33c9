"""`rope_append`, which takes a layer's q, k and v to `paged_attention` in one launch. The Flax layers call it."""

import jax

from jaxattn.configs.append import AppendConfig
from jaxattn.lowering.append import plain
from jaxattn.lowering.append.operands import AppendOperands, AppendOptions, Held
from jaxattn.lowering.append.primitive import append_op
from jaxattn.lowering.primitive import vary_together
from jaxattn.ops.arguments import Implementation, check_config, check_implementation, invariant_implementation


def rope_append(
    operands: AppendOperands,
    options: AppendOptions,
    *,
    implementation: Implementation = None,
    config: AppendConfig | None = None,
) -> tuple[jax.Array, Held]:
    """Normalises and turns q and k, and appends k and v to each sequence's pages. Returns q, and the cache.

    A token that has no page, or lies past `room`, is not written. A sequence that then lacks a key which one of these
    queries should see gets NaN in all of them.
    """
    check_implementation(implementation, config)
    check_config(config, AppendConfig)
    implementation = invariant_implementation(options.invariant, implementation)
    if implementation == "xla":
        q, held = append_op.unbound(lambda x: plain.append(x, options), operands, options, batch_rank=0)
    else:
        q, held = append_op(
            vary_together(operands), options, batch_rank=0, implementation=implementation, config=config
        )
    # The sequences were gathered, since they share the pages. Attention may divide them again.
    sharding, sequences = jax.typeof(q).sharding, jax.typeof(operands.qkv[0]).sharding.spec[0]
    if sequences is not None:
        q = jax.reshard(q, sharding.update(spec=jax.P(sequences, *sharding.spec[1:])))
    return q, held
