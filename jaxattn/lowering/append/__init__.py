"""The `rope_append` primitive."""
