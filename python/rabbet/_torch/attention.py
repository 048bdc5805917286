"""Attention, and the layers of torch.nn that are one operator in evaluation mode."""

import contextlib
import functools
import math
from typing import Any

import torch
from torch.fx import Node

from .. import _core as rb
from .._core import DType, Error, Size, Tensor
from .layers import linear
from .sizes import Extent, along, broadcast_shape, shape_of
from .table import arguments_of, is_view, lowers, name_of, of_floats, scalar, value_of

PADDING_MASK = 1  # of the kinds that the fused layers take, the one of [batch, keys]


def repeated_heads(x: Tensor, heads: Extent) -> Tensor:
    *batch, groups, length, size = shape_of(x)
    if groups == heads:
        return x
    spread = rb.expand_to(rb.unsqueeze(x, -3), [*batch, groups, heads // groups, length, size])
    return rb.reshape_to(spread, [*batch, heads, length, size])


def is_always_true(condition: Tensor) -> bool:
    """Only if constants show it. Asking would pin a length."""
    if not any(isinstance(size, Size) for size in shape_of(condition)):
        with contextlib.suppress(Error):  # it depends on an argument
            return bool(rb.all(condition))
    return False


def is_plain_attention(q: Any, k: Any, v: Any, mask: Any, dropout: float, *_: Any) -> bool:
    return of_floats(q) and isinstance(dropout, int | float) and dropout == 0


def is_finite(node: Node, most: float) -> bool:
    """Whether a bias is made of products and of numbers up to `most`, as that of relative positions often is.

    Such a bias cannot hide all of a query's keys, and it is as large as the scores, so it would be costly to search.
    """
    name = name_of(node.target)
    if name == "where.self":
        return is_finite(node.args[1], most) and is_finite(node.args[2], most)
    if name == "scalar_tensor":
        return isinstance(node.args[0], int | float) and abs(node.args[0]) <= most
    if name in ("mul.Tensor", "div.Tensor") and isinstance(factor := node.args[1], int | float):
        return 0 < abs(factor) < math.inf and is_finite(node.args[0], 0)
    return is_finite(node.args[0], most) if is_view(node) or name == "clone" else name in ("mm", "bmm", "matmul")


def with_one_batch(q: Tensor, k: Tensor, v: Tensor, grouped: bool) -> list[Tensor]:
    if grouped:
        k, v = (repeated_heads(x, shape_of(q)[-3]) for x in (k, v))
    batch = broadcast_shape([shape_of(x)[:-2] for x in (q, k, v)])
    return [rb.expand_to(x, [*batch, *shape_of(x)[-2:]]) for x in (q, k, v)]


def bias_of(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool) -> Tensor | None:
    zero, bias = scalar(0, q.dtype), mask
    if mask is not None and mask.dtype == DType.boolean:
        bias = rb.where(mask, zero, -math.inf)
    if causal:
        is_past = rb.count_to(shape_of(k)[-2]) <= along(rb.count_to(shape_of(q)[-2]), 0, 2)
        bias = rb.where(is_past, zero if bias is None else bias, -math.inf)
    return bias


def trained_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *options: Any) -> Tensor:
    _, causal, scale, grouped = options
    q, k, v = with_one_batch(q, k, v, grouped)
    if mask is None or (bias := bias_of(q, k, mask, causal)) is None:
        return rb.attention(q, k, v, causal=causal, scale=scale)
    # A query that sees no key gives zeros. Meanwhile it sees them all, or its NaNs would reach the gradients.
    sees = rb.any(bias != -math.inf, -1 if bias.ndim else None, keepdims=True)
    return rb.where(sees, rb.attention(q, k, v, mask=rb.where(sees, bias, 0), scale=scale), 0)


@lowers("scaled_dot_product_attention", whole=True, takes=is_plain_attention, sees_node=True)
def attention(node: Node, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *options: Any) -> Tensor:
    _, causal, scale, grouped = options
    q, k, v = with_one_batch(q, k, v, grouped)
    bias = bias_of(q, k, mask, causal)
    result = rb.biased_attention(q, k, v, bias, 1 / math.sqrt(max(int(shape_of(q)[-1]), 1)) if scale is None else scale)
    if mask is None or bias is None:
        return result
    source = arguments_of(node, lambda operand: operand)[3]
    if mask.dtype != DType.boolean and is_finite(source, torch.finfo(value_of(source).dtype).max):
        return result
    # A query that sees no key gives zeros. Asking the mask, and not the result, lets a real NaN through.
    sees = rb.any(bias != -math.inf, -1 if bias.ndim else None, keepdims=True)
    return result if is_always_true(sees) else rb.where(sees, result, 0)


@lowers("_native_multi_head_attention")
def multi_head(q: Tensor, k: Tensor, v: Tensor, width: int, heads: int, *rest: Any) -> list[Tensor]:
    weight, bias, out_weight, out_bias, mask, _, averages, mask_kind = rest

    def projected(x: Tensor, part: int) -> Tensor:
        rows = slice(part * width, (part + 1) * width)
        apart = rb.reshape_to(linear(x, weight[rows], bias[rows]), [*shape_of(x)[:2], heads, width // heads])
        return rb.transpose(apart, 1, 2)

    shape, scale = shape_of(q), 1 / math.sqrt(width // heads)
    q, k, v = map(projected, (q, k, v), range(3))
    scores = rb.matmul(q, rb.transpose(k)) * scale  # only for a caller who wants the weights
    if mask is not None:  # whatever is not 0 hides a key
        mask = rb.where(mask, -math.inf, scalar(0, q.dtype))
        mask = rb.unsqueeze(rb.unsqueeze(mask, 1), 1) if mask_kind == PADDING_MASK else mask
        scores = scores + mask
    joined = rb.reshape_to(rb.transpose(rb.biased_attention(q, k, v, mask, scale), 1, 2), shape)
    return [linear(joined, out_weight, out_bias), rb.mean(rb.softmax(scores), 1) if averages else rb.softmax(scores)]


@lowers("_transformer_encoder_layer_fwd")
def encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    projections, (uses_gelu, norms_first, epsilon), norms, dense = rest[:4], rest[4:7], rest[7:11], rest[11:15]
    mask, mask_kind = rest[15:]

    def attend(y: Tensor) -> Tensor:
        return multi_head(y, y, y, width, heads, *projections, mask, False, False, mask_kind)[0]

    def feed_forward(y: Tensor) -> Tensor:
        return linear((rb.gelu if uses_gelu else rb.relu)(linear(y, *dense[:2])), *dense[2:])

    for block, (scale, bias) in [(attend, norms[:2]), (feed_forward, norms[2:])]:
        norm = functools.partial(rb.layer_norm, scale=scale, bias=bias, epsilon=epsilon)
        x = x + block(norm(x)) if norms_first else norm(x + block(x))
    return x
