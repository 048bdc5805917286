"""OrtValue, and onnxruntime's names for types and devices."""

import functools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from .. import _core
from .._arrays import NUMPY_NAMES, DTypeLike, NumPyArray, as_dtype, class_of, needs_native_copy, numpy_dtype
from .._core import Device, DType, Error, Tensor
from .streams import ordered

ElementType = DTypeLike | int

# ONNX's TensorProto.DataType.
ONNX_TYPES = {
    1: DType.f32,
    2: DType.u8,
    3: DType.i8,
    4: DType.u16,
    5: DType.i16,
    6: DType.i32,
    7: DType.i64,
    9: DType.boolean,
    10: DType.f16,
    11: DType.f64,
    12: DType.u32,
    13: DType.u64,
    16: DType.bf16,
    17: DType.f8e4m3,
    19: DType.f8e5m2,
}
ONNX_NUMBERS = {dtype: number for number, dtype in ONNX_TYPES.items()}
ONNX_NAMES = NUMPY_NAMES | {
    DType.f32: "float",
    DType.f64: "double",
    DType.f8e4m3: "float8e4m3fn",
    DType.f8e5m2: "float8e5m2",
}
TYPE_NAMES = {dtype: f"tensor({name})" for dtype, name in ONNX_NAMES.items()}


class InvalidArgument(Error, ValueError):
    """A script that was written for either library catches it."""


def dtype_of(element_type: ElementType) -> DType:
    """From NumPy's type or ONNX's number. A string is NumPy's, so "i8" has eight bytes."""
    if not isinstance(element_type, int):
        return as_dtype(np.dtype(element_type) if isinstance(element_type, str) else element_type)
    if element_type not in ONNX_TYPES:
        raise InvalidArgument(f"Rabbet lacks ONNX's element type {element_type}")
    return ONNX_TYPES[element_type]


def device_of(device_type: str, device_id: int) -> Device:
    if device_type not in ("cpu", "cuda", "gpu"):
        raise InvalidArgument(f"device_type must be 'cpu' or 'cuda', but got {device_type!r}")
    return Device("cpu" if device_type == "cpu" else f"cuda:{device_id}")


def size_of(dtype: DType) -> int:
    """In bytes, with no need of ml_dtypes."""
    return {DType.bf16: 2, DType.f8e4m3: 1, DType.f8e5m2: 1}.get(dtype) or numpy_dtype(dtype).itemsize


class OrtValue:
    """A dense, row-major tensor on a device. When a method returns, its work is done."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    @classmethod
    def ortvalue_from_numpy(cls, numpy_obj: NumPyArray, device_type: str = "cpu", device_id: int = 0) -> Self:
        """On the CPU it shares a row-major array's memory."""
        if not isinstance(numpy_obj, np.ndarray):
            raise TypeError(f"expected a NumPy array, but got a {class_of(numpy_obj)}")
        device = device_of(device_type, device_id)
        if device.kind == "cpu" and numpy_obj.flags.c_contiguous and not needs_native_copy(numpy_obj):
            return cls(_core.from_dlpack(numpy_obj))
        with ordered([device]):
            return cls(_core.tensor(numpy_obj, device=device))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: NumPyArray, onnx_element_type: int) -> Self:
        """Shares the array's memory, and reads its bits as another type of the same size."""
        dtype = dtype_of(onnx_element_type)
        if data.itemsize != size_of(dtype) or not data.flags.c_contiguous:
            raise InvalidArgument(f"{dtype.name} needs a row-major array whose elements have {size_of(dtype)} bytes")
        return cls(_core.wrap_address(data.ctypes.data, data.shape, dtype, "cpu", data, not data.flags.writeable))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: ElementType, device_type: str = "cpu", device_id: int = 0
    ) -> Self:
        device = device_of(device_type, device_id)
        with ordered([device]):
            return cls(_core.zeros(shape, dtype_of(element_type), device))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> Self:
        """Shares the memory."""
        tensor = _core.from_dlpack(data)
        if not tensor.is_contiguous():
            raise InvalidArgument(f"an OrtValue is row-major, but this {class_of(data)} has strides {tensor.strides}")
        return cls(tensor)

    def update_inplace(self, data: "NumPyArray | OrtValue") -> None:
        """Overwrites the values, at the same address."""
        if not isinstance(data, np.ndarray | OrtValue):
            raise TypeError(f"expected a NumPy array or an OrtValue, but got a {class_of(data)}")
        source, target = data._tensor if isinstance(data, OrtValue) else _core.from_dlpack(data), self._tensor
        if (source.dtype, source.size) != (target.dtype, target.size):
            raise InvalidArgument(
                f"update_inplace: the value is {describe(target)}, but the data is {describe(source)}"
            )
        with ordered([source.device, target.device]):
            target[...] = _core.reshape(source, target.shape)

    def numpy(self) -> NumPyArray:
        """Shares the memory on the CPU, and downloads a GPU's."""
        with ordered([self._tensor.device]):
            return self._tensor.numpy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NumPyArray:
        with ordered([self._tensor.device]):
            return self._tensor.__array__(dtype, copy)

    def __dlpack__(self, **options: Any) -> object:
        return self._tensor.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._tensor.__dlpack_device__()

    @functools.cached_property
    def _address(self) -> int:
        return _core.address_of(self._tensor)

    def data_ptr(self) -> int:
        return self._address

    def device_name(self) -> str:
        return self._tensor.device.kind

    def shape(self) -> list[int]:
        return list(self._tensor.shape)

    def data_type(self) -> str:
        return TYPE_NAMES[self._tensor.dtype]

    def element_type(self) -> int:
        return ONNX_NUMBERS[self._tensor.dtype]

    def tensor_size_in_bytes(self) -> int:
        return self._tensor.size * size_of(self._tensor.dtype)

    def has_value(self) -> bool:
        return True

    def is_tensor(self) -> bool:
        return True

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return False


def checked(value: object) -> OrtValue:
    if not isinstance(value, OrtValue):
        raise TypeError(f"expected an OrtValue of Rabbet's, but got a {class_of(value)}")
    return value


def describe(tensor: Tensor) -> str:
    return f"{tensor.dtype.name}{list(tensor.shape)}"
