"""The least time that a model could take on this GPU, from its arithmetic and from the bytes that its plan moves."""

import math
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from timing import cuda_clock, median_ms


@dataclass(frozen=True)
class Ceilings:
    """What a large f16 product and a large copy sustain, on random data."""

    operations_a_ms: float
    bytes_a_ms: float


@dataclass(frozen=True)
class Floors:
    arithmetic_ms: float
    memory_ms: float  # if every step's tensors went through device memory; those that stay in the L2 cache beat it


def measure_ceilings() -> Ceilings:
    side = 8192
    matrix = torch.randn(side, side, device="cuda", dtype=torch.float16)
    source = torch.randn(2**28, device="cuda")
    target = torch.empty_like(source)
    return Ceilings(
        2 * side**3 / median_ms(lambda: matrix @ matrix.T, cuda_clock),
        2 * source.nbytes / median_ms(lambda: target.copy_(source), cuda_clock),
    )


def operations_an_item(model: nn.Module, one_item: dict[str, Tensor]) -> int:
    """Those of its convolutions and products."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(*one_item.values())
    return int(counter.get_total_flops())


def bytes_moved(explanation: dict[str, Any]) -> int:
    def size_of(tensor: dict[str, Any]) -> int:
        bits = re.search(r"\d+", tensor["dtype"])
        return int(math.prod(tensor["shape"]) * (int(bits[0]) // 8 if bits else 1))

    def moved_by(step: dict[str, Any]) -> int:
        read, written = (sum(map(size_of, step[side])) for side in ("inputs", "outputs"))
        return written + (min(read, written) if "gather" in step["operations"] else read)  # not its whole table

    return sum(map(moved_by, explanation["steps"]))
