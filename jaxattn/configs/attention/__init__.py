"""Attention's problem record, configs and rules."""

from jaxattn.configs.attention import decode, hopper, portable
from jaxattn.configs.selection import Registry

FORWARD = Registry(portable.forward_rule, own={"sm90": hopper.forward_rule})
BACKWARD = Registry(portable.backward_rule, own={"sm90": hopper.backward_rule})
DECODE = Registry(decode.rule, own={})
