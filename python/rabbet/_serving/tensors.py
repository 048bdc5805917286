"""Tensors as the Open Inference Protocol writes them: in JSON, or as raw bytes after it."""

import itertools
import json
import math
import reprlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .._core import Error, Port
from .._loading import Array
from .messages import Refusal

DATATYPES = {"boolean": "BOOL", "bf16": "BF16"} | {f"f{bits}": f"FP{bits}" for bits in (16, 32, 64)}
DATATYPES |= {
    f"{kind}{bits}": f"{name}{bits}" for kind, name in (("i", "INT"), ("u", "UINT")) for bits in (8, 16, 32, 64)
}
MOST_AXES = 32
VALUES_AT_ONCE = 1 << 15  # so that other threads get the interpreter in between


def brief(value: object) -> str:
    """A client's value, cut short for a message."""
    return reprlib.repr(value) if not isinstance(value, str) else repr(value[:200])


def datatype_of(port: Port) -> str:
    if port.dtype.name not in DATATYPES:
        raise Error(f"'{port.name}' is {port.dtype.name}, a type that the Open Inference Protocol lacks")
    return DATATYPES[port.dtype.name]


def declared_shape(port: Port) -> list[int]:
    """A free size is -1. The protocol cannot say that the rank is unknown, so that counts as one free axis."""
    return [-1] if port.shape is None else [size if isinstance(size, int) else -1 for size in port.shape]


def fits(shape: Sequence[int], port: Port) -> bool:
    declared = declared_shape(port)
    return port.shape is None or (
        len(shape) == len(declared) and all(size in (-1, given) for size, given in zip(declared, shape, strict=True))
    )


def checked_shape(shape: Any, port: Port, most_bytes: int) -> list[int]:
    if not isinstance(shape, list) or len(shape) > MOST_AXES or any(type(n) is not int or n < 0 for n in shape):
        raise Refusal(400, f"input '{port.name}' needs a shape of up to {MOST_AXES} sizes, but got {brief(shape)}")
    if not fits(shape, port):
        raise Refusal(400, f"input '{port.name}' expects shape {declared_shape(port)}, but got {brief(shape)}")
    # An empty tensor takes no bytes to send, but its other sizes reach the model.
    if math.prod(max(size, 1) for size in shape) * np.dtype(port.dtype).itemsize > most_bytes:
        raise Refusal(413, f"input '{port.name}' of shape {brief(shape)} is past the limit of {most_bytes} bytes")
    return shape


def from_binary(data: memoryview, shape: list[int], port: Port) -> Array:
    dtype = np.dtype(port.dtype)
    if len(data) != (needed := math.prod(shape) * dtype.itemsize):
        raise Refusal(400, f"input '{port.name}' of shape {shape} takes {needed} bytes, but got {len(data)}")
    if dtype == np.bool_ and np.frombuffer(data, np.uint8).max(initial=0) > 1:
        raise Refusal(400, f"input '{port.name}' is BOOL, so each byte must be 0 or 1")
    return np.frombuffer(data, dtype).reshape(shape).copy()  # which aligns it


def from_json(data: Any, shape: list[int], name: str, dtype: np.dtype[Any]) -> Array:
    """The values are flat, or nested as the shape says. None may change, beyond the rounding of a float."""
    if not isinstance(data, list):
        raise Refusal(400, f"input '{name}' needs a list as its data, but got {brief(data)}")
    if data and isinstance(data[0], list):
        data = [data]
        for size in shape:
            if any(not isinstance(part, list) or len(part) != size for part in data):
                raise Refusal(400, f"the lists of input '{name}' are not nested as its shape {shape} says")
            data = list(itertools.chain.from_iterable(data))
    if len(data) != math.prod(shape):
        raise Refusal(400, f"input '{name}' of shape {shape} takes {math.prod(shape)} values, but got {len(data)}")
    allowed = {bool} if dtype.kind == "b" else {int} if dtype.kind in "iu" else {int, float}
    if not allowed.issuperset(map(type, data)):
        wrong = next(value for value in data if type(value) not in allowed)
        raise Refusal(400, f"input '{name}' is {dtype}, and cannot hold {brief(wrong)}")
    try:
        return converted(data, dtype).reshape(shape)
    except OverflowError:
        raise Refusal(400, f"input '{name}' has a value outside the range of {dtype}") from None


def converted(values: list[Any], dtype: np.dtype[Any]) -> Array:
    if dtype.kind in "iu" and values and not np.iinfo(dtype).min <= min(values) <= max(values) <= np.iinfo(dtype).max:
        raise OverflowError
    if dtype.kind in "biu":
        return np.array(values, dtype)
    wide = np.array(values, np.float64)
    with np.errstate(over="ignore"):
        rounded = wide.astype(dtype)
    if (np.isinf(rounded) & np.isfinite(wide)).any():
        raise OverflowError
    return rounded


def to_binary(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def to_json(array: Array) -> Iterator[str]:
    """Pieces of a flat list's contents. NaN and Infinity are spelled so, as Triton does."""
    flat = array.reshape(-1)
    for start in range(0, flat.size, VALUES_AT_ONCE):
        text = json.dumps(flat[start : start + VALUES_AT_ONCE].tolist(), separators=(",", ":"))
        yield ("," if start else "") + text[1:-1]
