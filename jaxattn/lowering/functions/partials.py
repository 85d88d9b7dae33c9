"""A function's derivatives in its first input and in the arrays that it indexes, as functions themselves."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters.partial_eval import convert_constvars_jaxpr

from jaxattn.lowering.functions.records import Function, Step, Steps, Untranslatable
from jaxattn.lowering.functions.tracing import Traced
from jaxattn.lowering.functions.translation import translate
from jaxattn.lowering.runtime.launch import equations

_FEW_PLACES = 64
_RULES = ("custom_jvp_call", "custom_vjp_call", "stop_gradient")


@jax.tree_util.register_static
@dataclass(frozen=True)
class Reads:
    """For each place where a function reads a float array: its derivative in what it read, and where that lies."""

    function: Function
    """Gives those two for each read in turn. The second counts the array's elements in order."""
    arrays: tuple[int, ...]
    crowded: tuple[bool, ...]
    """Whether a read has few places to choose from, given the inputs that a kernel's block shares."""
    unknown: tuple[int, ...] = ()
    """The arrays in which no kernel can take the derivative."""
    has_rules: bool = False
    """Whether the function has rules of its own for derivatives. Steps lack them, so theirs would be wrong."""

    def of(self, wanted: Sequence[int]) -> "Reads":
        kept = [i for i, number in enumerate(self.arrays) if number in wanted]
        return Reads(
            self.function.giving([self.function.outputs[2 * i + half] for i in kept for half in (0, 1)]),
            tuple(self.arrays[i] for i in kept),
            tuple(self.crowded[i] for i in kept),
            tuple(number for number in self.unknown if number in wanted),
            self.has_rules,
        )


class Partials(NamedTuple):
    function: Function
    slope: Function | None
    """With no outputs if no kernel can work it out, and None if it is 1."""
    reads: Reads
    more: list[Any]
    """Arrays that only the derivatives read. All three functions take them, after the traced one's."""


def partials(traced: Traced, shared: Sequence[int]) -> Partials:
    """`shared` are the inputs that do not vary within a block."""
    derived = _Derived(traced)
    slope = derived.slope()
    reads, unknown = [], []
    for number, like in enumerate(derived.own):
        if jnp.issubdtype(like.dtype, jnp.floating):
            try:
                reads += [(number, *read) for read in derived.reads(number)]
            except Untranslatable:
                unknown.append(number)
    shapes = traced.function.shapes + tuple(x.shape for x in derived.more)
    every = Function(traced.function.inputs, shapes, tuple(derived.steps.listed), ())

    def crowded(number: int, index: Sequence[int]) -> bool:
        own = [i for i in range(every.inputs) if i not in shared]
        sizes = (n for n, step in zip(shapes[number], index, strict=True) if any(map(every.giving([step]).reads, own)))
        return math.prod(sizes) <= _FEW_PLACES

    outputs = [step for _, factor, place, _ in reads for step in (factor, place)]
    return Partials(
        replace(traced.function, shapes=shapes),
        None if slope == [derived.one] else every.giving(slope),
        Reads(
            every.giving(outputs),
            tuple(number for number, *_ in reads),
            tuple(crowded(number, index) for number, _, _, index in reads),
            tuple(unknown),
            any(equation.primitive.name in _RULES for equation in equations(traced.jaxpr)),
        ),
        derived.more,
    )


class _Derived:
    """Collects the steps of all the derivatives. They come from the jaxpr, which has the custom rules."""

    def __init__(self, traced: Traced) -> None:
        self.traced, self.steps, self.more = traced, Steps(), list[Any]()
        types, count = [variable.aval for variable in traced.jaxpr.invars], traced.function.inputs
        self.own, self.inputs = types[:-count], types[-count:]
        self.one = self.steps.constant(1, jnp.float32)

    def slope(self) -> list[int]:
        def forward(own: list[Any], _: list[Any], first: jax.Array, *rest: jax.Array) -> Any:
            return jax.jvp(lambda x: self.traced(own, x, *rest)[0], (first,), (jnp.ones_like(first),))[1]

        def reverse(own: list[Any], _: list[Any], *inputs: jax.Array) -> Any:  # For a `custom_vjp`.
            return jax.grad(lambda *x: self.traced(own, *x)[0])(*inputs)

        for derivative in (forward, reverse):
            try:
                return [self._copy(*self._translated(derivative, []), None)[-1]]
            except Untranslatable:
                continue
        return []

    def reads(self, number: int) -> list[tuple[int, int, list[int]]]:
        """The tangent is linear in what it loads of the array's tangent. So each factor is what a load of 1 gives."""

        def tangent(own: list[Any], moved: list[Any], *inputs: jax.Array) -> Any:
            def along(x: jax.Array) -> jax.Array:
                return self.traced([*own[:number], x, *own[number + 1 :]], *inputs)[0]

            return jax.jvp(along, [own[number]], moved)[1]

        if self.own[number].size >= 2**31:
            raise Untranslatable("an array of 2^31 elements")
        (function, arrays), steps, found = self._translated(tangent, [self.own[number]]), self.steps, []
        for load, step in enumerate(function.steps):
            if step.op == "load" and arrays[int(str(step.detail))] is None:
                copies, place = self._copy(function, arrays, load), steps.constant(0)
                index = [copies[i] for i in step.operands]
                for size, i in zip(self.own[number].shape, index, strict=True):
                    place = steps.add("add", "int32", steps.add("mul", "int32", place, steps.constant(size)), i)
                found.append((copies[-1], place, index))
        return found

    def _translated(self, derivative: Callable[..., Any], moved: list[Any]) -> tuple[Function, list[int | None]]:
        """With our number for each of its arrays, or None for a tangent."""
        closed = jax.make_jaxpr(derivative)(self.own, moved, *self.inputs)
        given = len(closed.consts) + len(self.own) + len(moved)
        function, inner = translate(convert_constvars_jaxpr(closed.jaxpr), given)
        before = list(map(self._number, closed.consts))
        return function, [*before, *range(len(self.own)), *[None] * len(moved), *map(self._number, inner)]

    def _number(self, array: Any) -> int:
        if all(array is not known for known in self.more):
            self.more.append(array)
        return len(self.traced.function.shapes) + next(i for i, known in enumerate(self.more) if known is array)

    def _copy(self, function: Function, arrays: list[int | None], chosen: int | None) -> list[int]:
        """Each step's number among ours, and then the output's. Of a tangent's loads only the `chosen` gives 1."""
        copies: list[int] = []
        for number, step in enumerate(function.steps):
            match step:
                case Step("load", detail=int(array)) if arrays[array] is None:
                    copies.append(self.steps.constant(number == chosen, step.dtype))
                case _:
                    detail = arrays[int(str(step.detail))] if step.op == "load" else step.detail
                    copies.append(
                        self.steps.add(step.op, step.dtype, *(copies[i] for i in step.operands), detail=detail)
                    )
        return [*copies, copies[function.outputs[0]]]
