"""Writes layers in their quantised forms."""

import abc
import hashlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper

from .._loading import Array
from .calibration import Statistics, choose_step
from .layers import Layer
from .network import Network, attribute, kind, rewired
from .placement import Placement
from .rounding import BLOCK, as_scale, round_blocks, round_channels

LARGEST_INTEGER_BIAS = 2**30


class Form(abc.ABC):
    def __init__(self, network: Network) -> None:
        self.network = network

    @abc.abstractmethod
    def round_weight(self, layer: Layer) -> None:
        """Once for each layer, before the others."""

    @abc.abstractmethod
    def alone(self, layer: Layer, output: str) -> list[NodeProto]:
        """Nodes that work out a layer's result from its float input, and can stand beside the float layer."""

    def nodes(self, layers: Collection[Layer]) -> list[NodeProto]:
        """All of the model, with these layers quantised."""
        parts = {layer.output: self.alone(layer, layer.output) for layer in layers}
        return [part for node in self.network.nodes for part in parts.get(node.output[0], [node])]

    def _constants(self, stem: str, parts: Mapping[str, Array]) -> list[str]:
        return [self.network.add_constant(f"{stem}_{ending}", part) for ending, part in parts.items()]

    def _node(self, op: str, inputs: Sequence[str], wish: str, **attributes: Any) -> NodeProto:
        name = self.network.fresh_name(wish)
        return helper.make_node(op, inputs, [name], name, **attributes)


class EightBits(Form):
    """QuantizeLinear and DequantizeLinear around the float operators.

    onnxruntime's optimiser takes FP8 for integers: it drops a Relu before a zero point, and fuses a product into an
    operator that then refuses the type. So FP8 has no zero points, and its weights pass a Reshape that changes nothing.
    """

    def __init__(
        self,
        network: Network,
        to: str,
        layers: Sequence[Layer],
        seen: Mapping[str, Statistics],
        factors: Mapping[str, Array],
    ) -> None:
        super().__init__(network)
        self._to = to
        self._layers = layers
        self._seen = seen
        self._factors = factors
        self._weights: dict[tuple[str, int], list[str]] = {}
        self._biases: dict[Layer, str] = {}

    def round_weight(self, layer: Layer) -> None:
        if (key := (layer.weight, layer.axis)) in self._weights:
            return
        users = [user for user in self._layers if (user.weight, user.axis) == key]
        weight = np.divide(layer.values(self.network), self._factors.get(layer.input, 1), dtype=np.float32)
        biases = {user: bias for user in users if (bias := self._bias_of(user, len(weight))) is not None}
        # Engines add the bias to the 32-bit sum, in units of the two scales. A channel of tiny weights would overflow.
        least = np.zeros(len(weight))
        for user, bias in biases.items() if self._to == "int8" else ():
            step, _ = choose_step([self._seen[user.input]], self._to)
            least = np.maximum(least, np.abs(bias) / step / LARGEST_INTEGER_BIAS)
        values, scales = round_channels(weight, self._to, layer.dtype, least)
        parts = {self._to: np.moveaxis(values, 0, layer.axis), "scale": scales}
        if self._to == "int8":
            parts["zero"] = np.zeros(len(scales), np.int8)
        else:
            parts["shape"] = np.array(parts[self._to].shape, np.int64)
        self._weights[key] = self._constants(layer.weight, parts)

        # On inputs with a mean, as after a ReLU, the weights' errors shift each output. Its bias undoes that.
        errors = ((values.astype(np.float32).T * scales).T - weight).reshape(*weight.shape[:2], -1).sum(axis=2)
        for user, bias in biases.items():
            seen, groups = self._seen[user.input], attribute(user.node, "group", 1)
            if seen.channel_axis == user.channel_axis and seen.count:
                shifts = errors.reshape(groups, -1, errors.shape[1]) @ seen.means.reshape(groups, -1, 1)
                corrected = (bias - shifts.ravel()).astype(user.dtype)
                self._biases[user] = self.network.add_constant(f"{user.bias or user.output}_corrected", corrected)

    def _bias_of(self, layer: Layer, channels: int) -> Array | None:
        """If the node can have a constant for each channel, added to its plain sum."""
        if kind(layer.node) == "MatMul" or any(attribute(layer.node, key, 1) != 1 for key in ("alpha", "beta")):
            return None
        bias = self.network.constant(layer.bias) if layer.bias else np.zeros(channels)
        return bias.astype(np.float64) if bias is not None and bias.shape == (channels,) else None

    def alone(self, layer: Layer, output: str) -> list[NodeProto]:
        pair = self._pair(layer.input, self._parameters([layer]))
        return [*pair, *self._product(layer, pair[-1].output[0], output)]

    def nodes(self, layers: Collection[Layer]) -> list[NodeProto]:
        placement = Placement(self.network, layers, between_layers=self._to == "int8", balanced=self._factors)
        parameters = {group: self._parameters(members) for group, members in placement.layers_by_group().items()}
        by_output = {layer.output: layer for layer in layers}
        rounded: dict[str, str] = {}
        nodes: list[NodeProto] = []
        for node in self.network.nodes:
            names = placement.rounded_inputs(node)
            for name in (name for name in names if name not in rounded):
                nodes += self._pair(name, parameters[placement.group(name)])
                rounded[name] = nodes[-1].output[0]
            if layer := by_output.get(node.output[0]):
                nodes += self._product(layer, rounded[layer.input], layer.output)
            else:
                nodes.append(rewired(node, [rounded[name] if name in names else name for name in node.input]))
        return nodes

    def _parameters(self, layers: Sequence[Layer]) -> list[str]:
        """One scale and zero point for the inputs of all these."""
        step, zero = choose_step([self._seen[name] for name in {layer.input for layer in layers}], self._to)
        parts = {"scale": as_scale(step, layers[0].dtype)} | ({} if zero is None else {"zero": zero})
        return self._constants(layers[0].input, parts)

    def _pair(self, name: str, parameters: Sequence[str]) -> list[NodeProto]:
        nodes = []
        if name in self._factors:
            factors = self.network.add_constant(f"{name}_factors", self._factors[name])
            nodes.append(self._node("Mul", [name, factors], f"{name}_balanced"))
        typed = {"output_dtype": TensorProto.FLOAT8E4M3FN} if self._to == "fp8" else {}
        narrow = self._node(
            "QuantizeLinear", [nodes[0].output[0] if nodes else name, *parameters], f"{name}_{self._to}", **typed
        )
        return [*nodes, narrow, self._node("DequantizeLinear", [*narrow.output, *parameters], f"{name}_rounded")]

    def _product(self, layer: Layer, operand: str, output: str) -> list[NodeProto]:
        parts = self._weights[layer.weight, layer.axis]
        operands = parts if self._to == "int8" else parts[:-1]
        nodes = [self._node("DequantizeLinear", operands, f"{layer.weight}_rounded", axis=layer.axis)]
        if self._to == "fp8":
            nodes.append(self._node("Reshape", [*nodes[0].output, parts[-1]], f"{layer.weight}_unfused"))
        bias = self._biases.get(layer, layer.bias)
        return [*nodes, rewired(layer.node, [operand, *nodes[-1].output, *([bias] if bias else [])], [output])]


class FourBits(Form):
    """MatMulNBits and GatherBlockQuantized, which can read the same bytes."""

    def __init__(self, network: Network, seen: Mapping[str, Statistics], symmetric: bool) -> None:
        super().__init__(network)
        self._seen = seen
        self._symmetric = symmetric
        self._weights: dict[Layer, tuple[list[str], tuple[int, ...]]] = {}
        self._by_contents: dict[bytes, list[str]] = {}

    def round_weight(self, layer: Layer) -> None:
        weight = np.ascontiguousarray(layer.values(self.network))
        # Exporters write a tied embedding twice, once transposed.
        digest = hashlib.sha256(repr((weight.shape, weight.dtype)).encode())
        digest.update(weight.data)
        if (key := digest.digest()) not in self._by_contents:
            seen = self._seen.get(layer.input)
            parts = round_blocks(weight, seen.mean_squares if seen else None, self._symmetric)
            self._by_contents[key] = self._constants(layer.weight, parts)
        self._weights[layer] = self._by_contents[key], weight.shape

    def alone(self, layer: Layer, output: str) -> list[NodeProto]:
        (packed, *parameters), (rows, columns) = self._weights[layer]
        common: dict[str, Any] = {"domain": "com.microsoft", "bits": 4, "block_size": BLOCK}
        if kind(layer.node) == "Gather":
            shape = self.network.add_constant(f"{packed}_shape", np.array([rows, columns // 2], np.int64))
            table = self._node("Reshape", [packed, shape], f"{packed}_rows")
            inputs = [*table.output, layer.input, *parameters]
            common |= {"gather_axis": 0, "quantize_axis": 1}
            return [table, helper.make_node("GatherBlockQuantized", inputs, [output], layer.node.name, **common)]
        product = self.network.fresh_name(f"{output}_product") if layer.bias else output
        inputs = [layer.input, packed, *parameters]
        nodes = [helper.make_node("MatMulNBits", inputs, [product], layer.node.name, K=columns, N=rows, **common)]
        return [*nodes, helper.make_node("Add", [product, layer.bias], [output])] if layer.bias else nodes
