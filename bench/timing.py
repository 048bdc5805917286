"""Times a peer the way `rabbet bench` times itself."""

import statistics
import time
from collections.abc import Callable

import torch

WARM_UP_MS = 300
SAMPLE_MS = 20
SAMPLES = 31

Call = Callable[[], object]
Clock = Callable[[Call, int], float]  # the milliseconds that so many back-to-back calls take


def host_clock(call: Call, count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    return 1000 * (time.perf_counter() - start)


def cuda_clock(call: Call, count: int) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(count):
        call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end))


def median_ms(call: Call, clock: Clock) -> float:
    calls, elapsed = 0, 0.0
    while elapsed < WARM_UP_MS:
        elapsed += clock(call, 1)
        calls += 1
    count = max(1, round(SAMPLE_MS * calls / elapsed))
    return statistics.median(clock(call, count) / count for _ in range(SAMPLES))
