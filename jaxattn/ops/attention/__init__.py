"""The attention functions."""
