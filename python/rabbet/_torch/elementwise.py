"""Elementwise operators, casts, and tensors made from nothing."""

import math
from typing import Any

from .. import _core as rb
from .._core import DType, Size, Tensor
from .sizes import Extent, shape_of
from .table import FLOATS, compute_dtype, lowers, scalar, scaled, widened

UNARY: dict[str, Any] = {
    **{name: getattr(rb, name) for name in ["abs", "acos", "acosh", "asin", "asinh", "atan", "atanh", "bitwise_not"]},
    **{name: getattr(rb, name) for name in ["ceil", "cos", "cosh", "erf", "exp", "expm1", "floor", "log", "log10"]},
    **{
        name: getattr(rb, name) for name in ["log1p", "log2", "reciprocal", "relu", "round", "rsqrt", "sigmoid", "silu"]
    },
    **{name: getattr(rb, name) for name in ["sin", "sinh", "sqrt", "tan", "tanh", "trunc"]},
    "neg": rb.negative,
    "hardsigmoid": rb.hard_sigmoid,
    "hardswish": rb.hard_swish,
}
BINARY: dict[str, Any] = {
    "atan2": rb.atan2,
    "maximum": rb.maximum,
    "minimum": rb.minimum,
    "fmod.Tensor fmod.Scalar": rb.fmod,
    "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor": rb.remainder,
    "bitwise_and.Tensor bitwise_and.Scalar": rb.bitwise_and,
    "bitwise_or.Tensor bitwise_or.Scalar": rb.bitwise_or,
    "bitwise_xor.Tensor bitwise_xor.Scalar": rb.bitwise_xor,
    "__lshift__.Tensor __lshift__.Scalar bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar": rb.left_shift,
    "__rshift__.Tensor __rshift__.Scalar bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar": rb.right_shift,
    "logical_and": rb.logical_and,
    "logical_or": rb.logical_or,
    "logical_xor": rb.logical_xor,
    "logical_not": rb.logical_not,
    "leaky_relu": rb.leaky_relu,
}
COMPARISONS: dict[str, Any] = {
    "eq": rb.equal,
    "ne": rb.not_equal,
    "lt": rb.less,
    "le": rb.less_equal,
    "gt": rb.greater,
    "ge": rb.greater_equal,
}

for names, function in (UNARY | BINARY).items():
    lowers(names, operands="result")(function)
for name, function in COMPARISONS.items():
    lowers(f"{name}.Tensor {name}.Scalar", operands="common")(function)
lowers("mul.Tensor mul.Scalar", operands="opmath")(rb.multiply)
lowers("div.Tensor div.Scalar", operands="opmath")(rb.divide)
lowers("exp2", operands="result")(lambda x: rb.pow(2, x))
lowers("fmax", operands="result")(lambda a, b: rb.where((a > b) | (b != b), a, b))
lowers("fmin", operands="result")(lambda a, b: rb.where((a < b) | (b != b), a, b))
lowers("isnan")(rb.isnan)
lowers("isinf")(rb.isinf)


@lowers("add.Tensor add.Scalar", operands="opmath")
def add(a: Any, b: Any, alpha: Any) -> Tensor:
    return rb.add(a, scaled(b, alpha))


@lowers("sub.Tensor sub.Scalar", operands="opmath")
def subtract(a: Any, b: Any, alpha: Any) -> Tensor:
    return rb.subtract(a, scaled(b, alpha))


@lowers("floor_divide floor_divide.Scalar div.Tensor_mode div.Scalar_mode", operands="opmath", typed=True)
def divide(dtype: DType, a: Any, b: Any, rounding: str | None = "floor") -> Tensor:
    if dtype != compute_dtype(dtype) and not isinstance(b, Tensor):  # Rabbet would round the number
        b = scalar(b, compute_dtype(dtype))
    return {None: rb.divide, "floor": rb.floor_divide, "trunc": rb.trunc_divide}[rounding](a, b)


@lowers("pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar", operands="result")
def power(base: Any, exponent: Any) -> Tensor:
    if isinstance(exponent, float) and abs(exponent) == 0.5:  # as PyTorch does, which differs for -inf
        return rb.sqrt(base) if exponent > 0 else rb.rsqrt(base)
    return rb.pow(base, exponent)


@lowers("sign", operands="result")
def sign(x: Tensor) -> Tensor:
    if x.dtype in FLOATS:
        return rb.where(rb.isnan(x), 0, rb.sign(x))
    return x if x.dtype == DType.boolean else rb.sign(x)


@lowers("clamp clamp.Tensor hardtanh", operands="result")
def clamp(x: Tensor, low: Any, high: Any) -> Tensor:
    if low is None or high is None:
        return rb.minimum(x, high) if low is None else rb.maximum(x, low)
    return rb.clip(x, low, high)


@lowers("where.self", typed=True)
def where(dtype: DType, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return rb.where(condition, rb.cast(a, dtype), rb.cast(b, dtype))


@lowers("masked_fill.Scalar masked_fill.Tensor")
def masked_fill(x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return rb.where(mask, scalar(value, x.dtype), x)


@lowers("gelu")
def gelu(x: Tensor, approximation: str) -> Tensor:
    return rb.gelu_tanh(x) if approximation == "tanh" else rb.gelu(x)


@lowers("elu", operands="result")
def elu(x: Tensor, alpha: Any, scale: Any, input_scale: Any) -> Any:
    return scaled(rb.elu(x, alpha) if input_scale == 1 else rb.where(x < 0, rb.elu(x * input_scale, alpha), x), scale)


@lowers("softplus", operands="result")
def softplus(x: Tensor, beta: Any, threshold: Any) -> Tensor:
    steep = scaled(widened(x), beta)
    smooth = rb.softplus(steep) if beta == 1 else rb.softplus(steep) / beta
    return smooth if threshold >= 20 and x.dtype != DType.f64 else rb.where(steep > threshold, x, smooth)


@lowers("mish")
def mish(x: Tensor) -> Tensor:
    return x * rb.tanh(rb.softplus(x))


@lowers("_to_copy clone alias detach lift_fresh_copy prims::convert_element_type")
def same(x: Tensor, *_: Any) -> Tensor:
    """The engine chooses layouts, and every result is a new tensor."""
    return x


@lowers("copy")
def copy(x: Tensor, source: Tensor, *_: Any) -> Tensor:
    return rb.expand_to(rb.cast(source, x.dtype), shape_of(x))


@lowers("full", typed=True)
def full(dtype: DType, shape: list[Extent], value: Any, *_: Any) -> Tensor:
    return rb.expand_to(scalar(value, dtype), shape)


@lowers("full_like fill.Scalar fill.Tensor", typed=True)
def full_like(dtype: DType, x: Tensor, value: Any, *_: Any) -> Tensor:
    return full(dtype, shape_of(x), value)


@lowers("empty.memory_format empty_strided empty_permuted", typed=True)
def empty(dtype: DType, shape: list[Extent], *_: Any) -> Tensor:
    return full(dtype, shape, 0)


@lowers("new_empty_strided", typed=True)
def new_empty(dtype: DType, _: Tensor, shape: list[Extent], *__: Any) -> Tensor:
    """Autograd starts from one for a write into a view."""
    return empty(dtype, shape)


@lowers("scalar_tensor", typed=True)
def scalar_tensor(dtype: DType, value: Any, *_: Any) -> Tensor:
    return scalar(value, dtype)


@lowers("arange.start_step", typed=True)
def arange(dtype: DType, start: Any, stop: Any, step: Any, *_: Any) -> Any:
    if any(isinstance(bound, float) for bound in (start, stop, step)):
        start, stop, step = map(float, (start, stop, step))
        if dtype == DType.i64:  # PyTorch cuts the bounds first
            return rb.arange(*map(math.trunc, (start, stop, step)))
        return rb.arange(start, stop, step, DType.f64)
    if not any(isinstance(bound, Size) for bound in (start, stop, step)):
        return rb.arange(start, stop, step, dtype)
    return rb.count_to(-((start - stop) // step)) * rb.tensor_of(step) + rb.tensor_of(start)
