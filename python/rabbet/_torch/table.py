"""The table from ATen's operators to Rabbet's, and the rules of types that its rows share."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from .. import _core as rb
from .._core import DType, Size, Tensor

Row = TypeVar("Row", bound=Callable[..., Any])

DTYPES = {
    torch.bool: DType.boolean,
    torch.int8: DType.i8,
    torch.int16: DType.i16,
    torch.int32: DType.i32,
    torch.int64: DType.i64,
    torch.uint8: DType.u8,
    torch.float16: DType.f16,
    torch.bfloat16: DType.bf16,
    torch.float32: DType.f32,
    torch.float64: DType.f64,
}
FLOATS = (DType.f16, DType.bf16, DType.f32, DType.f64)
SHORT_INTEGERS = {DType.i8: (-(2**7), 2**8), DType.u8: (0, 2**8), DType.i16: (-(2**15), 2**16)}
SHORT_INTEGERS[DType.i32] = (-(2**31), 2**32)  # the least value, and how many there are
RANDOM = torch.Tag.nondeterministic_seeded
OPERAND_TYPES = {"Tensor", "number", "Optional[Tensor]", "Optional[number]", "List[Tensor]"}


@dataclass(frozen=True)
class Lowering:
    """`function` gets the operator's arguments in its schema's order. Its results are cast to PyTorch's dtypes."""

    function: Callable[..., Any]
    # Which type the tensors and numbers among the arguments are given first. "opmath" is the result's, but as in
    # PyTorch's arithmetic a tensor with no axes is not rounded to 16 bits.
    operands: Literal["own", "result", "opmath", "common"] = "own"
    typed: bool = False  # the result's dtype comes before the arguments
    sees_node: bool = False  # the node comes before them
    takes: Callable[..., bool] | None = None  # sees the same arguments, with fake tensors
    results: int | None = None  # of an operator's several, how many of the first it computes
    whole: bool = False  # torch would decompose the operator before any table is asked
    linear: bool = False  # in its one tensor, so that its gradient needs only that one's shape


TABLE: dict[str, Lowering] = {}


def lowers(names: str, **traits: Any) -> Callable[[Row], Row]:
    def enter(function: Row) -> Row:
        TABLE.update(dict.fromkeys(names.split(), Lowering(function, **traits)))
        return function

    return enter


def name_of(target: Any) -> str:
    """As in "relu" and "add.Tensor". Outside ATen, it starts with its namespace."""
    return target.name().removeprefix("aten::") if isinstance(target, torch._ops.OpOverload) else str(target)


def overload(name: str) -> Any:
    packet, _, which = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), which or "default")


def value_of(node: Node) -> Any:
    return node.meta.get("val")


def is_view(node: Node) -> bool:
    return getattr(node.target, "is_view", False) or node.target is torch.ops.aten._unsafe_view.default


def arguments_of(node: Node, value: Callable[[Node], Any]) -> list[Any]:
    rest = node.target._schema.arguments[len(node.args) :]
    return list(map_arg([*node.args, *(node.kwargs.get(one.name, one.default_value) for one in rest)], value))


def objection(node: Node) -> str | None:
    """Why the table cannot take an operator, if so."""
    if (lowering := TABLE.get(name_of(node.target))) is None:
        is_random = RANDOM in getattr(node.target, "tags", ())
        return "it draws from PyTorch's generator" if is_random else "Rabbet lacks it"
    arguments = arguments_of(node, value_of)
    for value in tree_leaves([arguments, value_of(node)]):
        if isinstance(value, complex):
            return "Rabbet has no complex numbers"
        if isinstance(value, torch.Tensor):
            if value.dtype not in DTYPES:
                return f"it has a tensor of {value.dtype}"
            if value.layout != torch.strided or value.is_nested or value.is_neg():
                return "it has a sparse, nested or lazily negated tensor"
    picked = [user.args[1] for user in node.users if user.target is operator.getitem and user.users]
    if lowering.results is not None and max(picked, default=0) >= lowering.results:
        return f"Rabbet lacks its result {max(picked)}"
    return None if lowering.takes is None or lowering.takes(*arguments) else "Rabbet lacks it for these arguments"


def lower(node: Node, value: Callable[[Node], Any]) -> Any:
    """Records an operator in the current trace."""
    lowering, expected = TABLE[name_of(node.target)], value_of(node)
    several = isinstance(expected, tuple | list)
    dtypes: list[Any] = [fake is not None and DTYPES[fake.dtype] for fake in (expected if several else [expected])]
    arguments = arguments_of(node, value)
    if lowering.operands != "own":
        dtype = common_dtype(arguments_of(node, value_of)[:2]) if lowering.operands == "common" else dtypes[0]
        for place, (given, declared) in enumerate(zip(arguments, node.target._schema.arguments, strict=True)):
            if lowering.operands == "opmath" and isinstance(given, Tensor) and given.ndim == 0 and given.dtype != dtype:
                arguments[place] = rb.cast(given, compute_dtype(dtype))
            elif str(declared.type) in OPERAND_TYPES:
                arguments[place] = operand(given, dtype)
    results = lowering.function(*dtypes[: lowering.typed], *[node][: lowering.sees_node], *arguments)
    if not several:
        return rb.cast(results, dtypes[0])
    pairs = zip([results] if isinstance(results, Tensor) else results, dtypes, strict=False)
    return [None if dtype is False else rb.cast(x, dtype) for x, dtype in pairs]  # a gradient may be unwanted


def common_dtype(values: Sequence[Any]) -> DType:
    def stand_in(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return torch.empty([1][: value.ndim], dtype=value.dtype, device="meta")
        return {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}.get(type(value), value)

    return DTYPES[torch.result_type(*map(stand_in, values))]


def operand(value: Any, dtype: DType) -> Any:
    """A number stays one, and wraps around as in PyTorch."""
    match value:
        case Tensor():
            return rb.cast(value, dtype)
        case Size():
            return rb.cast(rb.tensor_of(value), compute_dtype(dtype))
        case list() | tuple():
            return [operand(each, dtype) for each in value]
        case int() if dtype in SHORT_INTEGERS:
            least, count = SHORT_INTEGERS[dtype]
            return (value - least) % count + least
    return value


def scalar(value: Any, dtype: DType) -> Tensor:
    """A tensor with no axes."""
    if isinstance(value, Tensor | Size):
        return rb.cast(operand(value, dtype), dtype)
    number = float(value) if dtype in FLOATS else bool(value) if dtype == DType.boolean else int(value)
    return rb.full((), operand(number, dtype), dtype)


def compute_dtype(dtype: DType) -> DType:
    return DType.f32 if dtype in (DType.f16, DType.bf16) else dtype


def widened(x: Tensor) -> Tensor:
    return rb.cast(x, compute_dtype(x.dtype))


def scaled(x: Any, factor: Any) -> Any:
    return x if not isinstance(factor, Tensor) and factor == 1 else x * factor


def of_floats(x: Any, *_: Any) -> bool:
    return bool(x.is_floating_point())
