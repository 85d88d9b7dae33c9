"""What the layers must know of `nnx.LoRA` and of qwix, neither of which tells a layer that it is there."""

import functools
import inspect
import sys
import traceback
from collections.abc import Callable

from flax import nnx


def is_under_lora(layer: nnx.Module) -> bool:
    """Whether `layer` is being called as the `base_module` of an `nnx.LoRA`."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    callers = (frame.f_locals.get("self") for frame in frames if frame.f_code.co_name == "__call__")
    return any(isinstance(caller, nnx.LoRA) and caller.base_module is layer for caller in callers)


def has_qwix_rule() -> bool:
    """Whether qwix would change the calling layer's product, which it can do only to a `lax.dot_general`."""
    if "qwix" not in sys.modules:
        return False
    from qwix.pallas import get_current_rule

    return get_current_rule("dot_general") is not None


def hidden_from_qwix[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """qwix would rewrite the einsums of an op's plain form, and JAX would keep that program for other callers."""

    @functools.wraps(function)
    def hidden(*args: P.args, **kwargs: P.kwargs) -> R:
        if "qwix" not in sys.modules:
            return function(*args, **kwargs)
        from qwix._src.interception import disable_interceptions

        result: R = disable_interceptions(function)(*args, **kwargs)
        return result

    return hidden
