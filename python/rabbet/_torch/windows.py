"""Convolutions, pools and upsampling."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import _core as rb
from .._core import DType, Size, Tensor
from .sizes import Extent, along, shape_of
from .table import compute_dtype, lowers, of_floats, widened

CUBIC_A = -0.75


@lowers("convolution")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    more: Any,
    groups: Any,
) -> Tensor:
    window = {"stride": stride, "padding": padding, "dilation": dilation, "output_padding": more if transposed else 0}
    y = rb.conv(x, weight, groups=int(groups), transposed=transposed, **window)
    return y if bias is None else y + along(bias, 0, x.ndim - 1)


def pooled(pool: Callable[..., Tensor], axes: int, x: Tensor, window: Any, stride: Any, **options: Any) -> Tensor:
    if x.ndim == axes + 1:  # it has no batch
        return rb.squeeze(pooled(pool, axes, rb.unsqueeze(x, 0), window, stride, **options), 0)
    return pool(x, window, stride=stride or None, **options)


def max_pool(axes: int, x: Tensor, window: Any, stride: Any, padding: Any, dilation: Any, ceils: bool) -> Tensor:
    return pooled(rb.max_pool, axes, x, window, stride, padding=padding, dilation=dilation, ceil_mode=ceils)


def max_pool_with_indices(axes: int, x: Tensor, *options: Any) -> list[Tensor]:
    """An index is that of the first maximum in its window, or of the last NaN."""
    maxima = max_pool(axes, x, *options)
    window, stride, padding, dilation = (
        [*map(int, given)] * axes for given in (options[0], options[1] or options[0], *options[2:4])
    )
    *planes, image, places = (*shape_of(x)[:-axes], shape_of(x)[-axes:], shape_of(maxima)[-axes:])
    cells: Any = 0
    inside: Any = True
    for axis, size in enumerate(map(int, image)):
        starts = along(rb.count_to(places[axis]) * stride[axis] - padding[axis], axis, 2 * axes)
        position = starts + along(rb.arange(window[axis]) * dilation[axis], axes + axis, 2 * axes)
        cells, inside = cells * size + rb.clip(position, 0, size - 1), inside & (position >= 0) & (position < size)
    values = rb.take(rb.reshape_to(x, [*planes, math.prod(image)]), cells, -1)
    is_largest = inside & (values == rb.reshape_to(maxima, [*shape_of(maxima), *[1] * axes]))
    taps = list(range(-axes, 0))
    first = rb.min(rb.where(is_largest, cells, rb.tensor_of(math.prod(image))), taps)
    return [maxima, rb.where(maxima != maxima, rb.max(rb.where(inside & (values != values), cells, 0), taps), first)]


def average_pool(
    axes: int, x: Tensor, window: Any, stride: Any, padding: Any, ceils: bool, counts: bool, *_: Any
) -> Tensor:
    return pooled(rb.average_pool, axes, x, window, stride, padding=padding, ceil_mode=ceils, count_padding=counts)


def is_plain_average(x: Any, *options: Any) -> bool:
    return of_floats(x) and (len(options) < 6 or options[5] is None)  # it has no divisor of its own


def adaptive_pool(is_max: bool, axes: int, x: Tensor, wanted: list[Extent]) -> Tensor:
    counts = ([*map(int, wanted)] * axes)[:axes]
    if set(counts) == {1}:
        return (rb.max if is_max else rb.mean)(x, list(range(-axes, 0)), keepdims=True)
    sizes = list(map(int, shape_of(x)[-axes:]))
    if all(count and size % count == 0 for size, count in zip(sizes, counts, strict=True)):
        window = [size // count for size, count in zip(sizes, counts, strict=True)]
        return x if sizes == counts else pooled(rb.max_pool if is_max else rb.average_pool, axes, x, window, None)
    for axis, size, count in zip(range(x.ndim - axes, x.ndim), sizes, counts, strict=True):
        starts, stops = np.arange(count) * size // count, -(np.arange(1, count + 1) * -size // count)
        cells = starts[:, None] + np.arange((stops - starts).max(initial=1))
        values = rb.take(widened(x), rb.tensor(np.minimum(cells, stops[:, None] - 1)), axis)
        if is_max:
            x = rb.max(values, axis + 1)
        else:
            inside = rb.reshape(rb.tensor(cells < stops[:, None]), [*cells.shape, *[1] * (x.ndim - axis - 1)])
            x = rb.sum(rb.where(inside, values, 0), axis + 1) / along(
                rb.tensor(stops - starts, values.dtype), axis, x.ndim
            )
    return x


def upsample(mode: str, x: Tensor, sizes: list[Extent] | None, aligns: bool, factors: list[float] | None) -> Tensor:
    """Axis by axis, with the first last: the largest gather then moves whole rows."""
    shape = shape_of(x)
    for axis in reversed(range(2, x.ndim)):
        size, factor = shape[axis], factors[axis - 2] if factors else None
        if mode.startswith("nearest") and isinstance(size, Size) and factor and factor == int(factor):
            shape[axis] = size * int(factor)  # which leaves the size free
            x = rb.take(x, rb.count_to(shape[axis]) // int(factor), axis)
            continue
        count = shape[axis] = int(sizes[axis - 2]) if sizes else math.floor(int(size) * (factor or 1))
        if size in (count, 1):
            continue
        terms = []
        for cells, weights in taps(mode, int(size), count, aligns, factor, x.dtype):
            term = rb.take(x, rb.tensor(np.clip(cells, 0, int(size) - 1).astype(np.int64)), axis)
            terms.append(
                term if weights is None else term * along(rb.tensor(weights, compute_dtype(x.dtype)), axis, x.ndim)
            )
        x = functools.reduce(rb.add, terms)
    return rb.expand_to(x, shape)


def taps(mode: str, size: int, count: int, aligns: bool, factor: float | None, dtype: DType) -> list[tuple[Any, Any]]:
    """The cells that each position reads, and their weights. PyTorch's rounding decides which cell is nearest."""
    real: Any = np.float64 if dtype == DType.f64 and not mode.startswith("nearest") else np.float32
    positions = np.arange(count, dtype=real)
    scale = (
        real(size - 1) / real(max(count - 1, 1)) if aligns else real(1 / factor) if factor else real(size) / real(count)
    )
    if mode == "nearest":
        return [(np.floor(positions * scale), None)]
    if mode == "nearest-exact":
        return [(np.floor((positions + real(0.5)) * scale), None)]
    sources = positions * scale if aligns else (positions + real(0.5)) * scale - real(0.5)
    if mode == "linear":
        sources = np.maximum(sources, 0)
    below = np.floor(sources)
    part = sources - below
    if mode == "linear":
        return [(below, 1 - part), (below + 1, part)]
    near = [((CUBIC_A + 2) * distance - (CUBIC_A + 3)) * distance**2 + 1 for distance in (part, 1 - part)]
    far = [CUBIC_A * (((distance - 5) * distance + 8) * distance - 4) for distance in (1 + part, 2 - part)]
    return [(below + step, weights) for step, weights in enumerate([far[0], *near, far[1]], -1)]


def is_plain_resize(x: Any, *options: Any) -> bool:
    """PyTorch's kernels disagree where a fraction leaves a size as it is, or just doubles it."""
    pairs = zip(x.shape[2:], options[-1] or [], strict=False)
    is_plain = not any(1 < factor < 3 and factor % 1 and size * (factor % 1) < 1 for size, factor in pairs)
    return is_plain and (len(options) == 2 or of_floats(x))


def nearest(mode: str, x: Tensor, sizes: list[Extent] | None, factors: list[float] | None) -> Tensor:
    return upsample(mode, x, sizes, False, factors)


lowers_resize = functools.partial(lowers, whole=True, linear=True, takes=is_plain_resize)

for axes, linear in enumerate(["linear", "bilinear", "trilinear"], 1):
    lowers(f"max_pool{axes}d", whole=True)(functools.partial(max_pool, axes))
    lowers(f"avg_pool{axes}d", whole=axes == 1, linear=True, takes=is_plain_average)(
        functools.partial(average_pool, axes)
    )
    lowers(f"adaptive_avg_pool{axes}d", whole=True, linear=True)(functools.partial(adaptive_pool, False, axes))
    lowers_resize(f"upsample_nearest{axes}d.vec")(functools.partial(nearest, "nearest"))
    lowers_resize(f"_upsample_nearest_exact{axes}d.vec")(functools.partial(nearest, "nearest-exact"))
    lowers_resize(f"upsample_{linear}{axes}d.vec")(functools.partial(upsample, "linear"))
for axes in (2, 3):
    lowers(f"max_pool{axes}d_with_indices")(functools.partial(max_pool_with_indices, axes))
    lowers(f"_adaptive_avg_pool{axes}d")(functools.partial(adaptive_pool, False, axes))
    lowers(f"adaptive_max_pool{axes}d", results=1)(functools.partial(adaptive_pool, True, axes))
lowers_resize("upsample_bicubic2d.vec")(functools.partial(upsample, "cubic"))
