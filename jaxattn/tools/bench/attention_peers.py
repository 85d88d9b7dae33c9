"""What attention is measured against."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.tools.bench.attention_cases import Arrays, Attention, Case

NOT_REPRODUCED = ("softcap", "sinks", "dropout")
"""cuDNN runs without the first two, and draws another mask for the third."""


def cudnn(case: Case) -> tuple[str, Attention]:
    """A description of cuDNN's fastest way to run the case, and that function."""
    options = case.options
    if options.get("peer") == "mask":
        return "cuDNN, as a mask", _public(case, "cudnn")
    if "segments" in options or "varlen" in options:
        return "cuDNN, packed", _private(case, **_packing(case))
    if "dropout" in options or case.head_dim != case.value_dim:
        return "cuDNN, direct", _private(case, dropout_rate=float(options.get("dropout", 0)))
    lacking = [name for name in NOT_REPRODUCED if name in options]
    return "cuDNN" + "".join(f", no {name}" for name in lacking), _public(case, "cudnn")


def unfused(case: Case) -> Attention:
    return _public(case, "xla")


def _public(case: Case, implementation: Any) -> Attention:
    window = (int(case.options["window"]), 0) if "window" in case.options else None

    def attention(x: Arrays) -> jax.Array:
        mask = x.get("mask")
        if "segment_ids" in x:
            mask = x["segment_ids"][:, None, :, None] == x["segment_ids"][:, None, None, :]
        return jax.nn.dot_product_attention(
            *(x["q"], x["k"], x["v"], x.get("bias"), mask),
            is_causal=case.causal,
            query_seq_lengths=x.get("lengths"),
            key_value_seq_lengths=x.get("lengths"),
            local_window_size=window,
            implementation=implementation,
        )

    return attention


def _packing(case: Case) -> dict[str, np.ndarray]:
    documents = case.documents or []
    most = max(map(len, documents))
    lengths = np.array([row + [-1] * (most - len(row)) for row in documents], np.int32)
    # Starts only. JAX joins the examples' offsets, so an end would count as one more document.
    offsets = np.array([[0, *np.cumsum(row[:-1])] + [-1] * (most + 1 - len(row)) for row in documents], np.int32)
    return {"q_seqlen": lengths, "kv_seqlen": lengths, "q_offsets": offsets, "kv_offsets": offsets}


def _private(case: Case, **options: Any) -> Attention:
    # Private: jax.nn has no packed sequences, dropout, or value dim that differs from the head dim.
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

    mask_type = MaskType.CAUSAL if case.causal else MaskType.NO_MASK

    def attention(x: Arrays) -> Any:
        given = jax.tree.map(lambda value: jnp.asarray(value) if np.ndim(value) else value, options)
        return dot_product_attention(x["q"], x["k"], x["v"], scale=case.head_dim**-0.5, mask_type=mask_type, **given)

    return attention
