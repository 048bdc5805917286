"""Operators that read or write where indices say."""

import math
from typing import Any

import torch

from .. import _core as rb
from .._core import DType, Tensor
from .sizes import Extent, along, broadcast_shape, shape_of, with_axis
from .table import FLOATS, lowers, scalar

MASKS = (torch.bool, torch.uint8)
REDUCTIONS = {"sum": "add", "mean": "add", "prod": "multiply", "amax": "maximum", "amin": "minimum"}


@lowers("embedding")
def embedding(table: Tensor, indices: Tensor, *_: Any) -> Tensor:
    return rb.take(table, indices, 0)


@lowers("index_select")
def index_select(x: Tensor, axis: int, indices: Tensor) -> Tensor:
    taken = rb.take(with_axis(x), with_axis(indices), axis)
    return taken if x.ndim else rb.reshape(taken, ())


def front(x: Tensor, shape: list[Extent], but: int | None = None) -> Tensor:
    """PyTorch's indices cover the front of the data, where Rabbet's would broadcast."""
    for axis, (size, wanted) in enumerate(zip(shape_of(x), shape, strict=True)):
        if axis != but and size != wanted:
            x = rb.slice_between(x, axis, 0, wanted)
    return x


def has_equal_ranks(x: Any, _: int, indices: Any, *__: Any) -> bool:
    """They may differ where there are no indices."""
    return bool(max(x.ndim, 1) == max(indices.ndim, 1))


@lowers("gather", takes=has_equal_ranks)
def gather(x: Tensor, axis: int, indices: Tensor, *_: Any) -> Tensor:
    x, places = with_axis(x), with_axis(indices)
    gathered = rb.gather(front(x, shape_of(places), axis % x.ndim), places, axis)
    return gathered if indices.ndim else rb.reshape(gathered, ())


@lowers("scatter.src scatter.value", takes=has_equal_ranks)
def scatter(x: Tensor, axis: int, indices: Tensor, source: Any, mode: str = "replace") -> Tensor:
    if x.ndim == 0:
        return rb.reshape(scatter(with_axis(x), axis, indices, source, mode), ())
    indices = with_axis(indices)
    shape = shape_of(indices)
    for other, size in enumerate(shape_of(x)):
        if other != axis % x.ndim and size != shape[other]:
            written = scatter(rb.slice_between(x, other, 0, shape[other]), axis, indices, source, mode)
            return rb.concat([written, rb.slice_between(x, other, shape[other], size)], other)
    if isinstance(source, Tensor):
        return rb.scatter(x, indices, front(with_axis(source), shape), axis, mode=mode)
    return rb.scatter(x, indices, rb.expand_to(scalar(source, x.dtype), shape), axis, mode=mode)


@lowers("scatter_add", takes=has_equal_ranks)
def scatter_add(x: Tensor, axis: int, indices: Tensor, source: Tensor) -> Tensor:
    return scatter(x, axis, indices, source, "add")


@lowers("scatter_reduce.two", takes=has_equal_ranks)
def scatter_reduce(x: Tensor, axis: int, indices: Tensor, source: Tensor, reduction: str, keeps_own: bool) -> Tensor:
    mode = REDUCTIONS[reduction]
    if not keeps_own:  # any of the updates will do to start a maximum from
        x = scatter(x, axis, indices, {"add": 0, "multiply": 1}.get(mode, source))
    total = scatter(x, axis, indices, source, mode)
    if reduction != "mean":
        return total
    counts = rb.maximum(scatter(rb.expand_to(rb.tensor_of(int(keeps_own)), shape_of(x)), axis, indices, 1, "add"), 1)
    return total / rb.cast(counts, x.dtype) if x.dtype in FLOATS else total // counts


def flat_positions(indices: list[Tensor], sizes: list[Extent]) -> Tensor:
    """Row-major positions. One that is out of range on any axis stays out of range."""
    if len(indices) == 1:
        return indices[0]
    flat: Any = 0
    valid: Any = True
    for given, size in zip(indices, map(rb.tensor_of, sizes), strict=True):
        index = rb.where(given < 0, given + size, given)
        flat, valid = flat * size + index, valid & (index >= 0) & (index < size)
    return rb.where(valid, flat, rb.tensor_of(math.prod(sizes)))


class Indexed:
    """`rows` is x with the indexed axes merged into `axis`, where NumPy's rule puts the axes of the indices."""

    def __init__(self, x: Tensor, indices: list[Tensor | None]) -> None:
        named = [axis for axis, index in enumerate(indices) if index is not None]
        others = [axis for axis in range(x.ndim) if axis not in named]
        self.axis = named[0] if named[-1] - named[0] < len(named) else 0
        self.order = [*others[: self.axis], *named, *others[self.axis :]]
        self.shape = shape_of(rb.permute(x, self.order))
        end = self.axis + len(named)
        self.before, sizes, self.after = self.shape[: self.axis], self.shape[self.axis : end], self.shape[end:]
        self.rows = rb.reshape_to(rb.permute(x, self.order), [*self.before, math.prod(sizes), *self.after])
        self.positions = flat_positions([index for index in indices if index is not None], sizes)


def has_no_mask(_: Any, indices: list[Any], *__: Any) -> bool:
    """A mask makes a shape depend on data."""
    return all(index is None or index.dtype not in MASKS for index in indices)


@lowers("index.Tensor _unsafe_index.Tensor", takes=has_no_mask)
def index(x: Tensor, indices: list[Tensor | None]) -> Tensor:
    indexed = Indexed(x, indices)
    return rb.take(indexed.rows, indexed.positions, indexed.axis)


def is_plain_put(x: Any, indices: list[Any], values: Any, _: bool) -> bool:
    fills = values.ndim == 0 and all(index is None for index in indices[:-1]) and indices[-1].dtype == torch.bool
    return bool(fills or (has_no_mask(x, indices) and x.ndim > 0))


@lowers("index_put _unsafe_index_put", takes=is_plain_put)
def index_put(x: Tensor, indices: list[Tensor | None], values: Tensor, accumulates: bool) -> Tensor:
    values = rb.cast(values, x.dtype)
    if (mask := indices[-1]) is not None and mask.dtype == DType.boolean:
        mask = rb.reshape_to(mask, [*shape_of(mask), *[1] * (x.ndim - mask.ndim - len(indices) + 1)])
        return rb.where(mask, x + values if accumulates else values, x)
    at = Indexed(x, indices)
    picks = shape_of(at.positions)
    shape = [*at.before, *picks, *at.after]
    values = rb.expand_to(values, broadcast_shape([shape, shape_of(values)]))
    updates = rb.reshape_to(values, [*at.before, math.prod(picks), *at.after])
    places = along(rb.reshape_to(at.positions, [math.prod(picks)]), at.axis, at.rows.ndim)
    rows = rb.scatter(at.rows, places, updates, at.axis, mode="add" if accumulates else "replace")
    return rb.permute(rb.reshape_to(rows, at.shape), sorted(range(x.ndim), key=at.order.__getitem__))


@lowers("masked_scatter")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    shape = broadcast_shape([shape_of(x), shape_of(mask)])
    flags = rb.reshape_to(rb.expand_to(mask, shape), [math.prod(shape)])
    # The element in front is for the places before the first true one, and for an empty source.
    values = rb.pad(rb.reshape_to(source, [math.prod(shape_of(source))]), [1], [0])
    return rb.where(mask, rb.reshape_to(rb.take(values, rb.cumsum(flags)), shape), x)
