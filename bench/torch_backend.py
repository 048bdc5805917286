"""Times networks of the survey through torch.compile(backend="rabbet"), beside the same networks through ONNX.

Each network has a process, where it is exported and traced while the others are. They take turns on the GPU.
The status is 1 if a network fails, is wrong, or leaves an operator to PyTorch.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import torch

import models
import rabbet as rb
from architectures import SURVEY
from case import TOLERANCES
from rabbet.torch import backend, explain
from survey import network
from timing import Call, gpu_turn, host_clock, median_ms, synchronized_clock, take_gpu

NETWORKS = "resnet18 resnet50:32 mobilenet_v2 squeezenet vgg11 convnext_tiny mixer_s16 vit_b16 bert_base gpt2_prefill"
COLUMNS = ["Network", "Batch", "ONNX, ms", "Back end, ms", "Ratio", "Host, ms", "Steps", "Error", "ONNX's error"]


def error_of(output: Any, expected: Any) -> float:
    """The relative L2 error of the batch's worst item."""
    return float(((output - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)).max())


def measure(name: str, device: str, options: dict[str, Any]) -> tuple[list[str], bool]:
    """A row of the table, and whether the back end was right."""
    recipe, batch = network(name)
    torch.set_num_threads(2)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    module = models.from_recipe(recipe, 2)
    with tempfile.TemporaryDirectory(prefix="rabbet-torch-") as folder:
        models.export(module, recipe.random_inputs(2), Path(folder, "model.onnx"))
        model = rb.load(Path(folder, "model.onnx"), device=device, **options)
    module.to(device)
    inputs = [value.to(device) for value in recipe.random_inputs(batch).values()]
    tensors = [rb.tensor(value) for value in inputs]

    def take_turn_after_tracing(*given: Any, **named: Any) -> Any:
        run = backend(*given, **named)
        take_gpu()
        return run

    fast = torch.compile(module, backend=take_turn_after_tracing, fullgraph=True, options=options)
    wait: Call = torch.cuda.synchronize if device == "cuda" else lambda: None
    with gpu_turn():
        report = explain(fast, *inputs)
        expected = module(*inputs)
        error, onnx_error = (error_of(x, expected) for x in (fast(*inputs), torch.from_dlpack(model(*tensors))))
        onnx_ms, own_ms = (
            median_ms(call, synchronized_clock(wait)) for call in (lambda: model(*tensors), lambda: fast(*inputs))
        )
        host_ms = host_clock(lambda: fast(*inputs), 5) / 5  # too few calls to fill the GPU's queue
        wait()
    steps = f"{sum(len(plan.steps) for plan in report.plans)} against {len(model.explain(*tensors).steps)}"
    times = [f"{onnx_ms:.3f}", f"{own_ms:.3f}", f"{own_ms / onnx_ms:.2f}", f"{host_ms:.3f}"]
    row = [name.partition(":")[0], str(batch), *times, steps, f"{error:.1e}", f"{onnx_error:.1e}"]
    return row, error <= TOLERANCES[options["precision"]] and not report.fallbacks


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
    with ProcessPoolExecutor(flags.jobs, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        jobs = {pool.submit(measure, name, flags.device, options): name for name in flags.networks}
        for job in as_completed(jobs):
            row, is_right = (
                ([jobs[job], f"failed: {str(error)[:500]}"], False) if (error := job.exception()) else job.result()
            )
            print("|", " | ".join(row), "|", flush=True)
            right += is_right
    print(f"{right} of {len(jobs)} are right, in {time.perf_counter() - start:.0f} s", file=sys.stderr)
    sys.exit(right < len(jobs))


if __name__ == "__main__":
    main()
