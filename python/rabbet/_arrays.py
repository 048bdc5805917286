"""The conversions that are easier to write in Python. The extension calls them off its fast paths."""

import os
import sys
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

KINDS = {"f": "float", "i": "int", "u": "uint"}
# NumPy has these only through ml_dtypes.
ML_DTYPES = {DType.bf16: "bfloat16", DType.f8e4m3: "float8_e4m3fn", DType.f8e5m2: "float8_e5m2"}
IRREGULAR_NAMES = ML_DTYPES | {DType.boolean: "bool"}
NUMPY_NAMES = {dtype: IRREGULAR_NAMES.get(dtype) or KINDS[dtype.name[0]] + dtype.name[1:] for dtype in DType}
DTYPES = {name: dtype for dtype in DType for name in (dtype.name, NUMPY_NAMES[dtype])}
REFLECTED: dict[np.ufunc, str] = {
    np.add: "__radd__",
    np.subtract: "__rsub__",
    np.multiply: "__rmul__",
    np.divide: "__rtruediv__",
    np.floor_divide: "__rfloordiv__",
    np.remainder: "__rmod__",
    np.power: "__rpow__",
    np.matmul: "__rmatmul__",
    np.bitwise_and: "__rand__",
    np.bitwise_or: "__ror__",
    np.bitwise_xor: "__rxor__",
    np.left_shift: "__rlshift__",
    np.right_shift: "__rrshift__",
}
COMPARISONS: dict[np.ufunc, str] = {
    np.equal: "__eq__",
    np.not_equal: "__ne__",
    np.less: "__gt__",
    np.less_equal: "__ge__",
    np.greater: "__lt__",
    np.greater_equal: "__le__",
}


def as_dtype(dtype: DTypeLike) -> DType:
    """A string is Rabbet's name or NumPy's long one, so "i8" has eight bits."""
    if isinstance(dtype, DType):
        return dtype
    name = np.dtype(dtype).name if isinstance(dtype, type | np.dtype) else str(dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise Error(f"Rabbet has no dtype '{name}': it has {', '.join(known.name for known in DType)}")
    return DTYPES[name]


def numpy_dtype(dtype: DType) -> np.dtype[Any]:
    if dtype not in ML_DTYPES:
        return np.dtype(NUMPY_NAMES[dtype])
    try:
        import ml_dtypes
    except ImportError:
        raise Error(f"NumPy has no {dtype.name}: cast the tensor to f32, or install ml_dtypes") from None
    added: np.dtype[Any] = np.dtype(getattr(ml_dtypes, ML_DTYPES[dtype]))
    return added


def is_dtype(dtype: DType, other: Any) -> bool:
    try:
        return as_dtype(other) is dtype
    except (Error, TypeError):
        return False


def class_of(value: object) -> str:
    """With its package, since several have a Tensor."""
    module = type(value).__module__
    package = "rabbet" if module.startswith("rabbet._") else module
    return type(value).__qualname__ if module == "builtins" else f"{package}.{type(value).__qualname__}"


def fields_of(record: object, *names: str) -> str:
    """With no names, all of its properties."""
    fields = names or [name for name, member in vars(type(record)).items() if isinstance(member, property)]
    return f"{type(record).__name__}({', '.join(f'{name}={getattr(record, name)!r}' for name in fields)})"


def plain_array(data: Any) -> NumPyArray:
    try:
        return np.asarray(data)
    except TypeError:  # ml_dtypes takes no tensor for an element of a list
        if not isinstance(data, Sequence):
            raise
    return np.array([plain_array(item) for item in data])


def fit_to_copy(data: Any, dtype: DTypeLike | None) -> Any:
    """As in NumPy, an array's values wrap around, but Python's numbers must fit."""
    if hasattr(data, "resolve_neg"):
        return data.resolve_neg()
    if dtype is None or not isinstance(data, int | float | Sequence):
        return data
    wanted, plain = as_dtype(dtype), plain_array(data)
    is_huge = plain.dtype == object and all(isinstance(value, int | float) for value in plain.flat)
    if not is_huge and (wanted.name[0] not in "iu" or plain.dtype.kind not in "iuf"):
        return data
    try:  # from the numbers themselves, since `plain` may have rounded them to f64
        return np.array(data, numpy_dtype(wanted) if wanted.name[0] in "iu" else np.float64)
    except (OverflowError, ValueError) as error:
        raise Error(f"the values do not fit {wanted.name}: {error}") from None


def snapshot(data: Any) -> NumPyArray:
    if hasattr(data, "detach"):  # NumPy takes no torch tensor that has a gradient or is on a GPU
        data = data.detach().cpu()
    is_foreign = hasattr(data, "__dlpack__") and not isinstance(data, np.ndarray)
    return np.array(np.from_dlpack(data) if is_foreign else exact_array(data))


def needs_native_copy(data: Any) -> bool:
    if not isinstance(data, np.ndarray):
        return False
    return not (data.flags.aligned and data.dtype.isnative) or data.dtype.name in ML_DTYPES.values()


def exact_array(data: Any) -> NumPyArray:
    """NumPy would round a list to f64 if some of its integers need u64 and others do not."""
    array = plain_array(data)
    if isinstance(data, Sequence) and array.dtype == np.float64 and (array >= 2**63).any():
        numbers = np.array(data, object)
        if all(isinstance(number, int) and number >= 0 for number in numbers.flat):
            return numbers.astype(np.uint64)
    return array


def native_copy(data: Any) -> tuple[NumPyArray, DType]:
    """The bits of the values, aligned and in this machine's byte order, and their type."""
    array = exact_array(data)
    if array.dtype.name not in DTYPES:
        raise Error(f"expected an array of real numbers, but this {class_of(data)} holds {array.dtype.name}")
    copy = array.astype(array.dtype.newbyteorder("="), order="C")
    return copy.view(f"u{copy.itemsize}"), DTYPES[array.dtype.name]


def is_of_torch(array: object) -> bool:
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))


def stream_of_torch(device_index: int) -> int | None:
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return int(cuda.current_stream(device_index).cuda_stream) if cuda and cuda.is_initialized() else None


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


def apply_ufunc(ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> Any:
    """`array + tensor` is Rabbet's to compute. NumPy does the rest, `array += tensor` too, on the tensors' values."""
    reflected = REFLECTED.get(ufunc) or COMPARISONS.get(ufunc)
    if method == "__call__" and not options and reflected and isinstance(inputs[0], np.ndarray | np.generic):
        left, right = inputs
        # NumPy makes an array of a scalar before it compares.
        return getattr(right, reflected)(left[()] if ufunc in COMPARISONS and not left.ndim else left)
    if any(isinstance(target, Tensor) for target in (inputs[:1] if method == "at" else options.get("out", ()))):
        return NotImplemented

    def plain(value: Any) -> Any:
        return value.numpy() if isinstance(value, Tensor) else value

    return getattr(ufunc, method)(*map(plain, inputs), **{name: plain(value) for name, value in options.items()})


def rows(tensor: Tensor) -> Iterator[Tensor]:
    return (tensor[row] for row in range(len(tensor)))
