"""Checks and traces `mask_fn` and `score_fn`."""

import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxattn.kernels.attention.description import ScoreChanges, UserFunction, Visibility
from jaxattn.lowering.functions.partials import partials
from jaxattn.lowering.functions.records import Function
from jaxattn.lowering.functions.tracing import trace

type MaskFn = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], ArrayLike] | None
type ScoreFn = Callable[[jax.Array, jax.Array, jax.Array, jax.Array, jax.Array], ArrayLike] | None

_B, _H, _P, _J = range(1, 5)
_INPUTS = (jax.ShapeDtypeStruct((), jnp.float32), *[jax.ShapeDtypeStruct((), jnp.int32)] * 4)


class Functions(NamedTuple):
    mask: UserFunction | None
    score: UserFunction | None

    @classmethod
    def traced(cls, mask_fn: MaskFn, score_fn: ScoreFn, batch_rank: int) -> "Functions":
        _check("mask_fn", mask_fn, "bhpj")
        _check("score_fn", score_fn, "sbhpj")
        return cls(
            None if mask_fn is None else _mask(mask_fn, batch_rank),
            None if score_fn is None else _score(score_fn, batch_rank),
        )

    @property
    def need_positions(self) -> bool:
        return any(_reads(user, _P) for user in self if user)

    def added_to(
        self, visibility: Visibility, scores: ScoreChanges, batch: tuple[int, ...], heads: int, **places: Any
    ) -> tuple[Visibility, ScoreChanges]:
        """`places` are those fields of `UserFunction` that the kind of call decides."""

        def placed(user: UserFunction) -> UserFunction:
            fields = dict(places)
            if _reads(user, _H):
                fields["heads"] = jnp.expand_dims(jnp.arange(heads, dtype=jnp.int32), range(len(batch)))
            if _reads(user, _B) and not places.keys() & {"examples", "sequences"}:
                fields["examples"] = jnp.arange(math.prod(batch), dtype=jnp.int32).reshape(batch)
            feeds = {"examples": _B, "sequences": _B, "heads": _H, "offset": _P, "positions": _P, "first_keys": _J}
            return user._replace(**{name: x for name, x in fields.items() if _reads(user, feeds[name])})

        mask, score = (user and placed(user) for user in self)
        return visibility._replace(mask_fn=mask), scores._replace(score_fn=score)


def _check(name: str, function: Any, arguments: str) -> None:
    if function is None:
        return
    if not callable(function):
        raise TypeError(f"{name} must be a function or None, got {type(function).__name__}")
    try:
        inspect.signature(function, follow_wrapped=False).bind(*arguments)
    except TypeError as error:
        raise TypeError(f"{name} must take ({', '.join(arguments)}): {error}") from None
    except ValueError:  # It has no signature to read.
        pass


def _reads(user: UserFunction, number: int) -> bool:
    functions = user.function, user.slope, user.reads and user.reads.function
    return any(function.reads(number) for function in functions if isinstance(function, Function))


def _called(name: str, function: Callable[..., Any], kind: Any, expected: str, *scalars: jax.Array) -> Any:
    result = function(*scalars)
    if not (isinstance(result, bool | int | float) or hasattr(result, "dtype")):
        raise TypeError(f"{name} must return {expected}, got {type(result).__name__}")
    if not jnp.issubdtype(dtype := jnp.result_type(result), kind):
        raise TypeError(f"{name} must return {expected}, got {dtype}")
    return jnp.asarray(result, bool if kind is jnp.bool else jnp.float32)


def _mask(mask_fn: Callable[..., Any], batch_rank: int) -> UserFunction:
    traced, arrays = trace(
        "mask_fn", lambda _, *places: _called("mask_fn", mask_fn, jnp.bool, "a bool", *places), _INPUTS, batch_rank
    )
    return UserFunction(traced.function, jax.lax.stop_gradient(arrays))


def _score(score_fn: Callable[..., Any], batch_rank: int) -> UserFunction:
    traced, arrays = trace(
        "score_fn",
        lambda *scalars: _called("score_fn", score_fn, jnp.floating, "a float", *scalars),
        _INPUTS,
        batch_rank,
    )
    function, slope, reads, more = partials(traced, shared=(_B, _H))
    arrays += tuple(jnp.expand_dims(jnp.asarray(x), range(batch_rank)) for x in more)
    return UserFunction(function, arrays, slope=slope, reads=reads)
