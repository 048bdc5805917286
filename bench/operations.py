"""Times single operations in Rabbet and in eager PyTorch on one GPU, and prints a Markdown table.

The methods here mirror those of operations.cpp.
"""

import argparse
import json
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import torch

Work = Callable[[], object]
COUNT = 2**27
MATRIX = 8192 * 8192

# The floats that each must move: every input read once, and the result written once.
BANDWIDTH_ROWS = {
    "add": ("`a + b`", 3 * COUNT),
    "sum": ("`sum(a)`", COUNT),
    "has_nan": ("`has_nan(a)`", COUNT),
    "chain": ("`tanh(a * b + c) * a`, compiled in Rabbet", 4 * COUNT),
    "softmax": ("`softmax(m)`", 2 * MATRIX),
    "transposed_add": ("`m + transpose(m)`, with `m` read twice", 3 * MATRIX),
}
UPLOAD_ROWS = {"pageable_upload": "upload from pageable memory", "pinned_upload": "upload from pinned memory"}
HOST_ROWS = {"small_add": "add of 1,024 floats, host time", "new_size_add": "add of a size not seen before, host time"}


def median_of(samples: int, measure: Callable[[], float]) -> float:
    measure()
    return statistics.median(measure() for _ in range(samples))


def device_time(work: Work) -> float:
    def measure() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        work()
        start.record()
        for _ in range(20):
            work()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3 / 20

    return median_of(9, measure)


def clock_time(work: Work, calls: int, wait: bool) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    if wait:
        torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6 / calls


def measure_torch() -> dict[str, float]:
    a, b, c = (torch.randn(COUNT, device="cuda") for _ in range(3))
    m, small = torch.randn(8192, 8192, device="cuda"), torch.randn(1024, device="cuda")
    pageable = a.cpu()
    pinned = pageable.pin_memory()
    parts = (a[:size] for size in range(1025, 2048))

    def new_size() -> float:
        part = next(parts)
        return clock_time(lambda: part + part, 1, wait=False)

    return {
        "copy": device_time(lambda: c.copy_(b)),
        "add": device_time(lambda: a + b),
        "sum": device_time(a.sum),
        "has_nan": device_time(lambda: a.isnan().any()),
        "chain": device_time(lambda: torch.tanh(a * b + c) * a),
        "softmax": device_time(lambda: m.softmax(-1)),
        "transposed_add": device_time(lambda: m + m.T),
        "pageable_upload": median_of(5, lambda: clock_time(lambda: c.copy_(pageable), 1, wait=True)),
        "pinned_upload": median_of(5, lambda: clock_time(lambda: c.copy_(pinned), 1, wait=True)),
        "small_add": median_of(51, lambda: clock_time(lambda: small + small, 200, wait=False)),
        "new_size_add": median_of(51, new_size),
    }


def gigabytes_a_second(floats: int, microseconds: float) -> float:
    return 4 * floats / microseconds / 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default=Path(__file__).parents[1] / "build/rabbet_bench_operations")
    program = parser.parse_args().program.resolve()
    ours: dict[str, float] = json.loads(subprocess.run([program], check=True, stdout=subprocess.PIPE).stdout)
    theirs = measure_torch()

    copy = gigabytes_a_second(2 * COUNT, theirs["copy"])
    print(f"{torch.cuda.get_device_name()}; a device-to-device copy moves {copy:,.0f} GB/s\n")
    print("| operation | Rabbet | of a copy | PyTorch eager |\n|---|---|---|---|")
    for name, (title, floats) in BANDWIDTH_ROWS.items():
        rate, peer = (gigabytes_a_second(floats, times[name]) for times in (ours, theirs))
        print(f"| {title} | {rate:,.0f} GB/s | {rate / copy:.0%} | {peer:,.0f} GB/s |")
    for name, title in UPLOAD_ROWS.items():
        rate, peer = (gigabytes_a_second(COUNT, times[name]) for times in (ours, theirs))
        print(f"| {title} | {rate:.1f} GB/s | | {peer:.1f} GB/s |")
    for name, title in HOST_ROWS.items():
        print(f"| {title} | {ours[name]:.1f} us | | {theirs[name]:.1f} us |")


if __name__ == "__main__":
    main()
