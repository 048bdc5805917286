"""The caller's own CUDA kernels."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from . import _core
from ._arrays import ArrayLike
from ._core import Device, Error, InOut, Tensor, TensorSpec


def three_sizes(sizes: int | Sequence[int]) -> list[int]:
    given = list(sizes) if isinstance(sizes, Sequence) else [sizes]
    if not 1 <= len(given) <= 3 or not all(0 <= size < 2**32 for size in given):
        raise Error(f"launch: a grid or a block has one to three sizes of 32 bits, but got {sizes}")
    return given + [1] * (3 - len(given))


def as_passed(argument: object) -> object:
    if isinstance(argument, np.generic):
        return argument.tobytes()
    if isinstance(argument, int | float):
        raise Error(f"launch: {argument} has no C type: pass a NumPy scalar, such as numpy.int32 or numpy.float32")
    return argument


class Module:
    """Device code, loaded on one GPU. Declare kernels `extern "C"`, so that their names are plain."""

    def __init__(self, module: _core.Module) -> None:
        self._module = module

    @classmethod
    def from_source(cls, source: str, device: Device | str = "cuda", options: Sequence[str] = ()) -> Self:
        return cls(_core.Module.from_source(source, device, options))

    @classmethod
    def from_ptx(cls, ptx: str, device: Device | str = "cuda") -> Self:
        return cls(_core.Module.from_ptx(ptx, device))

    @classmethod
    def from_cubin(cls, cubin: bytes, device: Device | str = "cuda") -> Self:
        return cls(_core.Module.from_cubin(cubin, Device(device)))

    def has_function(self, name: str) -> bool:
        return self._module.has_function(name)

    def launch(
        self,
        name: str,
        *arguments: ArrayLike | InOut | TensorSpec,
        grid: int | Sequence[int] = 1,
        block: int | Sequence[int] = 1,
        shared_bytes: int = 0,
    ) -> list[Tensor]:
        """Arrays arrive as pointers and NumPy scalars by value. Each TensorSpec is a new tensor, which is returned."""
        passed = [as_passed(argument) for argument in arguments]
        return self._module.launch(name, three_sizes(grid), three_sizes(block), shared_bytes, passed)
