"""The primitive of `linear_cross_entropy`."""
