"""Attention in plain Triton, for every architecture and the interpreter."""
