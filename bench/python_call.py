"""What a call costs from Python, with torch tensors in and out, beside the same call from C++.

python bench/python_call.py resnet50.onnx --rabbet build/rabbet
"""

import argparse
import json
import statistics
import subprocess
import time
from collections.abc import Callable
from typing import Any

import torch

import rabbet

WARM_UP_S = 0.5
SAMPLES = 31
SAMPLE_S = 0.02
QUEUED_CALLS = 8  # few enough that no launch waits for room in the queue

Call = Callable[[], object]


def from_cpp(arguments: argparse.Namespace) -> Any:
    options = [f"--{name}={getattr(arguments, name)}" for name in ("device", "precision", "tune")]
    command = [arguments.rabbet, "bench", arguments.model, "--json", *options]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def seconds(call: Call, count: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count


def measure(call: Call, wait: Call) -> tuple[float, float, float]:
    """The medians of the host's time, the latency, and the time back to back, in seconds a call."""

    def latency() -> float:
        start = time.perf_counter()
        call()
        wait()
        return time.perf_counter() - start

    def latencies(budget: float) -> list[float]:
        times, end = [latency()], time.perf_counter() + budget
        while time.perf_counter() < end:
            times.append(latency())
        return times

    def host() -> float:
        wait()
        return seconds(call, QUEUED_CALLS)

    def back_to_back(count: int) -> float:
        """The last wait is spread over all the calls, as the start of the first is."""
        wait()
        return seconds(call, count) + seconds(wait) / count

    latency()
    count = max(1, round(SAMPLES * SAMPLE_S / statistics.median(latencies(WARM_UP_S))))
    return (
        statistics.median(host() for _ in range(SAMPLES)),
        statistics.median(latencies(WARM_UP_S)),
        statistics.median(back_to_back(count) for _ in range(3)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="an ONNX file with one f32 input and one output")
    parser.add_argument("--rabbet", default="rabbet", help="the program")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--precision", default="f16")
    parser.add_argument("--tune", default="quick")
    arguments = parser.parse_args()

    from_cpp(arguments)  # tunes, so that every figure below comes from the same cached choices
    before = from_cpp(arguments)
    model = rabbet.load(arguments.model, device=arguments.device, precision=arguments.precision, tune=arguments.tune)
    x = torch.randn(before["inputs"][model.inputs[0].name]["shape"], device=model.device.name)
    own = rabbet.tensor(x)
    y = torch.from_dlpack(model(x))
    if y.device != x.device or not torch.equal(y.cpu(), torch.from_numpy(model(x.cpu().numpy()).numpy())):
        raise SystemExit("the result for a torch tensor differs from that for a NumPy array")

    own_wait = rabbet.Stream.current(model.device).synchronize
    torch_wait = torch.cuda.current_stream(x.device).synchronize if x.is_cuda else own_wait
    rows = {
        "Rabbet in, Rabbet out": measure(lambda: model(own), own_wait),
        "torch in, Rabbet out": measure(lambda: model(x), torch_wait),
        "torch in, torch out": measure(lambda: torch.from_dlpack(model(x)), torch_wait),
    }
    after = from_cpp(arguments)

    print(f"{model.device.properties.model}, torch {torch.__version__}, in microseconds a call")
    print(f"{'':24}{'host':>10}{'latency':>10}{'over C++':>10}{'back to back':>14}{'over C++':>10}")
    for name, run in (("C++, before", before), ("C++, after", after)):
        print(f"{name:24}{'':10}{1e3 * run['latency_ms']:10.1f}{'':10}{1e3 * run['median_ms']:14.1f}")
    cpp_latency, cpp_repeated = (1e3 * (before[key] + after[key]) / 2 for key in ("latency_ms", "median_ms"))
    for name, times in rows.items():
        host, latency, repeated = (1e6 * value for value in times)
        print(
            f"{name:24}{host:10.1f}{latency:10.1f}{latency - cpp_latency:+10.1f}"
            f"{repeated:14.1f}{repeated - cpp_repeated:+10.1f}"
        )


if __name__ == "__main__":
    main()
