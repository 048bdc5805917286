"""Codes and one-node models for the tests of quantised operators. RABBET_TEST_DEVICE chooses the device."""

import os
import tempfile

import numpy as np
import onnx
from onnx import TensorProto, helper

import rabbet as rb
from decoder_models import with_microsoft
from onnx_models import model, port, random

DEVICE = os.environ.get("RABBET_TEST_DEVICE", "cpu")


class Given:
    """An operand that is the model's input. Any other is a weight."""

    def __init__(self, array):
        self.array = np.asarray(array)


def codes(dtype, *shape, seed=0, bits=None):
    """From the type's whole range, or from that of so many bits."""
    dtype = np.dtype(dtype)
    bits = bits or int(dtype.name.lstrip("uint"))
    lowest = 0 if dtype.name[0] == "u" else -(1 << (bits - 1))
    return np.random.default_rng([seed, *shape]).integers(lowest, lowest + (1 << bits), shape).astype(dtype)


def scales(*shape, seed=0, around=0.02):
    return np.asarray(around * np.exp(random(*shape, seed=seed) / 4), np.float32)


def widened(array):
    """As Rabbet takes and gives integers that are smaller than a byte."""
    name = array.dtype.name
    return array.astype(name[:-1] + "8") if name.lstrip("u") in ("int2", "int4") else array


def graph_model(nodes, operands, outputs="y", opset=21):
    """The model and its arguments. Its outputs have only names, and its inputs only ranks."""
    given = {name: x.array for name, x in operands.items() if isinstance(x, Given)}
    ports = [port(name, [None] * x.ndim, x.dtype) for name, x in given.items()]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs.split()]
    weights = {name: x for name, x in operands.items() if name not in given}
    proto = with_microsoft(model(nodes, ports, results, weights, opset))
    proto.ir_version = 11
    return proto, list(given.values())


def one_node(make, op, *operands, outputs="y", opset=21, **attributes):
    """An operand that is None is left out."""
    names = " ".join(f"in{i}" * (x is not None) for i, x in enumerate(operands))
    named = {f"in{i}": x for i, x in enumerate(operands) if x is not None}
    return graph_model([make(op, names, outputs, **attributes)], named, outputs, opset)


def load(proto):
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        onnx.save(proto, file.name)
        return rb.load(file.name, device=DEVICE, tune="off")


def results_of(loaded, arguments):
    got = loaded(*map(widened, arguments))
    return [np.asarray(tensor.to("cpu")) for tensor in (got if isinstance(got, tuple) else [got])]


def run(proto, arguments):
    return results_of(load(proto), arguments)


def assert_same(got, expected):
    """To the bit, but for which NaN it is."""
    expected = widened(expected)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    ours, theirs = got.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(ours, theirs)
    assert (np.signbit(ours) == np.signbit(theirs))[~np.isnan(theirs)].all()


def type_number(dtype) -> TensorProto.DataType:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
