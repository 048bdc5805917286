"""Exports models, checks Rabbet's outputs, and times it beside its peers, one engine at a time.

Each result goes to standard error as it arrives, and the table to standard output at the end.
The exit status is 1 if Rabbet failed or was wrong.
"""

import argparse
import json
import multiprocessing
import os
import platform
import re
import sys
import tempfile
import textwrap
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import onnxruntime
import torch

import models
from case import TOLERANCES, Case, Failure, Measurement
from floors import Floors, measure_ceilings
from peers import PEERS
from report import Row, table_head, table_row
from subject import measure_rabbet

DEFAULTS = {
    "cuda": {"batches": [1, 32, 256], "precision": "f16", "peers": ["torch-eager", "torch-compile", "torch-fused"]},
    "cpu": {"batches": [1], "precision": "f32", "peers": ["onnxruntime"]},
}

Result = TypeVar("Result", bound=Measurement)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--rabbet", type=Path, default=Path(__file__).parents[1] / "build/rabbet", metavar="PATH", help="the program")
    add("--device", choices=DEFAULTS, default="cuda" if torch.cuda.is_available() else "cpu")
    add("--models", nargs="+", choices=models.RECIPES, default=["resnet50"])
    add("--batches", nargs="+", type=positive, metavar="N", help="default: 1 32 256 on a GPU, 1 on the CPU")
    add("--peers", nargs="*", choices=PEERS, help="default: torch's three on a GPU, onnxruntime on the CPU")
    add("--precision", choices=TOLERANCES, help="default: f16 on a GPU, f32 on the CPU")
    add("--tune", choices=["off", "quick", "full"], default="quick")
    add("--threads", type=positive, default=len(os.sched_getaffinity(0)), metavar="N", help="for every engine")
    add("--json", type=Path, metavar="FILE", help="also write the results here, after each row")
    parser.set_defaults(**DEFAULTS[parser.parse_args().device])
    arguments = parser.parse_args()
    arguments.rabbet = arguments.rabbet.resolve()
    if not arguments.rabbet.is_file():
        parser.error(f"there is no program at {arguments.rabbet}: run ./dev build, or pass --rabbet")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch finds no GPU")
    return arguments


def hardware(arguments: argparse.Namespace) -> str:
    if arguments.device == "cuda":
        return str(torch.cuda.get_device_name())
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{name[1] if name else platform.machine()}, {arguments.threads} threads"


class PeerProcess:
    """Runs peers in a process that is replaced after a failure, since a CUDA error can outlive its call."""

    def __init__(self) -> None:
        self._pool: ProcessPoolExecutor | None = None

    def measure(self, peer: str, case: Case) -> Measurement:
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            return self._pool.submit(measure_peer, peer, case).result()
        except Exception:
            self.close()
            raise

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown()
        self._pool = None


def measure_peer(peer: str, case: Case) -> Measurement:
    try:
        return PEERS[peer](case)
    except Exception as error:  # some of torch's exceptions cannot cross to another process
        raise RuntimeError(f"{type(error).__name__}: {error}") from error


def attempt(title: str, measure: Callable[[], Result]) -> Result | Failure:
    result: Result | Failure
    try:
        result = measure()
    except Exception as error:
        result = Failure(textwrap.shorten(str(error), 600))
    print(f"{title}: {json.dumps(asdict(result))}", file=sys.stderr, flush=True)
    return result


def prepare_cases(name: str, arguments: argparse.Namespace, folder: Path) -> Iterator[tuple[int, Case]]:
    """Each batch size with its case."""
    model, random_inputs = models.create(name), models.RECIPES[name].random_inputs
    models.export(model, random_inputs(2), folder / "model.onnx")
    torch.save(model, folder / "model.pt")
    for batch in arguments.batches:
        inputs = random_inputs(batch)
        case = Case(
            onnx_model=folder / "model.onnx",
            torch_model=folder / "model.pt",
            inputs={key: folder / f"{key}.npy" for key in inputs},
            expected=folder / "expected.npy",
            device=arguments.device,
            precision=arguments.precision,
            threads=arguments.threads,
        )
        for key, value in inputs.items():
            np.save(case.inputs[key], value.numpy())
        slices = zip(*(value.split(16) for value in inputs.values()), strict=True)
        np.save(case.expected, torch.cat([model(*values) for values in slices]).numpy())
        yield batch, case


def measure_rows(arguments: argparse.Namespace) -> Iterator[Row]:
    ceilings = measure_ceilings() if arguments.device == "cuda" and arguments.precision in ("f16", "bf16") else None
    with tempfile.TemporaryDirectory(prefix="rabbet-bench-") as folder, closing(PeerProcess()) as process:
        for name in arguments.models:
            for batch, case in prepare_cases(name, arguments, Path(folder)):
                title = f"{name}, batch {batch}"
                rabbet = attempt(f"{title}, rabbet", partial(measure_rabbet, arguments.rabbet, case, arguments.tune))
                peers = {p: attempt(f"{title}, {p}", partial(process.measure, p, case)) for p in arguments.peers}
                floors = None
                if ceilings and not isinstance(rabbet, Failure):
                    floors = Floors(
                        rabbet.operations / ceilings.operations_a_ms, rabbet.moved_bytes / ceilings.bytes_a_ms
                    )
                yield Row(name, batch, case.precision, rabbet, peers, floors)


def main() -> int:
    arguments = parse_arguments()
    setup = {
        "hardware": hardware(arguments),
        "precision": arguments.precision,
        "tune": arguments.tune,
        "torch": torch.__version__,
        "onnxruntime": onnxruntime.__version__,
    }
    rows = []
    try:
        for row in measure_rows(arguments):
            rows.append(row)
            if arguments.json:
                arguments.json.write_text(json.dumps(setup | {"rows": [asdict(r) for r in rows]}, indent=2) + "\n")
    finally:  # an interrupted run still shows what it has
        print("; ".join(f"{key}: {value}" for key, value in setup.items()), end="\n\n")
        print(table_head(arguments.peers), *map(table_row, rows), sep="\n", flush=True)
    return 0 if all(row.rabbet_is_right() for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
