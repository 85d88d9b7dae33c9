"""Attention's problem records, configs and rules."""

from typing import Any

from jaxattn.configs.architectures import Architecture
from jaxattn.configs.attention import decode, hopper, latent, portable
from jaxattn.configs.attention.decode_problem import DecodeProblem
from jaxattn.configs.attention.problem import AttentionProblem
from jaxattn.configs.selection import Choice, Config, Registry, Rule

DECODE_QUERIES = 16
DECODE_KEYS = 256
"""A call goes to the decode kernel if it has at most that many queries a sequence, and at least so many keys."""


def _unless_serving(rule: Rule) -> Rule:
    def forward_rule(problem: AttentionProblem, arch: Architecture) -> Choice:
        few = problem.q_size <= DECODE_QUERIES and problem.kv_size >= DECODE_KEYS
        if few and (choice := decode.rule(DecodeProblem.of(problem), arch)).config:
            return choice
        choice = rule(problem, arch)
        config: Any = choice.config
        return (
            Choice(config, f"q·k in FP8; {choice.reason}") if config and config.fp8_products(problem, arch) else choice
        )

    return forward_rule


class _Forward(Registry):
    def rule_configs(self, problem: Any, arch: Architecture) -> list[Config]:
        """The other kernels can run a serving call too, so the tuner may try them and a table may name them."""
        return list(dict.fromkeys([*super().rule_configs(problem, arch), *_GENERAL.rule_configs(problem, arch)]))


_GENERAL = Registry(portable.forward_rule, own={"sm90": hopper.forward_rule})
FORWARD = _Forward(_unless_serving(portable.forward_rule), own={"sm90": _unless_serving(hopper.forward_rule)})
BACKWARD = Registry(portable.backward_rule, own={"sm90": hopper.backward_rule})
DECODE = Registry(decode.rule, own={"sm90": latent.rule})
