"""Views, and the copies that only move elements."""

import math
from itertools import accumulate, pairwise
from typing import Any

from .. import _core as rb
from .._core import DType, Tensor
from .sizes import Extent, along, is_one, shape_of
from .table import FLOATS, lowers, operand

lowers("view _unsafe_view view_copy")(rb.reshape_to)
lowers("unsqueeze")(rb.unsqueeze)
lowers("select.int")(rb.select_at)
lowers("permute permute_copy")(rb.permute)


@lowers("expand")
def expand(x: Tensor, shape: list[Extent], *_: Any) -> Tensor:
    own = [*[1] * (len(shape) - x.ndim), *shape_of(x)]
    return rb.expand_to(x, [old if new == -1 else new for old, new in zip(own, shape, strict=True)])


@lowers("squeeze.dim squeeze.dims")
def squeeze(x: Tensor, axes: int | list[int]) -> Tensor:
    named = {axis % max(x.ndim, 1) for axis in ([axes] if isinstance(axes, int) else axes)}
    return rb.reshape_to(x, [size for axis, size in enumerate(shape_of(x)) if not (axis in named and size == 1)])


@lowers("slice.Tensor")
def slice_of(x: Tensor, axis: int, start: Extent, stop: Extent, step: Extent = 1) -> Tensor:
    return rb.slice_between(
        x, axis, 0 if start is None else start, shape_of(x)[axis] if stop is None else stop, int(step)
    )


@lowers("split_with_sizes")
def split(x: Tensor, sizes: list[Extent], axis: int) -> list[Tensor]:
    return [rb.slice_between(x, axis, start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


@lowers("flip")
def flip(x: Tensor, axes: list[int]) -> Tensor:
    for axis in axes if x.ndim else []:
        x = rb.flip(x, axis)
    return x


@lowers("roll")
def roll(x: Tensor, shifts: list[Extent], axes: list[int]) -> Tensor:
    if not axes:
        return rb.reshape_to(roll(rb.reshape_to(x, [math.prod(shape_of(x))]), shifts, [0]), shape_of(x))
    for shift, axis in zip(shifts, axes, strict=True):
        if x.ndim and (size := shape_of(x)[axis]) != 0:
            cut = -shift - -shift // size * size
            x = rb.concat([slice_of(x, axis, cut, size), slice_of(x, axis, 0, cut)], axis)
    return x


@lowers("diagonal")
def diagonal(x: Tensor, offset: int, first: int, second: int) -> Tensor:
    axes = [first % x.ndim, second % x.ndim]
    matrices = rb.permute(x, [*(axis for axis in range(x.ndim) if axis not in axes), *axes])
    *batch, rows, columns = shape_of(matrices)
    count = max(min(rows + min(offset, 0), columns - max(offset, 0)), 0)
    start = offset if offset >= 0 else -offset * columns
    return slice_of(
        rb.reshape_to(matrices, [*batch, rows * columns]), -1, start, start + count * (columns + 1), columns + 1
    )


@lowers("diagonal_scatter", operands="result")
def diagonal_scatter(x: Tensor, source: Tensor, *which: int) -> Tensor:
    shape = shape_of(x)
    places = diagonal(rb.reshape_to(rb.count_to(math.prod(shape)), shape), *which)
    flat = [rb.reshape_to(values, [math.prod(shape_of(values))]) for values in (x, places, source)]
    return rb.reshape_to(rb.scatter(flat[0], flat[1], flat[2], 0), shape)


@lowers("unfold", takes=lambda x, *_: x.ndim > 0)
def unfold(x: Tensor, axis: int, size: Extent, step: Extent) -> Tensor:
    axis %= x.ndim
    starts = rb.count_to((shape_of(x)[axis] - size) // step + 1) * int(step)
    windows = rb.take(x, along(starts, 0, 2) + rb.count_to(size), axis)
    return rb.permute(windows, [*(other for other in range(windows.ndim) if other != axis + 1), axis + 1])


@lowers("cat", operands="result")
def concat(parts: list[Tensor], axis: int) -> Tensor:
    """A tensor of shape [0] may be joined with any."""
    rank = max(part.ndim for part in parts)
    kept = [part for part in parts if part.ndim == rank]
    return rb.concat(kept, axis if -rank <= axis < rank else 0)


@lowers("repeat")
def repeat(x: Tensor, counts: list[Extent]) -> Tensor:
    pairs = list(zip(counts, [*[1] * (len(counts) - x.ndim), *shape_of(x)], strict=True))
    apart = [pair[is_one(pair[0]) :] for pair in pairs]
    spread = rb.reshape_to(x, [size for pair in apart for size in (1, pair[-1])[-len(pair) :]])
    spread = rb.expand_to(spread, [size for pair in apart for size in pair])
    return rb.reshape_to(spread, [count * size for count, size in pairs])


def padded(x: Tensor, counts: list[Extent], mode: str, value: Any = 0) -> Tensor:
    """PyTorch's counts come in pairs, from the last axis back."""
    each = [*map(int, counts), *[0] * (2 * x.ndim - len(counts))]
    if mode == "constant" or min(each) >= 0:
        return rb.pad(x, each[-2::-2], each[::-2], mode=mode, value=value) if any(each) else x
    # Here PyTorch pads first, and then crops.
    return padded(padded(x, [max(count, 0) for count in each], mode), [min(count, 0) for count in each], "constant")


@lowers("constant_pad_nd")
def constant_pad(x: Tensor, counts: list[Extent], value: Any) -> Tensor:
    number = value if x.dtype in FLOATS else bool(value) if x.dtype == DType.boolean else operand(int(value), x.dtype)
    return padded(x, counts, "constant", number)


lowers("reflection_pad1d reflection_pad2d reflection_pad3d")(lambda x, counts: padded(x, counts, "reflect"))
lowers("replication_pad1d replication_pad2d replication_pad3d")(lambda x, counts: padded(x, counts, "edge"))


@lowers("slice_scatter", operands="result")
def slice_scatter(x: Tensor, source: Tensor, axis: int, start: Extent, stop: Extent, step: Extent) -> Tensor:
    axis %= x.ndim
    size, count = shape_of(x)[axis], shape_of(source)[axis]
    start = 0 if start is None else min(start, size) if start >= 0 else max(start + size, 0)
    if step != 1:
        return rb.scatter(x, along(rb.count_to(count) * int(step) + rb.tensor_of(start), axis, x.ndim), source, axis)
    return rb.concat([slice_of(x, axis, 0, start), source, slice_of(x, axis, start + count, None)], axis)


@lowers("select_scatter", operands="result")
def select_scatter(x: Tensor, source: Tensor, axis: int, index: Extent) -> Tensor:
    return slice_scatter(x, rb.unsqueeze(source, axis % x.ndim), axis, index, None, 1)
