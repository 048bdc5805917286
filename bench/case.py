"""What every engine is given, and what it hands back."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float32]

# The largest relative L2 error allowed against PyTorch in f32 on the CPU.
TOLERANCES = {"f32": 1e-4, "tf32": 1e-2, "f16": 1e-2, "bf16": 8e-2}


@dataclass(frozen=True)
class Case:
    """One model at one batch size. It holds paths, not data, because other processes read it."""

    onnx_model: Path
    torch_model: Path
    inputs: dict[str, Path]
    expected: Path
    device: str
    precision: str
    threads: int

    def error_of(self, output: Array) -> float:
        """The relative L2 error of the batch's worst item."""
        expected = np.load(self.expected)
        if output.shape != expected.shape:
            raise ValueError(f"the output's shape is {output.shape}, not {expected.shape}")
        difference, size = (np.linalg.norm(x.reshape(len(x), -1), axis=1) for x in (output - expected, expected))
        return float(np.max(difference / size))


@dataclass(frozen=True)
class Measurement:
    median_ms: float
    error: float

    def is_right(self, precision: str) -> bool:
        return self.error <= TOLERANCES[precision]  # false for NaN


@dataclass(frozen=True)
class Failure:
    failure: str
