"""Evens out the channels of a product's input, and moves the difference into its weights (SmoothQuant).

A transformer has a few channels that are many times larger than the rest. One int8 scale for all leaves those few bits.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from .._loading import Array
from .calibration import Statistics
from .layers import Layer
from .network import Network

STRENGTHS = (0.25, 0.5, 0.65, 0.8)  # at 1, every channel would fill the range, and new data would be clipped
LEAST_GAIN = 2  # in squared error, to be worth a multiplication
LEAST_VALUES = 1024  # of each channel; with fewer, one that happened to be quiet is amplified until it clips
WIDEST_RATIO = 256  # between channels, which keeps f16 factors and dead channels in range


def expected_noise(seen: Statistics, weight: Array, factors: Array) -> float:
    """In proportion to the squared error of the product, with the input times `factors` and the weight over them."""
    weight = weight / factors
    of_input = np.square((seen.peaks * factors).max()) * np.square(weight).sum(dtype=np.float64)
    of_weight = np.square(np.abs(weight).max(axis=1), dtype=np.float64).sum() * (seen.mean_squares * factors**2).sum()
    return float(of_input + of_weight)


def factors_for(seen: Statistics, weight: Array) -> Array | None:
    sizes = np.sqrt(np.square(weight).mean(axis=0))
    if seen.count < LEAST_VALUES or not (seen.peaks.any() and sizes.any()):
        return None
    peaks, sizes = (np.maximum(values / values.max(), 1 / WIDEST_RATIO) for values in (seen.peaks, sizes))
    choices = [(sizes ** (1 - strength) / peaks**strength).astype(np.float32) for strength in STRENGTHS]
    best: Array = min(choices, key=lambda factors: expected_noise(seen, weight, factors))
    if LEAST_GAIN * expected_noise(seen, weight, best) > expected_noise(seen, weight, np.ones_like(best)):
        return None
    return best * np.float32(seen.peaks.max() / (seen.peaks * best).max())


def balance(network: Network, layers: Sequence[Layer], seen: Mapping[str, Statistics]) -> dict[str, Array]:
    """A factor for each channel of those inputs that gain by it."""
    readers, inputs = defaultdict(list), defaultdict(set)
    for layer in layers:
        readers[layer.input].append(layer)
        inputs[layer.weight].add(layer.input)
    found = {}
    for name, group in readers.items():
        if all(layer.channel_axis == -1 and len(inputs[layer.weight]) == 1 for layer in group):
            weight = np.concatenate([layer.values(network) for layer in group], dtype=np.float32)
            if (factors := factors_for(seen[name], weight)) is not None:
                found[name] = factors.astype(group[0].dtype)
    return found
