"""An ONNX model whose weights lie in a scratch folder, so that its size is no limit and a variant is cheap to write."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, inliner, numpy_helper
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from .._loading import Array

INLINE_BYTES = 1024  # shapes and axes must stay in the model, where shape inference reads them
FIRST_IR_WITH_PLAIN_INITIALIZERS = 4


def kind(node: NodeProto) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(entry) for entry in node.attribute if entry.name == name), default)


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    """At any depth."""
    for entry in node.attribute:
        for graph in [entry.g] if entry.HasField("g") else entry.graphs:
            yield graph
            for inner in graph.node:
                yield from subgraphs(inner)


def all_graphs(model: ModelProto) -> list[GraphProto]:
    return [model.graph, *(graph for node in model.graph.node for graph in subgraphs(node))]


def all_tensors(model: ModelProto) -> Iterator[TensorProto]:
    for graph in all_graphs(model):
        yield from graph.initializer
        yield from (entry.t for node in graph.node for entry in node.attribute if entry.HasField("t"))


def names_read(node: NodeProto) -> list[str]:
    """A subgraph reads the values around it without listing them."""
    names = list(node.input)
    for graph in subgraphs(node):
        names += [name for inner in graph.node for name in inner.input] + [port.name for port in graph.output]
    return [name for name in names if name]


def rewired(node: NodeProto, inputs: Iterable[str], outputs: Iterable[str] | None = None) -> NodeProto:
    copy = NodeProto()
    copy.CopyFrom(node)
    copy.input[:] = inputs
    copy.output[:] = node.output if outputs is None else outputs
    return copy


def replace(field: Any, entries: Iterable[Any]) -> None:
    """Of a repeated field. The entries may come from it."""
    entries = list(entries)
    del field[:]
    field.extend(entries)


def stored_bytes(tensor: TensorProto, folder: Path) -> bytes:
    place = ExternalDataInfo(tensor)
    with (folder / place.location).open("rb") as file:
        file.seek(place.offset or 0)
        return file.read(place.length or -1)


def point_to(tensor: TensorProto, location: str, offset: int, length: int) -> None:
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    del tensor.external_data[:]
    for key, value in {"location": location, "offset": offset, "length": length}.items():
        tensor.external_data.add(key=key, value=str(value))


def embed(tensor: TensorProto, contents: bytes) -> None:
    tensor.ClearField("data_location")
    del tensor.external_data[:]
    tensor.raw_data = contents


class Network:
    def __init__(self, path: Path, scratch: Path) -> None:
        self.scratch = scratch
        self.files = {path}  # that it was read from
        self._numbers = itertools.count()
        model = onnx.load(path, format="protobuf", load_external_data=False)
        if model.functions:
            model = inliner.inline_local_functions(model)
        self._move_weights_out(model, path.parent)
        model = ModelProto.FromString(model.SerializeToString())  # protobuf frees only whole messages
        if model.ir_version < FIRST_IR_WITH_PLAIN_INITIALIZERS:
            model.ir_version = FIRST_IR_WITH_PLAIN_INITIALIZERS
            weights = {tensor.name for tensor in model.graph.initializer}
            replace(model.graph.input, (port for port in model.graph.input if port.name not in weights))
        self.adopt(model)

    def adopt(self, model: ModelProto) -> None:
        """Makes this the float model."""
        self.model = model
        self.nodes: list[NodeProto] = []
        self.constants = {tensor.name: tensor for tensor in model.graph.initializer}
        for node in model.graph.node:
            if kind(node) == "Constant" and (value := attribute(node, "value")) is not None:
                value.name = node.output[0]
                self.constants[value.name] = value
            else:
                self.nodes.append(node)
        self.outputs = {port.name for port in model.graph.output}
        self.producers = {name: node for node in self.nodes for name in node.output}
        self.readers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in self.nodes:
            for name in names_read(node):
                self.readers[name].append(node)
        self._names: set[str] = set()
        for graph in all_graphs(model):
            self._names.update(entry.name for entry in (*graph.input, *graph.initializer, *graph.node))
            self._names.update(name for node in graph.node for name in node.output)

    def fresh_name(self, wish: str) -> str:
        choices = itertools.chain([wish], (f"{wish}_{number}" for number in itertools.count(2)))
        name = next(name for name in choices if name not in self._names)
        self._names.add(name)
        return name

    def add_constant(self, wish: str, values: Array) -> str:
        tensor = numpy_helper.from_array(np.asarray(values), self.fresh_name(wish))
        self._store(tensor, tensor.raw_data)
        self.constants[tensor.name] = TensorProto.FromString(tensor.SerializeToString())
        return tensor.name

    def constant(self, name: str) -> Array | None:
        """Sees through the nodes by which exporters share a weight. A large one is mapped, not read."""
        if (tensor := self.constants.get(name)) is not None:
            if not uses_external_data(tensor):
                return numpy_helper.to_array(tensor)
            dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
            mapped = np.memmap(self.scratch / ExternalDataInfo(tensor).location, dtype, "r", shape=tuple(tensor.dims))
            return np.asarray(mapped)
        node = self.producers.get(name)
        if node is None or kind(node) not in ("Identity", "Transpose", "Cast"):
            return None
        if (values := self.constant(node.input[0])) is None or kind(node) == "Identity":
            return values
        if kind(node) == "Transpose":
            return values.transpose(attribute(node, "perm"))
        return values.astype(helper.tensor_dtype_to_np_dtype(attribute(node, "to")))

    def variant(
        self,
        nodes: Sequence[NodeProto],
        outputs: Sequence[ValueInfoProto] | None = None,
        more_inputs: Sequence[ValueInfoProto] = (),
    ) -> ModelProto:
        """The model with these nodes, less whatever its outputs do not need."""
        original = self.model.graph
        outputs = original.output if outputs is None else outputs
        makers = {name: node for node in nodes for name in node.output}
        needed, pending = set(), [port.name for port in outputs]
        while pending:
            if (name := pending.pop()) not in needed:
                needed.add(name)
                pending += names_read(makers[name]) if name in makers else []
        model = ModelProto()
        model.CopyFrom(self.model)
        graph = model.graph
        replace(graph.node, (node for node in nodes if needed.intersection(node.output)))
        replace(graph.initializer, (tensor for name, tensor in self.constants.items() if name in needed))
        replace(graph.input, (p for p in (*original.input, *more_inputs) if p.name in needed or self._is_required(p)))
        replace(graph.output, outputs)
        replace(graph.value_info, (value for value in original.value_info if value.name in needed))
        domains = {node.domain for node in graph.node} - {"", *(entry.domain for entry in model.opset_import)}
        model.opset_import.extend(helper.make_opsetid(domain, 1) for domain in sorted(domains))
        return model

    def draft(self, model: ModelProto) -> Path:
        """A file of a variant, for Rabbet to load."""
        path = self.scratch / f"{next(self._numbers)}.onnx"
        path.write_bytes(model.SerializeToString())
        return path

    def _is_required(self, port: ValueInfoProto) -> bool:
        return port.name not in self.constants

    def _move_weights_out(self, model: ModelProto, folder: Path) -> None:
        for tensor in all_tensors(model):
            if uses_external_data(tensor):
                self.files.add(folder / ExternalDataInfo(tensor).location)
                self._store(tensor, stored_bytes(tensor, folder))
            elif tensor.HasField("raw_data"):
                self._store(tensor, tensor.raw_data)

    def _store(self, tensor: TensorProto, contents: bytes) -> None:
        if len(contents) <= INLINE_BYTES:
            return embed(tensor, contents)
        location = f"{next(self._numbers)}.weights"
        (self.scratch / location).write_bytes(contents)
        point_to(tensor, location, 0, len(contents))
