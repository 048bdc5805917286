"""Times many kinds of network beside their best PyTorch peer, and lists the steps furthest from their floor.

Exports and torch.compile run side by side, and take turns on the GPU. Rabbet then runs alone.
The table goes to standard output, and all else to standard error. The status is 1 if a network fails or is wrong.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchvision.models import ResNet

import models
import rabbet as rb
from architectures import SURVEY
from case import TOLERANCES, Case
from floors import Ceilings, measure_ceilings
from models import Recipe
from peers import PEERS
from timing import gpu_turn, median_ms, synchronized_clock, take_gpu

Times = dict[str, float]
CODES = (rb.DType.i8, rb.DType.u8, rb.DType.f8e4m3)


def network(name: str) -> tuple[Recipe, int]:
    """As in `resnet50`, or `resnet50:32` for another batch."""
    kind, _, batch = name.partition(":")
    return SURVEY[kind][0], int(batch or SURVEY[kind][1])


def case_in(folder: Path, names: list[str], precision: str) -> Case:
    inputs = {name: folder / f"{name}.npy" for name in names}
    return Case(folder / "model.onnx", folder / "model.pt", inputs, folder / "expected.npy", "cuda", precision, 1)


def prepare(name: str, folder: Path, precision: str, with_peers: bool) -> Times:
    """Writes a network's files, with its result in f32, and gives its peers' milliseconds."""
    recipe, batch = network(name)
    torch.set_num_threads(2)
    model, inputs = models.from_recipe(recipe, 2), recipe.random_inputs(batch)
    folder.mkdir(parents=True, exist_ok=True)
    case = case_in(folder, list(inputs), precision)
    models.export(model, recipe.random_inputs(2), case.onnx_model)
    unused = recipe.create().eval()  # transformers leaves hooks on a model that has run, and they cannot be saved
    unused.load_state_dict(model.state_dict())
    torch.save(unused, case.torch_model)
    for key, value in inputs.items():
        np.save(case.inputs[key], value.numpy())
    torch.zeros(1, device="cuda")
    with gpu_turn():
        take_gpu()
        torch.backends.cudnn.allow_tf32 = False
        np.save(case.expected, model.cuda()(*(value.cuda() for value in inputs.values())).cpu().numpy())
    times = {}
    peers = ["torch-eager", "torch-compile", *["torch-fused"] * isinstance(model, ResNet | models.Bert)]
    for peer in peers * with_peers:
        with gpu_turn():
            try:
                times[peer] = PEERS[peer](case).median_ms
            except Exception as error:
                print(f"{name}, {peer}: {str(error)[:200]}", file=sys.stderr)
            torch.cuda.empty_cache()
    return times


def furthest_steps(plan: rb.Explanation, ceilings: Ceilings, count: int) -> list[str]:
    """Equal steps count together."""
    kinds: dict[str, list[tuple[float, float]]] = {}
    for step in plan.steps:
        # In f16 products: one in 8 bits takes half as long, one in TF32 as long as two, and one in f32 as six.
        cost = 0.5 if step.work.dtype in CODES else 1 if step.work.dtype != rb.DType.f32 else 2 if step.work.tf32 else 6
        products = step.work.operations * cost
        floor = 1000 * max(products / ceilings.operations_a_ms, step.work.bytes / ceilings.bytes_a_ms)
        operands = ", ".join("x".join(map(str, spec.shape)) for spec in step.inputs[:2])
        title = f"{'+'.join(step.operations)[:60]} of {operands}, by {step.winner.provider} {step.winner.name}"
        kinds.setdefault(title, []).append((step.microseconds or 0, floor))
    worst = sorted(kinds, key=lambda title: sum(floor - taken for taken, floor in kinds[title]))[:count]
    totals = {title: np.sum(kinds[title], 0) for title in worst}
    return [
        f"{len(kinds[title])} x {title}: {taken:.0f} us, floor {floor:.0f}" for title, (taken, floor) in totals.items()
    ]


def measure(
    folder: Path, options: dict[str, Any], ceilings: Ceilings, steps: int, file: str = "model.onnx"
) -> tuple[Times, list[str]]:
    model = rb.load(folder / file, device="cuda", **options)
    case = case_in(folder, [port.name for port in model.inputs], options["precision"])
    inputs = [rb.tensor(np.load(path)).to("cuda") for path in case.inputs.values()]
    start = time.perf_counter()
    error = case.error_of(np.asarray(model(*inputs).to("cpu")))
    row = {"error": error, "build_s": time.perf_counter() - start}
    row["ms"] = median_ms(lambda: model(*inputs), synchronized_clock(model.device.synchronize))
    return row, furthest_steps(model.profile(*inputs), ceilings, steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=list(SURVEY), metavar="NETWORK[:BATCH]", help=" ".join(SURVEY))
    parser.add_argument("--precision", choices=TOLERANCES, default="f16")
    parser.add_argument("--no-libraries", action="store_true", help="for Rabbet")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--steps", type=int, default=3, help="how many to list for each network")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument(
        "--folder", type=Path, help="keeps the files and the peers' times, for the next run on this GPU"
    )
    flags = parser.parse_args()
    if unknown := {name.partition(":")[0] for name in flags.networks} - set(SURVEY):
        parser.error(f"there is no network {min(unknown)}")
    with tempfile.TemporaryDirectory(prefix="rabbet-survey-") as scratch:
        root = (flags.folder or Path(scratch)) / flags.precision
        options = {"precision": flags.precision, "libraries": not flags.no_libraries}
        missing = [name for name in flags.networks if not (root / name / "peers.json").exists()]
        with ProcessPoolExecutor(flags.jobs, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            jobs = {
                name: pool.submit(prepare, name, root / name, flags.precision, not flags.no_peers) for name in missing
            }
            for name, job in jobs.items():
                if error := job.exception():
                    print(f"{name}: {str(error)[:200]}", file=sys.stderr)
                else:
                    (root / name / "peers.json").write_text(json.dumps(job.result()))
                    print(name, job.result(), file=sys.stderr, flush=True)

        right = 0
        ceilings = measure_ceilings()
        print(torch.cuda.get_device_name(), asdict(ceilings), end="\n\n")
        print("| Network | Batch | Best peer, ms | Rabbet, ms | Speed-up | Error | Build, s |\n" + "|---" * 7 + "|")
        for name in (name for name in flags.networks if (root / name / "peers.json").exists()):
            peer = min(json.loads((root / name / "peers.json").read_text()).values(), default=np.nan)
            try:
                row, steps = measure(root / name, options, ceilings, flags.steps)
            except rb.Error as error:
                print(f"| {name} | failed: {error} |")
                continue
            figures = (
                f"{peer:.3f} | {row['ms']:.3f} | {peer / row['ms']:.2f} | {row['error']:.1e} | {row['build_s']:.1f}"
            )
            print(f"| {name} | {network(name)[1]} | {figures} |", flush=True)
            print(*(f"  {step}" for step in steps), sep="\n", file=sys.stderr, flush=True)
            right += row["error"] <= TOLERANCES[flags.precision]
    sys.exit(right < len(flags.networks))


if __name__ == "__main__":
    main()
