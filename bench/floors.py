"""The least time that a model could take on this GPU, from the operations and the bytes of its plan."""

from dataclasses import dataclass

import torch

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
