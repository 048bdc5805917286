"""Times networks of the survey through torch.compile(backend="rabbet"), beside the same networks through ONNX.

Each network has a process, where it is exported and traced while the others are. They tune in turns. The host's time
counts here, so they are timed one by one once all are ready.
The status is 1 if a network fails, is wrong, or leaves an operator to PyTorch.
"""

import argparse
import contextlib
import functools
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path
from typing import Any

import torch

import models
import rabbet as rb
from architectures import SURVEY
from case import TOLERANCES
from rabbet.torch import backend, explain
from survey import network
from timing import SAMPLES, Call, gpu_turn, host_clock, median_ms, synchronized_clock, take_gpu

NETWORKS = "resnet18 resnet50:32 mobilenet_v2 squeezenet vgg11 convnext_tiny mixer_s16 vit_b16 bert_base gpt2_prefill"
TIMES = ["ONNX, ms", "Back end, ms", "Ratio", "Captured ratio", "Host, ms", "Dynamo alone, ms"]
COLUMNS = ["Network", "Batch", *TIMES, "Steps", "Error", "ONNX's error"]
FEW_CALLS = 5  # too few to fill the GPU's queue

Row = tuple[list[str], bool]  # and whether the back end was right


def error_of(output: Any, expected: Any) -> float:
    """The relative L2 error of the batch's worst item."""
    return float(((output - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)).max())


def take_turn_after_tracing(*given: Any, **named: Any) -> Any:
    run = backend(*given, **named)
    take_gpu()
    return run


def do_nothing(graph: torch.fx.GraphModule, _: Any) -> Any:
    """The floor of any back end's time on the host: Dynamo checks its guards and gathers the weights."""
    results = [None] * len(graph.graph.output_node().args[0])
    return lambda *_: results


class Contest:
    """One network, compiled both ways."""

    def __init__(self, name: str, device: str, options: dict[str, Any]) -> None:
        recipe, self._batch = network(name)
        self._name, self._device, self._tolerance = name.partition(":")[0], device, TOLERANCES[options["precision"]]
        torch.set_num_threads(2)
        torch.set_grad_enabled(False)
        torch.backends.cudnn.allow_tf32 = False
        module = models.from_recipe(recipe, 2)
        with tempfile.TemporaryDirectory(prefix="rabbet-torch-") as folder:
            models.export(module, recipe.random_inputs(2), Path(folder, "model.onnx"))
            model = rb.load(Path(folder, "model.onnx"), device=device, **options)
        module.to(device)
        inputs = [value.to(device) for value in recipe.random_inputs(self._batch).values()]
        tensors = [rb.tensor(value) for value in inputs]
        fast = torch.compile(module, backend=take_turn_after_tracing, fullgraph=True, options=options)
        self._onnx, self._own = functools.partial(model, *tensors), functools.partial(fast, *inputs)
        self._dynamo = functools.partial(torch.compile(module, backend=do_nothing, fullgraph=True), *inputs)
        self._dynamo()
        with gpu_turn():
            self._report = explain(fast, *inputs)
            self._expected = module(*inputs)
            self._onnx_steps = len(model.explain(*tensors).steps)
            self._wait()

    def row(self) -> Row:
        clock = synchronized_clock(self._wait)
        onnx_ms, own_ms = median_ms(self._onnx, clock), median_ms(self._own, clock)
        host_ms, dynamo_ms = self._host_ms(self._own), self._host_ms(self._dynamo)
        results, captured = [self._own()], ""
        if self._device == "cuda":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                results.append(self._own())
            captured = f"{median_ms(graph.replay, clock) / onnx_ms:.2f}"
        errors = [error_of(result, self._expected) for result in results]
        onnx_error = error_of(torch.from_dlpack(self._onnx()), self._expected)
        times = [f"{onnx_ms:.3f}", f"{own_ms:.3f}", f"{own_ms / onnx_ms:.2f}", captured]
        steps = f"{sum(len(plan.steps) for plan in self._report.plans)} against {self._onnx_steps}"
        rest = [f"{host_ms:.3f}", f"{dynamo_ms:.3f}", steps, f"{max(errors):.1e}", f"{onnx_error:.1e}"]
        is_right = all(error <= self._tolerance for error in errors) and not self._report.fallbacks
        return [self._name, str(self._batch), *times, *rest], is_right

    def _wait(self) -> None:
        if self._device == "cuda":
            torch.cuda.synchronize()

    def _host_ms(self, call: Call) -> float:
        samples = []
        for _ in range(SAMPLES):
            samples.append(host_clock(call, FEW_CALLS) / FEW_CALLS)
            self._wait()
        return statistics.median(samples)


contests: dict[str, Contest] = {}  # in a network's process


def prepare(name: str, device: str, options: dict[str, Any]) -> None:
    contests[name] = Contest(name, device, options)


def measure(name: str) -> Row:
    return contests[name].row()


def rows(names: list[str], device: str, options: dict[str, Any]) -> Iterator[Row]:
    with contextlib.ExitStack() as stack:
        pools = [stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))) for _ in names]
        jobs = [pool.submit(prepare, name, device, options) for pool, name in zip(pools, names, strict=True)]
        wait(jobs)
        for name, pool, prepared in zip(names, pools, jobs, strict=True):
            error = prepared.exception() or (timed := pool.submit(measure, name)).exception()
            yield ([name, f"failed: {str(error)[:500]}"], False) if error else timed.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "networks", nargs="*", default=NETWORKS.split(), metavar="NETWORK[:BATCH]", help=" ".join(SURVEY)
    )
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--precision", choices=TOLERANCES, default="f16")
    parser.add_argument("--tune", choices=["off", "quick", "full"], default="quick")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    flags = parser.parse_args()
    if unknown := {name.partition(":")[0] for name in flags.networks} - set(SURVEY):
        parser.error(f"there is no network {min(unknown)}")
    options, right, start = {"precision": flags.precision, "tune": flags.tune}, 0, time.perf_counter()
    print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|", flush=True)
    for first in range(0, len(flags.networks), flags.jobs):
        for row, is_right in rows(flags.networks[first : first + flags.jobs], flags.device, options):
            print("|", " | ".join(row), "|", flush=True)
            right += is_right
    print(f"{right} of {len(flags.networks)} are right, in {time.perf_counter() - start:.0f} s", file=sys.stderr)
    sys.exit(right < len(flags.networks))


if __name__ == "__main__":
    main()
