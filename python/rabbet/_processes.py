"""What `multiprocessing` needs: a fork that works, and tensors that pickle."""

import copyreg
import ctypes
import os
from typing import Any

from . import _core
from ._arrays import ML_DTYPES, NumPyArray
from ._core import Device, DType, Tensor

OMP_PAUSE_SOFT = 1


def rest_threads_before_forks() -> None:
    """A child would wait for ever for its parent's OpenMP threads. Ended first, they start again in both."""
    # The engine calls the process's global OpenMP if there is one, such as torch's, and else its own.
    libraries = ctypes.CDLL(None), ctypes.CDLL(_core.__file__)

    def rest() -> None:
        for library in libraries:
            if pause := getattr(library, "omp_pause_resource_all", None):
                pause(OMP_PAUSE_SOFT)

    os.register_at_fork(before=rest)


def restored(values: NumPyArray, dtype: str, device: Device) -> Tensor:
    """Pickles hold this function's name."""
    return _core.tensor(values, dtype, device)


def reduced(tensor: Tensor) -> tuple[Any, ...]:
    values = _core.cast(tensor, DType.f32) if tensor.dtype in ML_DTYPES else tensor  # ml_dtypes may be missing
    return restored, (values.numpy(), tensor.dtype.name, tensor.device)


def pickle_tensors() -> None:
    copyreg.pickle(Tensor, reduced)
