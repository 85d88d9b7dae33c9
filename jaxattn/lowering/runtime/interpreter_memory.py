"""Makes Triton's interpreter remember what it has worked out about types.

Most of its time would go on building the same few types, and checking the same pairs of operands, for each operation
anew. Every answer here is one that Triton gave before.
"""

from collections.abc import Callable
from typing import Any

import triton.language as tl
from triton.runtime import interpreter as stock


def remember_types(scope: Any) -> None:
    """Until `scope` is restored."""
    semantic = stock.interpreter_semantic
    scope.set_attr(stock, "_get_np_dtype", _numpy_types(stock._get_np_dtype))
    scope.set_attr(tl.block_type, "__init__", _blocks(tl.block_type.__init__))
    scope.set_attr(tl.tensor, "__init__", _tensors(tl.tensor.__init__))
    scope.set_attr(semantic, "binary_op_type_checking_impl", _operands(semantic.binary_op_type_checking_impl))


def _numpy_types(convert: Callable[..., Any]) -> Callable[..., Any]:
    known: dict[str, Any] = {}

    def remembered(kind: tl.dtype) -> Any:
        if kind.name not in known:
            known[kind.name] = convert(kind)
        return known[kind.name]

    return remembered


def _blocks(init: Callable[..., None]) -> Callable[..., None]:
    known: dict[Any, dict[str, Any]] = {}

    def remembered(self: tl.block_type, element_ty: tl.dtype, shape: Any) -> None:
        key = element_ty.name, *[getattr(size, "value", size) for size in getattr(shape, "values", shape)]
        if key not in known:
            init(self, element_ty, shape)
            known[key] = vars(self).copy()
        vars(self).update(known[key])

    return remembered


def _tensors(init: Callable[..., None]) -> Callable[..., None]:
    known: dict[str, dict[str, Any]] = {}

    def remembered(self: tl.tensor, handle: Any, type: tl.dtype) -> None:
        if type.name not in known:
            init(self, None, type)
            known[type.name] = vars(self).copy()
        vars(self).update(known[type.name], handle=handle)

    return remembered


def _operands(prepare: Callable[..., Any]) -> Callable[..., Any]:
    """`prepare` casts and broadcasts. It mostly hands a tensor back as it is, and makes a constant of a number."""
    known: dict[Any, list[tl.tensor | None]] = {}

    def remembered(a: Any, b: Any, *how: Any, **named: Any) -> Any:
        key = *(x.type.name if isinstance(x, tl.tensor) else repr(x) for x in (a, b)), how, *named.items()
        if key in known:
            first, second = known[key]
            return a if first is None else first, b if second is None else second
        ready = prepare(a, b, *how, **named)
        pairs = list(zip((a, b), ready, strict=True))
        if all(new is old or not isinstance(old, tl.tensor) for old, new in pairs):
            known[key] = [None if new is old else new for old, new in pairs]
        return ready

    return remembered
