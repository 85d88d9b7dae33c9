"""The public functions: they check and normalise arguments, define gradients and bind a primitive."""
