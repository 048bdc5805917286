"""Changes to the float model that leave its results as they are."""

import numpy as np
import onnx
from onnx import helper, version_converter

from .._core import Error
from .network import Network, all_graphs, attribute, kind, replace, rewired

HIDDEN_DOMAIN = "rabbet.hidden"


def raise_opset(network: Network, least: int) -> None:
    model = network.variant(network.nodes)
    standard = next(entry for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    if (version := standard.version) >= least:
        return
    # onnxruntime keeps some operators of its own in the standard domain, where they stop the converter.
    for node in (node for graph in all_graphs(model) for node in graph.node):
        if kind(node) == node.op_type:
            node.domain = "" if onnx.defs.has(node.op_type, version) else HIDDEN_DOMAIN
    standard.domain = ""
    model.opset_import.append(helper.make_opsetid(HIDDEN_DOMAIN, 1))
    try:
        converted = version_converter.convert_version(model, least)
    except (RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        cause = " ".join(str(error).split())
        raise Error(f"this type needs opset {least}, and onnx cannot convert from opset {version}: {cause}") from None
    del model.opset_import[-1]
    standard.version = least
    model.ir_version = max(model.ir_version, helper.find_min_ir_version_for([standard]))
    replace(model.graph.node, converted.graph.node)
    known = {tensor.name for tensor in model.graph.initializer}
    model.graph.initializer.extend(tensor for tensor in converted.graph.initializer if tensor.name not in known)
    for node in (node for graph in all_graphs(model) for node in graph.node):
        if node.domain == HIDDEN_DOMAIN:
            node.domain = ""
    network.adopt(model)


def fold_batch_norms(network: Network) -> None:
    """Into the convolutions before them, so that a convolution's sum goes straight to its activation."""
    folded = {}
    for norm in network.nodes:
        if kind(norm) != "BatchNormalization" or len(norm.output) > 1 or attribute(norm, "training_mode"):
            continue
        between = norm.input[0]
        conv = network.producers.get(between)
        if conv is None or kind(conv) != "Conv" or len(network.readers[between]) > 1 or between in network.outputs:
            continue
        found = [network.constant(name) for name in (*norm.input[1:], *conv.input[1:]) if name]
        values = [value for value in found if value is not None]
        if len(values) < len(found) or values[0].ndim != 1:
            continue
        gain, shift, mean, variance, weight, *bias = (value.astype(np.float64) for value in values)
        gain = gain / np.sqrt(variance + attribute(norm, "epsilon", 1e-5))
        parts = {"weight": (weight.T * gain).T, "bias": (sum(bias) - mean) * gain + shift}
        if max(np.abs(part).max(initial=0) for part in parts.values()) > np.finfo(values[4].dtype).max:
            continue
        names = [network.add_constant(f"{between}_{key}", part.astype(values[4].dtype)) for key, part in parts.items()]
        folded[norm.output[0]] = rewired(conv, [conv.input[0], *names], norm.output)
    network.adopt(network.variant([folded.get(node.output[0], node) for node in network.nodes]))
