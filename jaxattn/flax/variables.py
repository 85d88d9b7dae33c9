"""A cache variable that holds an array of its own."""

from typing import Any

import jax
from flax import nnx
from flax.nnx.variablelib import VariableMeta


class _SameCollection(VariableMeta):
    """The Linen bridge finds a variable's collection by `==` on its type, and would put a subclass in a new one."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is nnx.Cache

    __hash__ = VariableMeta.__hash__


class Unshared(nnx.Cache[jax.Array], metaclass=_SameCollection):
    """Copies an array that it is given outside `jit`, because JAX cannot donate one array as two layers' state."""

    def create_value(self, value: Any) -> Any:
        return value.copy() if _is_buffer(value) else value

    def set_value(self, value: Any, **options: Any) -> None:
        super().set_value(self._own(value), **options)

    def set_raw_value(self, value: Any, **options: Any) -> None:
        super().set_raw_value(self._own(value), **options)

    def update_from_state(self, variable_state: nnx.Variable[Any]) -> None:
        super().update_from_state(variable_state.copy(self._own(variable_state.get_raw_value())))

    def _own(self, value: Any) -> Any:
        """What replaces a donated array is that call's result, so a decoding step pays for no copy."""
        old = self.get_raw_value()
        return value if _is_buffer(old) and old.is_deleted() else self.create_value(value)


def _is_buffer(value: Any) -> bool:
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)


if nnx.variable_name_from_type(Unshared, allow_register=True) != "cache":
    raise ImportError(
        "jaxattn.flax does not know this release of Flax, whose Linen bridge would drop a cache's lengths"
    )
