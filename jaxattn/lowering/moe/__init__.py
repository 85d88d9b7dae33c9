"""The primitives of a mixture of experts and of its gradient."""
