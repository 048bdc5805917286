"""Times one training step beside PyTorch's, or compares the losses of 200 steps. Both use bf16 over f32 weights.

The peer is torch.compile with a fused optimiser, and the whole step replayed as a CUDA graph.
"""

import argparse
import itertools
import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import nn
from torch._inductor.compile_fx import compile_fx
from torch.nn import functional

import rabbet as rb
import rabbet.torch
from timing import cuda_clock, gpu_turn, median_ms, synchronized_clock, take_gpu
from training_models import SMALL_TASKS, TASKS, Task, Weights

STEPS, BATCHES = 200, 4


def fresh(task: Task, device: str) -> tuple[nn.Module, list[tuple[torch.Tensor, torch.Tensor]]]:
    torch.manual_seed(0)
    module = task.module().to(device, memory_format=torch.channels_last)
    return module, [(x.to(device), y.to(device)) for x, y in (task.batch() for _ in range(BATCHES))]


class TorchTrainer:
    def __init__(self, task: Task, device: str, is_bf16: bool = True) -> None:
        self.module, self.batches = fresh(task, device)
        self.optimizer = task.torch_optimizer(self.module, capturable=device == "cuda")
        self.is_bf16 = is_bf16

    def loss(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        with torch.autocast(x.device.type, torch.bfloat16, self.is_bf16):
            return functional.cross_entropy(self.module(x), y)

    def step(self, x: torch.Tensor, y: torch.Tensor, loss_of: Callable[..., Any] | None = None) -> torch.Tensor:
        self.optimizer.zero_grad()
        (loss := (loss_of or self.loss)(x, y)).backward()
        self.optimizer.step()
        return loss.detach()


class Trainer:
    def __init__(self, task: Task, device: str, precision: str = "bf16") -> None:
        def taken(values: torch.Tensor) -> rb.Tensor:
            copy = rb.tensor(values.detach().numpy(), device=device)
            return rb.channels_last(copy) if copy.ndim == 4 else copy

        def step(weights: Weights, statistics: Weights, optimizer: Any, x: rb.Tensor, y: rb.Tensor) -> Any:
            loss, gradients = rb.value_and_grad(lambda w: rb.cross_entropy(task.forward(w, statistics, x), y))(weights)
            optimizer.update(weights, gradients)
            return loss

        module, batches = fresh(task, "cpu")
        weights = {name: taken(values) for name, values in module.named_parameters()}
        statistics = {name: taken(values) for name, values in module.named_buffers() if values.is_floating_point()}
        self.state = weights, statistics, task.optimizer(weights)
        self.batches = [(taken(x), taken(y)) for x, y in batches]
        self.function = rb.compile(step, precision=precision)

    def step(self, x: rb.Tensor, y: rb.Tensor) -> Any:
        return self.function(*self.state, x, y)


def losses_of(trainer: Any) -> np.ndarray:
    losses = [trainer.step(*batch) for batch in itertools.islice(itertools.cycle(trainer.batches), STEPS)]
    return np.array([float(loss) for loss in losses])


def compare_losses(task: Task, device: str) -> dict[str, float]:
    """The mean distances from PyTorch's losses in f32: of its own in bf16, which is the noise, and of Rabbet's."""
    torch.backends.cuda.matmul.allow_tf32 = True
    exact = losses_of(TorchTrainer(task, device, is_bf16=False))
    theirs, ours = losses_of(TorchTrainer(task, device)), losses_of(Trainer(task, device))
    found = {
        "first": exact[0],
        "last": exact[-1],
        "noise": abs(theirs - exact).mean(),
        "ours": abs(ours - exact).mean(),
    }
    return {name: float(value) for name, value in found.items()}


def time_torch_step(name: str, compiler: Callable[..., Any] = compile_fx) -> tuple[float, float]:
    """Its milliseconds and its gigabytes. Steps compile side by side, and then tune and run one at a time."""

    def backend(graph: torch.fx.GraphModule, inputs: list[torch.Tensor]) -> Any:
        compiled = compiler(graph, inputs)
        take_gpu()
        return compiled

    torch.backends.cudnn.benchmark = True
    torch._functorch.config.force_non_lazy_backward_lowering = True
    with gpu_turn():
        trainer = TorchTrainer(TASKS[name], "cuda")
        del trainer.batches[1:]
        fast, side, graph = (
            torch.compile(trainer.loss, backend=backend, dynamic=False),
            torch.cuda.Stream(),
            torch.cuda.CUDAGraph(),
        )
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                trainer.step(*trainer.batches[0], fast)
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()  # so that cuDNN's trials do not count
        with torch.cuda.graph(graph, stream=side):
            trainer.step(*trainer.batches[0], fast)
        return median_ms(graph.replay, cuda_clock), torch.cuda.max_memory_allocated() / 1e9


def time_step(name: str, steps: int) -> dict[str, float]:
    trainer, device = Trainer(TASKS[name], "cuda"), rb.Device("cuda")
    arguments = [*trainer.state, *trainer.batches[0]]
    plan = trainer.function.explain(*arguments)
    clock = synchronized_clock(device.synchronize)
    bound = median_ms(trainer.function.bind(arguments, [rb.empty((), device=device)]), clock)
    called = median_ms(lambda: trainer.function(*arguments), clock)
    held = sum(array.size * int(array.dtype.name[1:]) // 8 for _, array in rb.named_arrays(arguments))
    totals: dict[str, list[float]] = {}
    for step in trainer.function.profile(*arguments).steps if steps else []:
        shapes = " ".join(str(spec.shape) for spec in step.inputs[:2])
        kind = f"{'+'.join(step.operations)[:60]} {shapes} {step.winner.provider} {step.winner.name}"
        totals.setdefault(kind, []).append(step.microseconds or 0)
    for kind, times in sorted(totals.items(), key=lambda item: -sum(item[1]))[:steps]:
        print(f"  {name}: {len(times)} x {np.mean(times):.1f} us, {kind}", file=sys.stderr)
    memory = held + plan.activation_bytes + plan.workspace_bytes + plan.constant_bytes
    return {"bound": bound, "called": called, "gb": memory / 1e9, "build": plan.build_seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), metavar="|".join(TASKS))
    parser.add_argument("--losses", choices=["cuda", "cpu"], help="compares the losses there; scaled down on the CPU")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--torch-backend", action="store_true", help="also times the peer's step through Rabbet")
    parser.add_argument("--steps", type=int, default=0, help="how many of the slowest steps to list for each")
    flags = parser.parse_args()
    if flags.losses:
        print("| Task | First loss | Last loss | PyTorch's bf16, from its f32 | Rabbet's bf16 |\n" + "|---" * 5 + "|")
        for name in flags.tasks:
            found = compare_losses((TASKS if flags.losses == "cuda" else SMALL_TASKS)[name], flags.losses)
            print(f"| {name} |", *(f"{value:.4f} |" for value in found.values()), flush=True)
        return
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        theirs = [(np.nan, np.nan)] * len(flags.tasks) if flags.no_peers else pool.map(time_torch_step, flags.tasks)
        ours = pool.map(time_torch_step, flags.tasks * flags.torch_backend, itertools.repeat(rabbet.torch.backend))
        peers, through_torch = list(theirs), list(ours)
    print(rb.Device("cuda").properties.model, end="\n\n")
    print("| Task | Bound, ms | Called, ms | Peer, ms | Gain | GB | Peer's GB | Build, s |\n" + "|---" * 8 + "|")
    for name, (peer, peer_gb) in zip(flags.tasks, peers, strict=True):
        row = time_step(name, flags.steps)
        times = f"{row['bound']:.4f} | {row['called']:.4f} | {peer:.4f} | {peer / row['bound']:.2f}"
        print(f"| {name} | {times} | {row['gb']:.2f} | {peer_gb:.2f} | {row['build']:.1f} |", flush=True)
    if flags.torch_backend:
        print("\n| Task | Through the back end, ms | Gain |\n" + "|---" * 3 + "|")
        for name, (peer, _), (ms, _) in zip(flags.tasks, peers, through_torch, strict=True):
            print(f"| {name} | {ms:.4f} | {peer / ms:.2f} |")


if __name__ == "__main__":
    main()
