"""The conversions that are easier to write in Python. The extension calls them off its fast paths."""

import os
from collections.abc import Iterator, Sequence
from types import EllipsisType
from typing import Any, Protocol, SupportsIndex, TypeAlias

import numpy as np
import numpy.typing as npt

from ._core import DType, Error, Tensor


class SupportsDLPack(Protocol):
    def __dlpack_device__(self) -> tuple[Any, int]: ...


NumPyArray: TypeAlias = npt.NDArray[Any]
ArrayLike: TypeAlias = Tensor | SupportsDLPack | np.generic | float | Sequence[Any]
DTypeLike: TypeAlias = DType | str | type | np.dtype[Any]
PathLike: TypeAlias = str | os.PathLike[str]
Position: TypeAlias = SupportsIndex | slice | EllipsisType | None
Index: TypeAlias = Position | tuple[Position, ...]

KINDS = {"b": "bfloat", "f": "float", "i": "int", "u": "uint"}
NUMPY_NAMES = {dtype: KINDS[dtype.name[0]] + dtype.name.lstrip("bfiu") for dtype in DType} | {DType.boolean: "bool"}
DTYPES = {name: dtype for dtype in DType for name in (dtype.name, NUMPY_NAMES[dtype])}


def as_dtype(dtype: DTypeLike) -> DType:
    """A string is Rabbet's name or NumPy's long one, so "i8" has eight bits."""
    if isinstance(dtype, DType):
        return dtype
    name = np.dtype(dtype).name if isinstance(dtype, type | np.dtype) else str(dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise Error(f"Rabbet has no dtype '{name}': it has {', '.join(known.name for known in DType)}")
    return DTYPES[name]


def numpy_dtype(dtype: DType) -> np.dtype[Any]:
    if dtype is not DType.bf16:
        return np.dtype(NUMPY_NAMES[dtype])
    try:
        import ml_dtypes
    except ImportError:
        raise Error("NumPy has no bf16: cast the tensor to f32, or install ml_dtypes") from None
    bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return bfloat16


def snapshot(data: Any) -> NumPyArray:
    is_foreign = hasattr(data, "__dlpack__") and not isinstance(data, np.ndarray)
    return np.array(np.from_dlpack(data) if is_foreign else data)


def native_copy(data: Any) -> tuple[NumPyArray, DType]:
    """The bits of the values, aligned and in this machine's byte order, and their type."""
    array = np.asarray(data)
    if array.dtype.name not in DTYPES:
        raise Error(f"expected an array of real numbers, but this {type(data).__name__} holds {array.dtype.name}")
    copy = array.astype(array.dtype.newbyteorder("="), order="C")
    return copy.view(f"u{copy.itemsize}"), DTYPES[array.dtype.name]


def dlpack_capsule(array: Any, stream: int | None) -> object:
    if getattr(array, "requires_grad", False):
        array = array.detach()
    try:
        return array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # a producer from before DLPack 1
        return array.__dlpack__(stream=stream)


class Memory:
    """The base of a NumPy array, which keeps its tensor alive."""

    def __init__(self, tensor: Tensor, address: int, read_only: bool, itemsize: int) -> None:
        self.tensor = tensor
        self.__array_interface__ = {
            "version": 3,
            "data": (address, read_only),
            "typestr": f"=u{itemsize}",
            "shape": tensor.shape,
            "strides": tuple(stride * itemsize for stride in tensor.strides),
        }


def view(tensor: Tensor, address: int, read_only: bool) -> NumPyArray:
    dtype = numpy_dtype(tensor.dtype)
    if tensor.size == 0:
        return np.empty(tensor.shape, dtype)
    return np.asarray(Memory(tensor, address, read_only, dtype.itemsize)).view(dtype)


def as_array(tensor: Tensor, dtype: npt.DTypeLike | None, copy: bool | None) -> NumPyArray:
    is_shared = tensor.device.kind == "cpu"
    converts = dtype is not None and np.dtype(dtype) != numpy_dtype(tensor.dtype)
    if copy is False and (converts or not is_shared):
        raise ValueError(f"a {tensor.dtype.name} tensor on {tensor.device} cannot become this array without a copy")
    array = tensor.numpy()
    return np.array(array, dtype) if converts or (copy and is_shared) else array


def rows(tensor: Tensor) -> Iterator[Tensor]:
    return (tensor[row] for row in range(len(tensor)))
