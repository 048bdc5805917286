"""Checks of hyperparameters, and of trees of tensors."""

import math
import numbers
from typing import Any

from .. import _core
from .._arrays import class_of
from .._core import DType, Tensor
from .._trees import named_arrays

# What each type's updates are computed and kept in.
WIDE = {DType.f16: DType.f32, DType.bf16: DType.f32, DType.f32: DType.f32, DType.f64: DType.f64}


def check_number(who: str, name: str, value: Any, below: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{who}: {name} must be a number, but got a {class_of(value)}")
    if not 0 <= float(value) < below:
        limit = "finite" if below == math.inf else f"below {below}"
        raise ValueError(f"{who}: {name} must be at least 0 and {limit}, but is {value}")


def check_count(who: str, name: str, value: Any, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{who}: {name} must be a whole number, but got {value!r}")
    if int(value) < least:
        raise ValueError(f"{who}: {name} must be at least {least}, but is {value}")


def tensors_by_path(who: str, tree: Any) -> dict[str, Tensor]:
    """Another library's array becomes a tensor over its memory."""
    found: dict[str, Tensor] = {}
    for path, array in named_arrays(tree):
        if path in found:
            raise ValueError(f"{who}: two arrays have the path '{path}'")
        found[path] = array if isinstance(array, Tensor) else _core.from_dlpack(array)
    return found


def check_writable(who: str, tensors: dict[str, Tensor]) -> None:
    for path, tensor in tensors.items():
        repeats = any(size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.strides, strict=True))
        if tensor.is_read_only() or (repeats and tensor.size):
            raise ValueError(f"{who}: '{path}' is {'a broadcast view' if repeats else 'read-only'}: clone it")


def check_apart(who: str, tensors: dict[str, Tensor]) -> None:
    """Views with gaps may interleave, so only their first elements count."""
    spans = []
    for path, tensor in tensors.items():
        if tensor.size:
            reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.strides, strict=True))
            start = _core.address_of(tensor)
            spans.append((start, start + (bytes_of(tensor) if reach + 1 == tensor.size else 1), path))
    reached, holder = 0, ""
    for start, end, path in sorted(spans):
        if start < reached:
            raise ValueError(f"{who}: '{holder}' and '{path}' share memory: list a tied parameter once")
        reached, holder = end, path


def bytes_of(tensor: Tensor) -> int:
    bits = {DType.boolean: 8, DType.f8e4m3: 8, DType.f8e5m2: 8}.get(tensor.dtype) or tensor.dtype.name.lstrip("biuf")
    return tensor.size * int(bits) // 8
