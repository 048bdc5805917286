"""Limits on a tree of gradients."""

from typing import Any

from .. import _core
from .._core import Tensor
from .._trees import map_arrays
from ._checks import WIDE, check_number, tensors_by_path


def global_norm(grads: Any) -> Tensor:
    """The Euclidean norm of all the elements, in f32 or wider."""
    tensors = tensors_by_path("global_norm", grads)
    if not tensors:
        raise ValueError("global_norm: the tree has no array in it")
    for path, tensor in tensors.items():
        if tensor.dtype not in WIDE:
            raise TypeError(f"global_norm: '{path}' holds {tensor.dtype.name}, but a gradient holds floats")
    return _core.sqrt(_core.sum(_core.stack([_core.sum(_core.square(widened(grad))) for grad in tensors.values()])))


def widened(grad: Tensor) -> Tensor:
    return _core.cast(grad, WIDE[grad.dtype])


def clip_by_norm(grads: Any, limit: float) -> Any:
    """New gradients, scaled together so that their global norm is at most `limit`."""
    check_number("clip_by_norm", "limit", limit)
    scale = _core.minimum(limit / (global_norm(grads) + 1e-6), 1)

    def scaled(array: Any) -> Tensor:
        grad = array if isinstance(array, Tensor) else _core.from_dlpack(array)
        return _core.cast(widened(grad) * _core.cast(scale, WIDE[grad.dtype]), grad.dtype)

    return map_arrays(scaled, grads)


def clip_by_value(grads: Any, limit: float) -> Any:
    """New gradients, with each element between -limit and limit."""
    check_number("clip_by_value", "limit", limit)
    return map_arrays(lambda grad: _core.clip(grad, -limit, limit), grads)
