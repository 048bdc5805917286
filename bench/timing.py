"""Times a peer the way `rabbet bench` times itself."""

import fcntl
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import torch

WARM_UP_MS = 300
SAMPLE_MS = 20
SAMPLES = 31

Call = Callable[[], object]
Clock = Callable[[Call, int], float]  # the milliseconds that so many back-to-back calls take


_locks: list[IO[str]] = []


@contextmanager
def gpu_turn() -> Iterator[None]:
    """Within it, `take_gpu` waits until no other process has the GPU, and keeps it to the end."""
    with Path(tempfile.gettempdir(), "rabbet-gpu.lock").open("a") as lock:
        _locks.append(lock)
        try:
            yield
        finally:
            fcntl.flock(_locks.pop(), fcntl.LOCK_UN)  # a compiler's child process may have it open too


def take_gpu() -> None:
    for lock in _locks:
        fcntl.flock(lock, fcntl.LOCK_EX)


def host_clock(call: Call, count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    return 1000 * (time.perf_counter() - start)


def synchronized_clock(synchronize: Call) -> Clock:
    def clock(call: Call, count: int) -> float:
        return host_clock(call, count) + host_clock(synchronize, 1)

    return clock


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
