"""Chooses the scales of weights, and rounds them. A weight comes with its output channels first."""

from typing import Any

import numpy as np
from onnx import TensorProto, helper

from .._loading import Array

FP8 = helper.tensor_dtype_to_np_dtype(TensorProto.FLOAT8E4M3FN)
FP8_MAX = 448
BLOCK = 32
INT4_ZERO = 8
# What a block's extreme value may be scaled to. Past -8 it is clipped, which buys the others a finer step.
INT4_TARGETS = (-8.0, -7.0, -7.33, -7.67, -8.33, -8.67, -9.0, 7.0)
ITEMS_AT_ONCE = 1 << 16  # the search then stays in the cache


def as_scale(step: Any, dtype: np.dtype[Any]) -> Array:
    """Never zero, and rounded up, since f16 is coarse near zero and a smaller step would clip."""
    step = np.maximum(step, max(float(np.finfo(dtype).smallest_subnormal), 1e-20), dtype=np.float32)
    scale = np.asarray(step, dtype)
    return np.where(scale < step, np.nextafter(scale, np.array(np.inf, dtype)), scale)


def round_channels(weight: Array, to: str, dtype: np.dtype[Any], least_scales: Array) -> tuple[Array, Array]:
    """The symmetric int8 or fp8 values, and a scale for each channel."""
    rows = weight.reshape(len(weight), -1)
    limit = 127 if to == "int8" else FP8_MAX
    scales = as_scale(np.maximum(np.abs(rows).max(axis=1) / limit, least_scales), dtype)
    values = (rows / scales[:, None]).clip(-limit, limit).reshape(weight.shape)
    return values.round().astype(np.int8) if to == "int8" else values.astype(FP8), scales


def search_scales(blocks: Array) -> Array:
    """The scale with the least squared error for each column. It takes the sign that gives the extreme value -8."""
    low, high = blocks.min(axis=0), blocks.max(axis=0)
    extremes = np.where(-low > high, low, high)
    units = blocks / np.where(extremes == 0, 1, extremes)
    best_fit, best_gain = np.zeros_like(extremes), np.zeros_like(extremes)
    for target in INT4_TARGETS:
        levels = np.rint(units * target).clip(-INT4_ZERO, INT4_ZERO - 1)
        overlap = np.einsum("ij,ij->j", levels, units)
        fit = overlap / np.maximum(np.einsum("ij,ij->j", levels, levels), 1)  # by least squares, for these levels
        best_fit = np.where(fit * overlap > best_gain, fit, best_fit)
        best_gain = np.maximum(fit * overlap, best_gain)
    scales: Array = best_fit * extremes
    return scales


def round_blocks(weight: Array) -> tuple[Array, Array]:
    """As MatMulNBits has them: u8 [rows, blocks, BLOCK / 2] with the low half of a byte first, and [rows, blocks]."""
    count = -(-weight.shape[1] // BLOCK)
    packed = np.empty((len(weight), count, BLOCK // 2), np.uint8)
    scales = np.empty((len(weight), count), weight.dtype)
    step = max(1, ITEMS_AT_ONCE // weight.shape[1])
    for rows in (slice(start, start + step) for start in range(0, len(weight), step)):
        padded = np.pad(weight[rows].astype(np.float32), [(0, 0), (0, -weight.shape[1] % BLOCK)])
        blocks = np.ascontiguousarray(padded.reshape(-1, BLOCK).T)
        found = search_scales(blocks).astype(weight.dtype)
        levels = (np.rint(blocks / np.where(found == 0, 1, found)) + INT4_ZERO).clip(0, 15).astype(np.uint8)
        packed[rows] = (levels[0::2] | levels[1::2] << 4).T.reshape(-1, count, BLOCK // 2)
        scales[rows] = found.reshape(-1, count)
    return packed, scales
