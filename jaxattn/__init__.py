"""Triton attention kernels as JAX primitives. Whatever is not exported here is private."""

from jaxattn.tools.explain import explain

__all__ = ["explain"]
