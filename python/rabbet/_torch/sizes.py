"""Shapes inside a trace. Reading `Tensor.shape` would pin a length, so the table reads sizes through these."""

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import sympy

from .. import _core as rb
from .._core import Tensor

Extent: TypeAlias = Any  # an int, or a Size that the trace follows

FOLLOWED: dict[str, Any] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": lambda a, b: a - a // b * b,
    "PythonMod": lambda a, b: a - a // b * b,
    "Max": max,
    "Min": min,
}


def evaluate(formula: Any, symbols: Mapping[Any, Any]) -> Any:
    """One of PyTorch's symbolic numbers. What is not integer arithmetic pins the sizes in it."""
    if formula.is_Symbol:
        return symbols[formula]
    if formula.is_Pow and formula.exp.is_Integer and formula.exp > 0:
        return math.prod([evaluate(formula.base, symbols)] * int(formula.exp))
    if combine := FOLLOWED.get(type(formula).__name__):
        return functools.reduce(combine, (evaluate(part, symbols) for part in formula.args))
    given = {symbol: symbols[symbol] for symbol in formula.free_symbols}
    numbers = {symbol: sympy.sympify(x if isinstance(x, float) else int(x)) for symbol, x in given.items()}
    number = formula.xreplace(numbers)
    return bool(number) if number.is_Boolean else int(number) if number.is_Integer else float(number)


def shape_of(x: Tensor) -> list[Extent]:
    return rb.followed_shape(x)


def along(values: Tensor, axis: int, rank: int) -> Tensor:
    """A vector that broadcasts along one of `rank` axes."""
    return rb.reshape_to(values, [*[1] * axis, *shape_of(values), *[1] * (rank - axis - 1)])


def with_axis(x: Tensor) -> Tensor:
    """PyTorch lets axis 0 or -1 of a tensor with no axes be named."""
    return x if x.ndim else rb.unsqueeze(x, 0)


def is_one(size: Extent) -> bool:
    """Adds no guard: PyTorch traces anew for a size of 1."""
    return isinstance(size, int) and size == 1


def broadcast_shape(shapes: Sequence[Sequence[Extent]]) -> list[Extent]:
    rank = max(map(len, shapes))
    columns = zip(*([*[1] * (rank - len(shape)), *shape] for shape in shapes), strict=True)
    return [next((size for size in column if not is_one(size)), 1) for column in columns]
