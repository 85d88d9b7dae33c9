"""The primitives of `rms_norm`."""
