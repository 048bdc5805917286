"""Watches the inputs of the layers while the float model runs, and chooses their scales."""

from collections.abc import Sequence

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


def histogram(values: Array) -> Array:
    """Counts by sign and by magnitude."""
    bits = np.asarray(values, np.float32).ravel("K").view(np.uint32)
    return np.bincount(bits >> 16, minlength=BINS).reshape(2, -1)


def observe(network: Network, layers: Sequence[Layer], calls: Calls, request: Request) -> dict[str, Array]:
    """The histogram of each layer's input."""
    types = {layer.input: helper.np_dtype_to_tensor_dtype(layer.dtype) for layer in layers}
    ports = [helper.make_tensor_value_info(name, dtype, None) for name, dtype in types.items()]
    model = request.load(network.draft(network.variant(network.nodes, ports)))
    totals = {name: np.zeros((2, FINITE_BINS), np.int64) for name in types}
    for call in request.track("calibrating", calls):
        for name, values in call.run(model).items():
            counts = histogram(values)
            if counts[:, FINITE_BINS:].any():
                raise Error(f"{call.title}: the float model gives NaN or an infinity in '{name}'")
            totals[name] += counts[:, :FINITE_BINS]
    return totals


def choose_step(counts: Array, to: str) -> tuple[float, Array | None]:
    """The scale and the zero point for values with this histogram."""
    signed = counts[1, 1:].any()
    zero = None if to == "fp8" else np.zeros((), np.int8 if signed else np.uint8)
    (used,) = np.nonzero(counts[:, 1:].sum(axis=0))
    if not used.size:
        return 1, zero
    used += 1
    largest = EDGES[used[-1] + 1]
    if to == "fp8":
        return largest * FP8_HEADROOM / FP8_MAX, zero
    # Clipping rare large values gives the rest a finer step. Take the least squared error of the two together.
    sizes = (EDGES[used] + EDGES[used + 1]) / 2
    limits = largest * CLIPPING_POINTS[:, None]
    steps = limits / (127 if signed else 255)
    errors = np.minimum(sizes**2, steps**2 / 12) + np.maximum(sizes - limits, 0) ** 2
    return steps[np.argmin(errors @ counts[:, used].sum(axis=0)), 0], zero
