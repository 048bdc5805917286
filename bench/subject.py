"""Checks and times Rabbet through its command line."""

import json
import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from case import Case, Measurement


@dataclass(frozen=True)
class RabbetMeasurement(Measurement):
    cold_build_s: float
    warm_build_s: float
    activation_bytes: int
    peak_device_bytes: int
    operations: float
    moved_bytes: int


def measure_rabbet(program: Path, case: Case, tune: str) -> RabbetMeasurement:
    shapes = []
    for name, path in case.inputs.items():
        shapes += ["--shape", f"{name}={'x'.join(map(str, np.load(path, mmap_mode='r').shape))}"]

    with tempfile.TemporaryDirectory(prefix="rabbet-bench-") as scratch:
        outputs = Path(scratch, "outputs")
        settings = ["--device", case.device, "--precision", case.precision, "--tune", tune]
        environment = os.environ | {"RABBET_CACHE_DIR": f"{scratch}/cache", "OMP_NUM_THREADS": str(case.threads)}

        def rabbet(command: str, *arguments: str | Path, **variables: str) -> str:
            line = [program, command, case.onnx_model, *arguments, *settings]
            done = subprocess.run(line, env=environment | variables, capture_output=True, text=True)
            if done.returncode != 0:
                raise RuntimeError(f"rabbet {command} ended with status {done.returncode}: {done.stderr.strip()}")
            return done.stdout

        # The first call fills the cache, so the choices that are checked are the ones that are timed.
        cold = json.loads(rabbet("bench", *shapes, "--json", CUDA_CACHE_DISABLE="1"))
        rabbet("run", *case.inputs.values(), "--out", outputs)
        warm = json.loads(rabbet("bench", *shapes, "--json"))
        work = [step["work"] for step in json.loads(rabbet("explain", *shapes, "--json"))["steps"]]
        return RabbetMeasurement(
            median_ms=warm["median_ms"],
            error=case.error_of(np.load(outputs / "output_0.npy")),
            cold_build_s=cold["build_s"],
            warm_build_s=warm["build_s"],
            activation_bytes=warm["activation_bytes"],
            peak_device_bytes=warm["peak_device_bytes"],
            operations=sum(part["operations"] for part in work),
            moved_bytes=sum(part["bytes"] for part in work),
        )
