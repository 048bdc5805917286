"""Products and norms, in the forms that the ONNX importer gives them."""

from typing import Any

import numpy as np

from .. import _core as rb
from .._core import DType, Tensor
from .sizes import Extent
from .table import FLOATS, lowers, scaled, widened

lowers("mm bmm")(rb.matmul)
lowers("matmul", whole=True)(rb.matmul)


@lowers("linear", whole=True)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = rb.matmul(x, rb.transpose(weight) if weight.ndim > 1 else weight)
    return product if bias is None else product + bias


@lowers("addmm baddbmm", operands="result")
def add_product(x: Tensor, a: Tensor, b: Tensor, beta: Any, alpha: Any) -> Any:
    if x.dtype not in FLOATS:  # PyTorch cuts them to integers
        beta, alpha = (int(factor) if isinstance(factor, float) else factor for factor in (beta, alpha))
    product = scaled(rb.matmul(a, b), alpha)
    return product if not isinstance(beta, Tensor) and beta == 0 else product + scaled(x, beta)


def statistics(x: Tensor, axes: list[int], epsilon: float, keeps: bool) -> list[Tensor]:
    wide = widened(x)
    return [rb.mean(wide, axes, keepdims=keeps), rb.rsqrt(rb.variance(wide, axes, keepdims=keeps) + epsilon)]


@lowers("layer_norm", whole=True)
def layer_norm(x: Tensor, shape: list[Extent], scale: Any, bias: Any, epsilon: float, *_: Any) -> Tensor:
    return rb.layer_norm(x, scale=scale, bias=bias, epsilon=epsilon, first_axis=-len(shape))


@lowers("native_layer_norm")
def layer_norm_and_statistics(x: Tensor, shape: list[Extent], scale: Any, bias: Any, epsilon: float) -> list[Tensor]:
    return [layer_norm(x, shape, scale, bias, epsilon), *statistics(x, list(range(-len(shape), 0)), epsilon, True)]


@lowers("rms_norm", whole=True)
def rms_norm(x: Tensor, shape: list[Extent], scale: Any, epsilon: float | None) -> Tensor:
    if epsilon is None:
        epsilon = float(np.finfo(np.float64 if x.dtype == DType.f64 else np.float32).eps)
    return rb.rms_norm(x, scale=scale, epsilon=epsilon, first_axis=-len(shape))


@lowers("group_norm", whole=True)
def group_norm(x: Tensor, groups: int, scale: Any, bias: Any, epsilon: float, *_: Any) -> Tensor:
    return rb.group_norm(x, int(groups), scale=scale, bias=bias, epsilon=epsilon)


@lowers("native_group_norm")
def group_norm_and_statistics(
    x: Tensor, scale: Any, bias: Any, batch: Extent, channels: Extent, area: Extent, groups: int, epsilon: float
) -> list[Tensor]:
    grouped = rb.reshape_to(x, [batch, groups, channels // groups * area])
    return [group_norm(x, groups, scale, bias, epsilon), *statistics(grouped, [2], epsilon, False)]


@lowers("_native_batch_norm_legit_no_training _batch_norm_no_update", results=1)
def batch_norm(x: Tensor, scale: Any, bias: Any, mean: Tensor, variance: Tensor, _: float, epsilon: float) -> Tensor:
    return rb.batch_norm(x, mean, variance, scale=scale, bias=bias, epsilon=epsilon)
