"""The RoPE primitives."""
