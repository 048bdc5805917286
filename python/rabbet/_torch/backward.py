"""Backward operators, mostly as Rabbet's gradients of the forward ones, and batch norm in training mode."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from .. import _core as rb
from .._core import Tensor
from .._gradients import vjp
from .layers import statistics
from .sizes import along, shape_of
from .table import compute_dtype, lowers, scalar, widened
from .windows import adaptive_pool, average_pool, convolution, is_plain_average, max_pool

BATCH_NORM_TRAINING = "_native_batch_norm_legit_functional"


def gradients(
    forward: Callable[..., Tensor], arguments: Sequence[Any], places: Sequence[int], dy: Tensor
) -> tuple[Tensor, ...]:
    """By the arguments at these places. The engine prunes the forward work that they do not need."""

    def of_primals(*primals: Tensor) -> Tensor:
        chosen = dict(zip(places, primals, strict=True))
        return rb.cast(forward(*(chosen.get(place, given) for place, given in enumerate(arguments))), dy.dtype)

    return vjp(of_primals, [arguments[place] for place in places], dy)[1]


@lowers("convolution_backward")
def convolution_backward(dy: Tensor, x: Tensor, weight: Tensor, _: Any, *options: Any) -> list[Tensor]:
    bias = rb.expand_to(scalar(0, dy.dtype), shape_of(dy)[1:2])
    return list(gradients(convolution, [x, weight, bias, *options[:-1]], range(3), dy))


def count_per_channel(x: Tensor) -> int:
    return math.prod([x.shape[0], *x.shape[2:]])


@lowers(BATCH_NORM_TRAINING, takes=lambda *arguments: arguments[5])
def batch_norm_training(x: Tensor, scale: Any, bias: Any, *options: Any) -> list[Tensor]:
    old_mean, old_variance, _, momentum, epsilon = options
    found = [rb.zeros(x.shape[1:2], compute_dtype(x.dtype)) for _ in range(2)]
    rb.batch_norm_training(x, *found, momentum=1)
    # In this shape, and ahead of the result, the work on the statistics joins the kernel that takes them.
    mean, unbiased, *stored = (along(widened(values), 1, x.ndim) for values in (*found, old_mean, old_variance))
    inverse = rb.rsqrt(unbiased * (1 - 1 / count_per_channel(x)) + epsilon)
    moved = [old * (1 - momentum) + new * momentum for old, new in zip(stored, (mean, unbiased), strict=True)]
    y = rb.batch_norm_training(x, scale=scale, bias=bias, epsilon=epsilon)
    return [y, *(rb.reshape(values, [-1]) for values in (mean, inverse, *moved))]


@lowers("native_batch_norm_backward")
def batch_norm_backward(dy: Tensor, x: Tensor, scale: Any, *options: Any) -> list[Tensor]:
    """Rabbet's own rule would take the batch's statistics again."""
    old_mean, old_variance, mean, inverse, trains, epsilon, _ = options
    others = [0, *range(2, x.ndim)]
    if not trains:
        mean, inverse = old_mean, rb.rsqrt(widened(old_variance) + epsilon)
    elif mean.dtype != compute_dtype(x.dtype):  # on the CPU they were saved in 16 bits
        mean, inverse = statistics(x, others, epsilon, False)
    mean, inverse = (along(widened(values), 1, x.ndim) for values in (mean, inverse))
    total = functools.partial(rb.sum, axis=others, keepdims=True)
    centred = x - mean
    of_bias, of_scale = total(widened(dy)), total(dy * centred) * inverse
    gain = inverse if scale is None else inverse * along(scale, 1, x.ndim)
    dx, share = dy * gain, 1 / max(count_per_channel(x), 1)
    if trains:
        dx = dx - centred * (gain * of_scale * inverse * share) - gain * of_bias * share
    return [dx, rb.reshape(of_scale, [-1]), rb.reshape(of_bias, [-1])]


def pool_backward(pool: Callable[..., Tensor], axes: int, dy: Tensor, *arguments: Any) -> Tensor:
    return gradients(functools.partial(pool, axes), arguments, [0], dy)[0]


def max_pool_backward(axes: int, dy: Tensor, *arguments: Any) -> Tensor:
    return pool_backward(max_pool, axes, dy, *arguments[:-1])  # it finds the indices again


def adaptive_pool_backward(is_max: bool, axes: int, dy: Tensor, x: Tensor) -> Tensor:
    return gradients(adaptive_pool, [is_max, axes, x, shape_of(dy)[-axes:]], [2], dy)[0]


for axes in (2, 3):
    lowers(f"max_pool{axes}d_with_indices_backward")(functools.partial(max_pool_backward, axes))
    lowers(f"_adaptive_avg_pool{axes}d_backward")(functools.partial(adaptive_pool_backward, False, axes))
    lowers(f"avg_pool{axes}d_backward", takes=lambda _, *arguments: is_plain_average(*arguments))(
        functools.partial(pool_backward, average_pool, axes)
    )
