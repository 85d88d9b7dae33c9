"""`ragged_dot` and `moe`."""
