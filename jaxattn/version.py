"""The release. The build reads it from here, so a checkout that is not installed knows it too."""

VERSION = "0.1.0"

OLDEST_JAX = (0, 11, 2)
NEWEST_JAX = (0, 12, 1)
"""Of jax and of jaxlib. We use private parts of both, so these are the versions that CI tries."""
