"""Divides a graph of ATen operators between Rabbet and PyTorch.

Work goes in stages: Rabbet's are even, and PyTorch's odd. Views and sizes belong to no stage, and are redone on
whichever side reads them. So only whole tensors cross, and what aliases in eager mode aliases here.
"""

import operator
from collections import defaultdict
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves

from .._functions import Options
from .piece import Piece, formula_of, symbols_in
from .report import Fallback
from .table import is_view, name_of, objection, value_of

CPU = torch.device("cpu")


def devices_of(node: Node) -> list[Any]:
    return [value.device for value in tree_leaves(value_of(node)) if isinstance(value, torch.Tensor)]


class Partition:
    """`module` runs the graph, with a call of a Piece for each of Rabbet's stages."""

    def __init__(self, aten: GraphModule, weights: set[int], options: Options, first_stage: int = 0) -> None:
        """With a first stage of 2, PyTorch's work on the inputs comes ahead of all of Rabbet's."""
        self._first_stage = first_stage
        nodes = list(aten.graph.nodes)
        inputs = [node for node in nodes if node.op == "placeholder"]
        given = [inputs[index] for index in sorted(weights)] + [node for node in nodes if node.op == "get_attr"]
        self._weights = {node for node in given if devices_of(node) and not symbols_in(value_of(node))}
        self._device = next((one for node in nodes for one in devices_of(node) if one.type == "cuda"), CPU)
        self._stages: dict[Node, int] = {}  # after which each value is there
        self._owned: dict[int, list[Node]] = defaultdict(list)
        self._free: set[Node] = set()
        self._origins: dict[Any, tuple[Node, int | None]] = {}  # of each symbol: a number, or a tensor and its axis
        self.fallbacks: list[Fallback] = []
        for node in nodes[:-1]:
            self._place(node)

        self._order = {node: place for place, node in enumerate(nodes)}
        self._graph = Graph()
        self._outer = {node: self._graph.node_copy(node) for node in nodes if node.op in ("placeholder", "get_attr")}
        results = self._results(nodes[-1])
        for stage in sorted(self._owned):
            if stage % 2:
                for node in self._owned[stage]:
                    self._outer[node] = self._graph.node_copy(node, self._outside)
            elif wanted := [node for node in self._owned[stage] if node in results]:
                self._call_piece(stage, wanted, options)
        self._graph.node_copy(nodes[-1], self._outside)
        self.module = GraphModule(aten, self._graph)

    def _place(self, node: Node) -> None:
        value, operands = value_of(node), node.all_input_nodes
        for axis, size in enumerate(value.shape) if isinstance(value, torch.Tensor) else [(None, value)]:
            if (formula := formula_of(size)) is not None and formula.is_Symbol:
                self._origins.setdefault(formula, (node, axis))
        stage = self._stages[node] = max((self._stages[operand] for operand in operands), default=-1)
        if node.op != "call_function":
            return
        if node.target is operator.getitem:
            self._free.add(node) if operands[0] in self._free else self._owned[stage].append(node)
            return
        if formula_of(value) is not None and symbols_in(value) <= self._known_before(node):
            self._free.add(node)
            return
        reason = objection(node) or self._misplaced(node)
        if reason is None and (is_view(node) or self._device not in devices_of(node)):
            self._free.add(node)
            return
        if reason is None:
            stage = max(stage + stage % 2, self._first_stage)
        else:
            # PyTorch's operators keep their order, since some draw random numbers.
            stage = max([stage | 1, 1, *(earlier for earlier in self._owned if earlier % 2)])
            if any(map(devices_of, [node, *operands])):  # else it only checks a size
                self.fallbacks.append(node.meta.get("fallback") or Fallback(name_of(node.target), reason))
        self._stages[node] = stage
        self._owned[stage].append(node)

    def _known_before(self, node: Node) -> set[Any]:
        """`item` makes a new symbol, and the size of a tensor only names one."""
        return {symbol for symbol, (origin, _) in self._origins.items() if origin is not node}

    def _misplaced(self, node: Node) -> str | None:
        """Beside a GPU's work, Rabbet takes the host's work on constants and single numbers."""
        for value in [node, *node.all_input_nodes]:
            if value is not node and value_of(value) is None:
                return "PyTorch gave no type for an operand"
            for device in devices_of(value):
                is_small = value is node or value in self._weights or value in self._free or value_of(value).ndim == 0
                if device != self._device and not (device == CPU and is_small and self._is_hosted(value)):
                    return f"it has a tensor on {device}"
        return None

    def _is_hosted(self, node: Node) -> bool:
        """Whether a value of the CPU's comes from no tensor of the GPU's."""
        return all(device == CPU for operand in node.all_input_nodes for device in devices_of(operand))

    def _results(self, output: Node) -> set[Node]:
        """The values that something reads from outside their stage."""
        results: set[Node] = set()
        for stage, nodes in [*self._owned.items(), (-1, [output])]:
            read = self._reach(nodes, through_sizes=stage % 2 == 1)
            results.update(node for node in read if self._stages.get(node) != stage or stage % 2)
        return results

    def _reach(self, nodes: list[Node], through_sizes: bool, stage: int | None = None) -> list[Node]:
        """These, and what they read through views and within a stage, in the graph's order."""
        reached, pending = set(nodes), list(nodes)
        while pending:
            node = pending.pop()
            if through_sizes or formula_of(value_of(node)) is None:
                found = [operand for operand in node.all_input_nodes if operand not in reached]
                reached.update(found)
                pending += [one for one in found if one in self._free or self._stages[one] == stage]
        return sorted(reached, key=self._order.__getitem__)

    def _outside(self, node: Node) -> Node:
        """Its value in the graph that PyTorch runs."""
        for one in self._reach([node], through_sizes=True) if node not in self._outer else []:
            if one not in self._outer:
                self._outer[one] = self._graph.node_copy(one, self._outer.__getitem__)
                if devices_of(one) and not is_view(one) and one.target is not operator.getitem:
                    self.fallbacks.append(Fallback(name_of(one.target), "its result stays on the CPU"))
        return self._outer[node]

    def _call_piece(self, stage: int, results: list[Node], options: Options) -> None:
        nodes = self._reach(results, through_sizes=False, stage=stage)
        given = [node for node in nodes if devices_of(node) and node not in self._free and self._stages[node] != stage]
        weights = [node for node in given if node in self._weights]
        piece = Piece(
            nodes, weights, [node for node in given if node not in self._weights], results, self._device, options
        )
        numbers = []
        for origin, axis in map(self._origins.__getitem__, piece.missing_symbols):
            source = self._outside(origin)
            numbers.append(source if axis is None else self._graph.call_method("size", (source, axis)))
        numbers += [self._graph.call_method("item", (self._outside(node),)) for node in piece.scalars]
        operands = (list(map(self._outside, weights)), list(map(self._outside, piece.arguments)), numbers)
        call = self._graph.call_function(piece.run, operands)
        for place, node in enumerate(results):
            self._outer[node] = self._graph.call_function(operator.getitem, (call, place))
