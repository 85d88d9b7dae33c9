"""Attention's problem records, and the config and rule of each kernel family."""
