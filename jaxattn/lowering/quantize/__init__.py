"""The `quantize` primitive, and the arrays that it makes."""
