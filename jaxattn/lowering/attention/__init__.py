"""The attention primitives."""
