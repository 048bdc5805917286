"""Which of a compiled function's arguments are traced, and which reach its body as they are."""

import copy
import enum
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from ._arrays import class_of
from ._core import Device, Tensor, TensorSpec

TRACED = object()  # stands for an array
array_types: set[type] = {Tensor, TensorSpec, np.ndarray}  # those seen so far, for the fast path of a call


def is_array(value: object) -> bool:
    kind = type(value)
    if kind not in array_types and hasattr(kind, "__dlpack__") and not isinstance(value, np.generic):
        array_types.add(kind)
    return kind in array_types


def key_of(value: object) -> Hashable:
    """Tells apart what == does not, such as 1 and 1.0, or 0.0 and -0.0."""
    if isinstance(value, float):
        return isinstance(value, np.generic), value.hex()
    if isinstance(value, np.generic):
        return value.dtype, value.tobytes()
    if value is None or value is TRACED or isinstance(value, int | str | enum.Enum | Device | type | np.dtype):
        return type(value), value
    if isinstance(value, tuple | list):
        return type(value), *map(key_of, value)
    if is_array(value):
        raise TypeError("a compiled function takes each array as an argument of its own, not in a list or a tuple")
    raise TypeError(
        "a compiled function takes arrays, numbers, strings, dtypes, devices, None, and lists or tuples of those that "
        f"are no arrays, but got a {class_of(value)}: capture it instead"
    )


class Arguments:
    """Those of one call: its arrays, and a key for the rest."""

    def __init__(self, positional: Sequence[Any], named: Mapping[str, Any]) -> None:
        values = [*positional, *named.values()]
        self.arrays = tuple(value for value in values if is_array(value))
        self._names = tuple(named)
        self._pattern = [TRACED if is_array(value) else value for value in values]
        self.key = self._names, key_of(self._pattern)

    def fixed_in(self, body: Callable[..., Any]) -> Callable[..., Any]:
        """The body as a function of the arrays alone."""
        names, count = self._names, len(self._pattern) - len(self._names)
        pattern = [value if value is TRACED else copy.deepcopy(value) for value in self._pattern]

        def of_arrays(*arrays: Tensor) -> Any:
            rest = iter(arrays)
            values = [next(rest) if value is TRACED else copy.deepcopy(value) for value in pattern]
            return body(*values[:count], **dict(zip(names, values[count:], strict=True)))

        return of_arrays
