"""Dropout in a graph with gradients: PyTorch draws the masks ahead of the plan, and Rabbet applies them.

They are the masks of eager mode and of a call under no_grad. Reentrant checkpointing relies on the latter.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from .. import _core as rb
from .._core import Tensor
from .piece import formula_of, symbols_in
from .report import MASKS
from .sizes import evaluate
from .table import compute_dtype, lowers, scalar, value_of, widened


def layout_of(fake: Any) -> list[Any]:
    return [fake.storage_offset(), *fake.shape, *fake.stride()]


def drawing(fake: Any, probability: float, symbols: list[Any]) -> Callable[..., Any]:
    """The numbers depend on the operand's type, strides and alignment, so a blank one stands in for it."""
    layout = [number if isinstance(number, int) else formula_of(number) for number in layout_of(fake)]
    rank, dtype, device = fake.ndim, fake.dtype, fake.device

    def dropout_mask(*numbers: int) -> Any:
        known = dict(zip(symbols, numbers, strict=True))
        offset, *rest = (number if isinstance(number, int) else evaluate(number, known) for number in layout)
        sizes, strides = rest[:rank], rest[rank:]
        reach = sum(max(size - 1, 0) * stride for size, stride in zip(sizes, strides, strict=True))
        blank = torch.empty(offset + reach + 1, dtype=dtype, device=device).as_strided(sizes, strides, offset)
        return torch.native_dropout(blank, probability, True)[1]

    return dropout_mask


def draw_masks_apart(forward: GraphModule) -> None:
    graph, aten = forward.graph, torch.ops.aten
    given = {formula_of(value_of(node)): node for node in graph.find_nodes(op="placeholder")}

    def add(value: Any, target: Any, *arguments: Any) -> Node:
        added = graph.call_function(target, arguments)
        added.meta["val"] = value
        return added

    for node in graph.find_nodes(op="call_function", target=aten.native_dropout.default):
        x, probability, trains = node.args
        symbols = list(set().union(*map(symbols_in, layout_of(value_of(x)))))
        if trains is False or not isinstance(probability, int | float) or not all(map(given.__contains__, symbols)):
            continue
        result, mask = value_of(node)
        with graph.inserting_before(node):
            kept = add(mask, drawing(value_of(x), probability, symbols), *map(given.get, symbols))
            kept.meta["fallback"] = MASKS
            scale = 1 / (1 - probability) if probability < 1 else 0.0
            parts = [add(result, aten.native_dropout_backward.default, x, kept, scale), kept]
        for user in list(node.users):
            user.replace_all_uses_with(parts[user.args[1]])
            graph.erase_node(user)
        graph.erase_node(node)


@lowers("native_dropout_backward")
def masked(x: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Also the forward pass. A product, so that a NaN stays one as in PyTorch."""
    return widened(x) * rb.where(mask, scalar(scale, compute_dtype(x.dtype)), 0)
