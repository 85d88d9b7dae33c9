"""Triton and Gluon source."""
