"""Architectures, problem and config records, and the rules that choose among configs."""
