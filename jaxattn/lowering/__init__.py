"""The primitives and their rules. For each op, a problem and a config become kernel launches."""
