"""One stretch of a graph that runs in Rabbet."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from .. import _core as rb
from .._core import Tensor
from .._functions import Function, Options, label
from .report import reporting
from .sizes import evaluate, shape_of
from .table import DTYPES, lower, scalar, value_of
from .weights import Freezer

LEGACY_STREAM = 1  # DLPack's name for stream 0


def formula_of(value: Any) -> Any:
    return value.node.expr if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) else None


def symbols_in(value: Any) -> set[Any]:
    formulas = map(formula_of, value.shape if isinstance(value, torch.Tensor) else [value])
    return {symbol for formula in formulas if formula is not None for symbol in formula.free_symbols}


def example(size: Any) -> int:
    """Adds no guard. A size that depends on data counts as large."""
    if isinstance(size, int):
        return size
    hint = size.node.hint
    return int(evaluate(formula_of(size), dict.fromkeys(symbols_in(size), 4096)) if hint is None else hint)


def memory_order(fake: Any) -> list[int] | None:
    """The axes from the outermost in, or None if that is their own order."""
    strides = [example(stride) for stride in fake.stride()]
    long = [axis for axis, size in enumerate(fake.shape) if example(size) > 1]
    if long == sorted(long, key=lambda axis: -strides[axis]):
        return None
    return sorted(range(fake.ndim), key=lambda axis: (-strides[axis], axis not in long))


def is_python_float(node: Node) -> bool:
    """Dynamo passes a float that may change as such a tensor."""
    fake = value_of(node)
    return bool(node.meta.get("was_number") and fake.ndim == 0 and fake.dtype == torch.float64 and fake.is_cpu)


class Piece:
    """`nodes` are in order, and include the tensors that it is given and the numbers that it reads."""

    def __init__(
        self,
        nodes: list[Node],
        weights: list[Node],
        given: list[Node],
        results: list[Node],
        device: Any,
        options: Options,
    ) -> None:
        self._nodes, self._weights, self._results, self._device = nodes, weights, results, device
        self._options: Options = {**options, "device": str(device)}
        self.scalars = list(filter(is_python_float, given))
        self.arguments = [node for node in given if not is_python_float(node)]
        self._formulas = {node: formula for node in nodes if (formula := formula_of(value_of(node))) is not None}
        # A symbol is read from an argument's shape where it can be, since the engine follows those.
        self._axes = {
            formula: (node, axis)
            for node in reversed(self.arguments)
            for axis, formula in enumerate(map(formula_of, value_of(node).shape))
            if formula is not None
        }
        needed = {symbol for formula in self._formulas.values() for symbol in formula.free_symbols}
        self.missing_symbols = sorted(needed - self._axes.keys(), key=str)
        self._orders = [node.meta.get("order") or memory_order(value_of(node)) for node in results]
        self._inverses = [order and sorted(range(len(order)), key=order.__getitem__) for order in self._orders]
        self._is_anchored = any(value_of(node).device == device for node in self.arguments)
        self._freezer = Freezer(len(weights), self._compile)

    def run(self, weights: list[Any], arguments: list[Any], numbers: list[Any]) -> list[Any]:
        function, passed = self._freezer.function_for(weights)
        if not self._is_anchored:  # the engine takes torch's stream from an argument
            arguments.append(torch.empty(1, device=self._device))
        operands = (*numbers, *passed, *arguments)
        results = function(*operands)
        if (report := reporting.get()) is not None:
            target = report.target
            report.plans.append(function.predict(*operands, target=target) if target else function.explain(*operands))
            report.constant_weights += len(weights) - len(passed)
            report.passed_weights += len(passed)
        index = self._device.index if self._device.type == "cuda" else None
        stream = None if index is None else torch._C._cuda_getCurrentRawStream(index) or LEGACY_STREAM
        taken = [torch.from_dlpack(result.__dlpack__(stream=stream)).contiguous() for result in results]
        return [x.permute(order) if order else x for x, order in zip(taken, self._inverses, strict=True)]

    def _compile(self, constants: Sequence[Tensor | None]) -> Function:
        return Function(functools.partial(self._trace, constants), **self._options)

    def _trace(self, constants: Sequence[Tensor | None], *operands: Any) -> list[Tensor]:
        given = iter(operands)
        symbols = {symbol: next(given) for symbol in self.missing_symbols}
        values: dict[Node, Any] = {node: scalar(next(given), DTYPES[torch.float64]) for node in self.scalars}
        for node, constant in zip(self._weights, constants, strict=True):
            values[node] = next(given) if constant is None else constant
        values.update(zip(self.arguments, given, strict=False))
        symbols |= {formula: shape_of(values[node])[axis] for formula, (node, axis) in self._axes.items()}
        for node in self._nodes:
            if node in self._formulas:
                values[node] = evaluate(self._formulas[node], symbols)
            elif node in values:
                continue
            elif node.target is operator.getitem:
                values[node] = values[node.args[0]][node.args[1]]
            elif isinstance(value_of(node), int | float):
                values[node] = value_of(node)
            else:
                with label(node.name):
                    values[node] = lower(node, values.__getitem__)
        # In memory order, so that the results come with the strides that they have in eager mode.
        ordered = zip(map(values.__getitem__, self._results), self._orders, strict=True)
        return [rb.permute(x, order) if order else x for x, order in ordered]
