"""Decides which nodes read a value after it was rounded to 8 bits, and which values share a scale."""

from collections import defaultdict
from collections.abc import Collection

from onnx import NodeProto

from .layers import Layer
from .network import Network, kind


class Placement:
    def __init__(
        self, network: Network, layers: Collection[Layer], between_layers: bool, balanced: Collection[str]
    ) -> None:
        """With `between_layers`, shortcuts, max pools and concats read 8 bits too, so that no floats need be stored."""
        self._network = network
        self._layers = layers
        self._balanced = balanced  # these are scaled before they are rounded, which suits only their own layers
        self._inputs = {layer.output: [layer.input] for layer in layers}  # by a node's first output
        self._parents: dict[str, str] = {}
        if between_layers:
            self._round_shortcuts()
            self._round_before_pools_and_concats()

    def rounded_inputs(self, node: NodeProto) -> list[str]:
        return self._inputs.get(node.output[0], [])

    def group(self, name: str) -> str:
        while name in self._parents:
            name = self._parents[name]
        return name

    def layers_by_group(self) -> dict[str, list[Layer]]:
        groups = defaultdict(list)
        for layer in self._layers:
            groups[self.group(layer.input)].append(layer)
        return groups

    def _round_shortcuts(self) -> None:
        """Only where the branch ends in a convolution, which leaves out a transformer's residual stream."""
        convolutions = [layer for layer in self._layers if kind(layer.node) == "Conv"]
        inputs = {layer.input for layer in convolutions}
        for layer in convolutions:
            for node in self._network.readers[layer.output]:
                if kind(node) in ("Add", "Sum") and len(node.input) == 2:
                    shortcuts = [name for name in node.input if name != layer.output and name in inputs]
                    self._inputs.setdefault(node.output[0], []).extend(shortcuts)

    def _round_before_pools_and_concats(self) -> None:
        """These commute with rounding, if both sides have one scale."""
        network = self._network
        for node in reversed(network.nodes):
            if kind(node) not in ("MaxPool", "Concat") or len(node.output) > 1 or node.output[0] in network.outputs:
                continue
            result, readers = node.output[0], network.readers[node.output[0]]
            if not readers or not all(result in self.rounded_inputs(reader) for reader in readers):
                continue
            if any(name in self._balanced for name in (result, *node.input)):
                continue
            self._inputs[result] = list(node.input)
            for name in node.input:
                if (root := self.group(name)) != self.group(result):
                    self._parents[root] = self.group(result)
