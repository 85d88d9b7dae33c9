"""Users' scalar functions inside kernels.

`tracing.trace` turns one into a `Function`: a list of simple steps. `plain.evaluate` runs those in JAX, and
`jaxattn.kernels.functions.evaluate` unrolls them into a Triton or Gluon kernel.
"""
