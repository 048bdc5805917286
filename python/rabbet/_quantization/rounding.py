"""Chooses the scales of weights, and rounds them. A weight comes with its output channels first."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from .._loading import Array

FP8 = helper.tensor_dtype_to_np_dtype(TensorProto.FLOAT8E4M3FN)
FP8_MAX = 448
BLOCK = 32
INT4_ZERO = 8
INT4_MAX = 15
LEAST_IMPORTANCE = 0.01  # an input that the data left quiet may not be so later
ITEMS_AT_ONCE = 1 << 17  # the search then stays in the cache
MOST_THREADS = 8  # more would wait for the interpreter's lock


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


def to_levels(blocks: Array, scales: Array, zeros: Array) -> Array:
    """As floats, less the zero point."""
    levels: Array = np.rint(blocks / np.where(scales == 0, 1, scales))
    np.maximum(levels, -zeros, out=levels)
    np.minimum(levels, INT4_MAX - zeros, out=levels)
    return levels


def grids(blocks: Array, symmetric: bool) -> Iterator[tuple[Array, Array]]:
    """The scales and zero points to try. Past the ends of the range values are clipped, which buys a finer step."""
    low, high = blocks.min(axis=0, initial=0), blocks.max(axis=0, initial=0)
    for surplus in (0, -1, -0.5, 0.5, 1):
        if symmetric:  # the sign of the scale puts the extreme value on the side that has one level more
            yield np.where(-low > high, low, high) / -(INT4_ZERO + surplus), np.full_like(low, INT4_ZERO)
        else:
            scales = (high - low) / (INT4_MAX + surplus)
            yield scales, np.rint((INT4_MAX - (high + low) / np.where(scales == 0, 1, scales)) / 2).clip(0, INT4_MAX)


def search_grid(blocks: Array, importance: Array, symmetric: bool) -> tuple[Array, Array]:
    """For each column, the scale and zero point with the least squared error. Large weights count for more."""
    peaks = np.abs(blocks).max(axis=0)
    units = blocks / np.where(peaks == 0, 1, peaks)  # so that no square overflows
    squares = units * units
    costs = importance * (squares + squares.mean(axis=0))
    best_gains, best_scales, best_zeros = np.zeros_like(peaks), np.zeros_like(peaks), np.full_like(peaks, INT4_ZERO)
    for scales, zeros in grids(units, symmetric):
        levels = to_levels(units, scales, zeros)
        weighted = costs * levels
        overlap, norm = np.einsum("ij,ij->j", weighted, units), np.einsum("ij,ij->j", weighted, levels)
        fitted = overlap / np.where(norm == 0, 1, norm)  # by least squares, for these levels
        better = fitted * overlap > best_gains
        best_gains[better], best_scales[better], best_zeros[better] = (
            (fitted * overlap)[better],
            fitted[better],
            zeros[better],
        )
    return best_scales * peaks, best_zeros


def in_pairs(codes: Array) -> Array:
    """Two to a byte along the last axis, the low half first."""
    codes = np.pad(codes.astype(np.uint8), [(0, 0), (0, codes.shape[1] % 2)])
    pairs: Array = codes[:, 0::2] | codes[:, 1::2] << 4
    return pairs


def round_blocks(weight: Array, mean_squares: Array | None, symmetric: bool) -> dict[str, Array]:
    """The inputs of MatMulNBits. An error costs more where it meets an input with a large mean square."""
    width = weight.shape[1]
    count = -(-width // BLOCK)
    importance = np.ones(width, np.float32)
    if mean_squares is not None and mean_squares.any():
        importance[:] = mean_squares / mean_squares.mean() + LEAST_IMPORTANCE

    def as_columns(rows: Array) -> Array:
        """NumPy reduces a short axis much faster if it is the outer one."""
        return np.ascontiguousarray(np.pad(rows, [(0, 0), (0, -width % BLOCK)]).reshape(-1, BLOCK).T, np.float32)

    def round_rows(rows: Array) -> tuple[Array, Array, Array]:
        blocks = as_columns(rows)
        scales, zeros = search_grid(blocks, as_columns(np.broadcast_to(importance, rows.shape)), symmetric)
        scales = scales.astype(weight.dtype)
        codes = in_pairs((to_levels(blocks, scales, zeros) + zeros).T)
        return codes.reshape(-1, count, BLOCK // 2), scales.reshape(-1, count), in_pairs(zeros.reshape(-1, count))

    pieces = np.array_split(weight, min(len(weight), 1 + weight.size // ITEMS_AT_ONCE))
    with ThreadPoolExecutor(min(MOST_THREADS, len(os.sched_getaffinity(0)))) as pool:
        codes, scales, zeros = map(np.concatenate, zip(*pool.map(round_rows, pieces), strict=True))
    return {"int4": codes, "scale": scales} | ({} if symmetric else {"zero": zeros})
