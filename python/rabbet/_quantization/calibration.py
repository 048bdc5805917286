"""Watches the inputs of the layers while the float model runs, and chooses their scales."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from onnx import helper

from .._core import Error
from .._loading import Array
from .data import Calls
from .layers import Layer
from .network import Network
from .request import Request
from .rounding import FP8_MAX

# A value's bin is the upper half of its f32 bits. The bins are under 1% wide and need no range, so one pass is enough.
BINS = 1 << 16
FINITE_BINS = 0x7F80  # of each sign
EDGES = (np.arange(FINITE_BINS + 1, dtype=np.uint32) << 16).view(np.float32).astype(np.float64)
EDGES[-1] = np.finfo(np.float32).max
FP8_HEADROOM = 2  # for inputs beyond those seen; it costs a float format only its least binade
CLIPPING_POINTS = np.geomspace(1, 1 / 16, 97)  # as shares of the largest value


class Statistics:
    """Of one value over all the data, in a fixed amount of memory."""

    def __init__(self, channel_axis: int) -> None:
        self.channel_axis = channel_axis
        self.histogram = np.zeros((2, FINITE_BINS), np.int64)  # by sign and magnitude
        # For each channel.
        self.count = 0
        self.peaks: Array = np.zeros(())
        self.means: Array = np.zeros(())
        self.mean_squares: Array = np.zeros(())

    def add(self, values: Array) -> None:
        if not values.size:
            return
        bits = values.ravel().view(np.uint32)
        self.histogram += np.bincount(bits >> 16, minlength=BINS).reshape(2, -1)[:, :FINITE_BINS]
        axis = self.channel_axis % values.ndim
        values = values.reshape(math.prod(values.shape[:axis]), values.shape[axis], -1)
        count = values.size // values.shape[1]
        self.count += count
        self.peaks = np.maximum(self.peaks, np.abs(values).max(axis=(0, 2)))
        self.means = self.means + (values.sum(axis=(0, 2), dtype=np.float64) - count * self.means) / self.count
        squares = np.einsum("ijk,ijk->j", values, values, dtype=np.float64)
        self.mean_squares = self.mean_squares + (squares - count * self.mean_squares) / self.count


def observe(
    network: Network, layers: Sequence[Layer], calls: Calls, request: Request, factors: Mapping[str, Array]
) -> dict[str, Statistics]:
    """Of each layer's input, times its factors if it has any."""
    types = {layer.input: helper.np_dtype_to_tensor_dtype(layer.dtype) for layer in layers}
    ports = [helper.make_tensor_value_info(name, dtype, None) for name, dtype in types.items()]
    model = request.load(network.draft(network.variant(network.nodes, ports)))
    seen = {layer.input: Statistics(layer.channel_axis) for layer in layers}
    for call in request.track("balancing channels" if factors else "calibrating", calls):
        for name, values in call.run(model).items():
            if not np.isfinite(values).all():
                raise Error(f"{call.title}: the float model gives NaN or an infinity in '{name}'")
            seen[name].add(np.multiply(values, factors.get(name, 1), dtype=np.float32))
    return seen


def choose_step(values: Sequence[Statistics], to: str) -> tuple[float, Array | None]:
    """One scale and zero point for all these."""
    counts = np.sum([seen.histogram for seen in values], axis=0)
    signed = counts[1, 1:].any()
    zero = None if to == "fp8" else np.zeros((), np.int8 if signed else np.uint8)
    (used,) = np.nonzero(counts[:, 1:].sum(axis=0))
    if not used.size:
        return 1, zero
    used += 1
    largest = max(float(seen.peaks.max()) for seen in values)  # exact, so that engines can drop a Clip before it
    if to == "fp8":
        return largest * FP8_HEADROOM / FP8_MAX, zero
    # Clipping rare large values gives the rest a finer step. Take the least squared error of the two together.
    sizes = (EDGES[used] + EDGES[used + 1]) / 2
    limits = largest * CLIPPING_POINTS[:, None]
    steps = limits / (127 if signed else 255)
    errors = np.minimum(sizes**2, steps**2 / 12) + np.maximum(sizes - limits, 0) ** 2
    return steps[np.argmin(errors @ counts[:, used].sum(axis=0)), 0], zero
