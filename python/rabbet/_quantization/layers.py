"""Finds the nodes that can be quantised, and says why the other nodes with weights cannot."""

import math
import re
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto

from .._core import Error
from .._loading import Array
from .network import Network, all_graphs, attribute, kind, subgraphs
from .rounding import BLOCK

PRODUCTS = ("Conv", "Gemm", "MatMul")
OTHERS_WITH_WEIGHTS = re.compile(r".*(Conv|Gemm|MatMul|Einsum|GRU|LSTM|RNN|EmbedLayer).*|com\.microsoft\.Attention")
QUANTIZED = re.compile(r".*([qQ]uantize|Integer|NBits|Bnb4).*|Q(Linear|Gemm|Attention|Ordered|MoE).*")
# Smaller tables hold positions, token types or rotary angles, which save little and bear rounding badly.
LEAST_SHARE_OF_A_TABLE = 0.02
FP8_CHANNELS = 16  # tensor cores read the channels of a pixel 16 bytes at a time


@dataclass(frozen=True, eq=False)
class Layer:
    name: str
    node: NodeProto
    weight: str
    dtype: np.dtype[np.floating]
    axis: int  # of the weight, along which the outputs lie, or a table's rows

    @property
    def input(self) -> str:
        return str(self.node.input[1 if self.node.op_type == "Gather" else 0])

    @property
    def output(self) -> str:
        return str(self.node.output[0])

    @property
    def bias(self) -> str:
        """Empty if there is none."""
        return "".join(self.node.input[2:])

    @property
    def channel_axis(self) -> int:
        """Of the input, along which the product sums."""
        return 1 if self.node.op_type == "Conv" else 0 if attribute(self.node, "transA") else -1

    def values(self, network: Network) -> Array:
        """The weight, with its `axis` first."""
        values = network.constant(self.weight)
        assert values is not None
        return np.moveaxis(values, self.axis, 0)


def refuse_quantized(network: Network) -> None:
    for node in (node for graph in all_graphs(network.model) for node in graph.node):
        if QUANTIZED.fullmatch(node.op_type):
            raise Error(f"the model is quantised already (it has a {node.op_type} node): start from the float model")


def obstacle(node: NodeProto, weight: Array, to: str) -> str | None:
    if weight.dtype not in (np.float32, np.float16):
        return f"the weights are {weight.dtype}, not float32 or float16"
    if node.op_type == "Conv":
        if to == "int4":
            return "int4 has no convolution"
        if to == "fp8" and (attribute(node, "group", 1) > 1 or weight.shape[1] % FP8_CHANNELS):
            return f"an fp8 convolution needs one group, and a multiple of {FP8_CHANNELS} input channels"
    elif weight.ndim != 2:
        return "the weight is not one matrix"
    elif to == "int4" and node.op_type == "Gather" and weight.shape[1] % BLOCK:
        return f"the table's width is no multiple of {BLOCK}"
    elif to == "int4" and (attribute(node, "transA") or {attribute(node, key, 1) for key in ("alpha", "beta")} != {1}):
        return "int4 has no Gemm with transA, alpha or beta"
    return None if weight.size else "the weight is empty"


def find_layers(network: Network, to: str) -> tuple[list[Layer], dict[str, str]]:
    layers: list[Layer] = []
    skipped: dict[str, str] = {}
    taken: set[str] = set()
    parameters = sum(math.prod(tensor.dims) for tensor in network.constants.values())

    def name_of(node: NodeProto) -> str:
        """Names of nodes may be missing or repeated."""
        name = node.name if node.name and node.name not in taken else node.output[0]
        taken.add(name)
        return name

    def is_matrix(values: Array | None) -> bool:
        return values is not None and values.ndim > 1

    for node in network.nodes:
        for graph in subgraphs(node):
            weights = {*network.constants, *(tensor.name for tensor in graph.initializer)}
            for inner in graph.node:
                if kind(inner) in PRODUCTS and weights.intersection(inner.input[:2]):
                    skipped[name_of(inner)] = f"inside a subgraph of {node.op_type}"
        is_table = to == "int4" and kind(node) == "Gather" and attribute(node, "axis", 0) == 0
        if kind(node) not in PRODUCTS and not is_table:
            if OTHERS_WITH_WEIGHTS.fullmatch(kind(node)) and any(map(is_matrix, map(network.constant, node.input))):
                skipped[name_of(node)] = f"{node.op_type} has no quantised form here"
            continue
        operand, name = reversed(node.input) if is_table else node.input[:2]
        weight, fixed_operand = network.constant(name), network.constant(operand)
        if weight is None or fixed_operand is not None:
            if weight is None and not is_table and is_matrix(fixed_operand):
                skipped[name_of(node)] = "the weight is the first operand"
            continue
        if is_table and (weight.size < LEAST_SHARE_OF_A_TABLE * parameters or weight.dtype.kind in "iub"):
            continue
        if cause := obstacle(node, weight, to):
            skipped[name_of(node)] = cause
        elif not np.isfinite([weight.min(), weight.max()]).all():
            skipped[name_of(node)] = "the weights are not finite"
        else:
            by_column = node.op_type in ("Gemm", "MatMul") and not attribute(node, "transB")
            layers.append(Layer(name_of(node), node, name, weight.dtype, int(by_column)))
    return layers, skipped
