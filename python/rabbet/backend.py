"""Rabbet as a back end for ONNX's standard runner: `onnx.backend.test.BackendTest(rabbet.backend)`.

It needs the onnx package. Its functions pass `precision` and `tune` on to the session.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend.base import BackendRep, namedtupledict

from ._core import Device, Error
from ._loading import Array
from ._session.providers import CPU, CUDA, Provider
from ._session.session import InferenceSession

__all__ = ["PreparedModel", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

Inputs = Array | Sequence[Any] | Mapping[str, Any]


class PreparedModel(BackendRep):
    def __init__(self, session: InferenceSession, declared: Sequence[str]) -> None:
        self._session = session
        self._declared = declared  # with the inputs that have an initializer
        self._input_names = [port.name for port in session.get_inputs()]
        self._outputs: Any = namedtupledict("Outputs", [port.name for port in session.get_outputs()])

    def run(self, inputs: Inputs, **kwargs: Any) -> tuple[Array, ...]:
        """Takes inputs in the model's order or by name. The outputs, too, can be read either way."""
        gives_all = isinstance(inputs, Sequence) and len(inputs) == len(self._declared)
        feed = _by_name(inputs, self._declared if gives_all else self._input_names)
        outputs: tuple[Array, ...] = self._outputs(*self._session.run(None, feed))
        return outputs


def supports_device(device: str) -> bool:
    """Whether this machine has "CPU", "CUDA" or "CUDA:N"."""
    try:
        _provider(device)
    except (Error, ValueError):
        return False
    return True


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
    """Whether the model loads. An attribute that Rabbet lacks shows only when the model runs."""
    if not supports_device(device):
        return False
    try:
        prepare(model, device, **kwargs)
    except Error:
        return False
    return True


def prepare(
    model: onnx.ModelProto, device: str = "CPU", *, precision: str = "f32", tune: str = "off", **kwargs: Any
) -> PreparedModel:
    """Tuning is off unless asked for, since a test runs its model once. The runner's own keywords are ignored."""
    session = InferenceSession(model.SerializeToString(), None, [_provider(device)], precision=precision, tune=tune)
    return PreparedModel(session, [port.name for port in model.graph.input])


def run_model(model: onnx.ModelProto, inputs: Inputs, device: str = "CPU", **kwargs: Any) -> tuple[Array, ...]:
    return prepare(model, device, **kwargs).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Inputs,
    device: str = "CPU",
    outputs_info: Sequence[tuple[Any, Sequence[int]]] | None = None,
    *,
    opset_version: int | None = None,
    **kwargs: Any,
) -> tuple[Array, ...]:
    """Without `outputs_info`, a type and a shape for each output, ONNX's own inference gives them."""
    feed = _by_name(inputs, [name for name in node.input if name])
    ports = [_port(name, value.dtype, value.shape) for name, value in feed.items()]
    names = [name for name in node.output if name]
    if outputs_info is None:
        outputs = [helper.make_empty_tensor_value_info(name) for name in names]
    else:
        outputs = [_port(name, *info) for name, info in zip(names, outputs_info, strict=True)]
    opset = helper.make_opsetid("", opset_version or onnx.defs.onnx_opset_version())
    model = helper.make_model(helper.make_graph([node], node.op_type, ports, outputs), opset_imports=[opset])
    return run_model(onnx.shape_inference.infer_shapes(model), feed, device, **kwargs)


def _provider(device: str) -> Provider:
    """Raises where a session would fall back to the CPU."""
    if device == "CPU":
        return CPU
    if not re.fullmatch(r"CUDA(:\d+)?", device):
        raise ValueError(f"the device must be CPU, CUDA or CUDA:N, not {device!r}")
    gpu = Device(device.lower())
    if gpu not in Device.all():  # which has warned of the reason
        raise Error(f"no kernel can be compiled for {gpu}")
    return CUDA, {"device_id": gpu.index}


def _by_name(inputs: Inputs, names: Sequence[str]) -> dict[str, Array]:
    if isinstance(inputs, Mapping):
        return {name: np.asarray(value) for name, value in inputs.items()}
    values = [inputs] if isinstance(inputs, np.ndarray) else inputs
    if len(values) != len(names):
        raise ValueError(f"expected the {len(names)} inputs {list(names)}, but got {len(values)}")
    return {name: np.asarray(value) for name, value in zip(names, values, strict=True)}


def _port(name: str, dtype: Any, shape: Sequence[int]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
