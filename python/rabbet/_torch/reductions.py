"""Reductions, scans and sorts."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import _core as rb
from .._core import DType, Tensor
from .sizes import Extent, shape_of, with_axis
from .table import lowers, operand, widened

Axes = int | list[int] | None


def named(x: Tensor, axes: Axes) -> Any:
    """To PyTorch an empty list is all axes."""
    return None if axes == [] or x.ndim == 0 else axes


def reducing(reduction: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, axes=None, keeps=False, *_: reduction(x, named(x, axes), keepdims=keeps)


def of_everything(reduction: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, *_: reduction(x)


lowers("sum.dim_IntList", operands="result")(reducing(rb.sum))
lowers("mean.dim", operands="result")(reducing(rb.mean))
lowers("prod.dim_int", operands="result")(reducing(rb.prod))
lowers("mean", operands="result")(of_everything(rb.mean))
lowers("prod", operands="result")(of_everything(rb.prod))
lowers("amax max")(reducing(rb.max))
lowers("amin min")(reducing(rb.min))
lowers("argmax")(reducing(rb.argmax))
lowers("argmin")(reducing(rb.argmin))
lowers("max.dim")(lambda *given: [reducing(rb.max)(*given), reducing(rb.argmax)(*given)])
lowers("min.dim")(lambda *given: [reducing(rb.min)(*given), reducing(rb.argmin)(*given)])
# Here an empty list is no axes.
lowers("any any.dim any.dims")(lambda x, axes=None, keeps=False: rb.any(x, axes if x.ndim else None, keepdims=keeps))
lowers("all all.dim all.dims")(lambda x, axes=None, keeps=False: rb.all(x, axes if x.ndim else None, keepdims=keeps))


@lowers("var.correction var.dim")
def variance(x: Tensor, axes: Axes, correction: float | None, keeps: bool) -> Tensor:
    return rb.variance(x, named(x, axes), keepdims=keeps, correction=1 if correction is None else float(correction))


@lowers("var_mean.correction")
def variance_and_mean(x: Tensor, axes: Axes, correction: float | None, keeps: bool) -> list[Tensor]:
    return [variance(x, axes, correction, keeps), rb.mean(x, named(x, axes), keepdims=keeps)]


@lowers("linalg_vector_norm", typed=True)
def norm(dtype: DType, x: Tensor, order: float, axes: Axes, keeps: bool = False, *_: Any) -> Tensor:
    x, total = widened(operand(x, dtype)), reducing(rb.sum)
    if math.isinf(order):
        return reducing(rb.max if order > 0 else rb.min)(abs(x), axes, keeps)
    if order in (0, 1):
        return total(abs(x) if order else x != 0, axes, keeps)
    if order == 2:
        return rb.sqrt(total(rb.square(x), axes, keeps))
    return total(abs(x) ** order, axes, keeps) ** (1 / order)


@lowers("_cdist_forward", typed=True)
def distances(dtype: DType, a: Tensor, b: Tensor, order: float, *_: Any) -> Tensor:
    return norm(dtype, rb.unsqueeze(a, -2) - rb.unsqueeze(b, -3), order, -1)


@lowers("_pdist_forward", typed=True)
def distances_within(dtype: DType, x: Tensor, order: float) -> Tensor:
    first, second = (rb.take(x, rb.tensor(rows)) for rows in np.triu_indices(int(shape_of(x)[0]), 1))
    return norm(dtype, first - second, order, -1)


def shaped_as(x: Tensor, result: Tensor) -> Tensor:
    """Undoes `with_axis`."""
    return result if x.ndim else rb.reshape(result, ())


@lowers("cumsum", operands="result")
def cumsum(x: Tensor, axis: int, *_: Any) -> Tensor:
    return shaped_as(x, rb.cumsum(with_axis(x), axis))


@lowers("_softmax", operands="result")
def softmax(x: Tensor, axis: int, *_: Any) -> Tensor:
    return shaped_as(x, rb.softmax(with_axis(x), axis))


@lowers("_log_softmax", operands="result")
def log_softmax(x: Tensor, axis: int, *_: Any) -> Tensor:
    return shaped_as(x, rb.log_softmax(with_axis(x), axis))


@lowers("sort")
def sort(x: Tensor, axis: int, descending: bool) -> list[Tensor]:
    return [shaped_as(x, order(with_axis(x), axis, descending=descending)) for order in (rb.sort, rb.argsort)]


lowers("sort.stable")(lambda x, _, axis, descending: sort(x, axis, descending))


@lowers("topk")
def top_k(x: Tensor, count: Extent, axis: int, largest: bool, *_: Any) -> list[Tensor]:
    return [shaped_as(x, part) for part in rb.top_k(with_axis(x), int(count) if x.ndim else 1, axis, largest=largest)]
