"""rabbet.backend under ONNX's standard runner, on a sample of its cases. test_onnx_nodes.py runs them all."""

import unittest
import warnings

import numpy as np
import onnx.backend.test
import pytest

import rabbet
import rabbet.backend as backend
from onnx_models import model, node, port, random

SAMPLE = [
    "add_bcast",
    "argmax_no_keepdims_example",
    "basic_conv_with_padding",
    "cast_FLOAT_to_FLOAT16",
    "clip_default_max",
    "constant",
    "equal",
    "gather_0",
    "gemm_all_attributes",
    "if",
    "layer_normalization_2d_axis0",
    "maxpool_2d_default",
    "nonzero_example",
    "reshape_zero_dim",
    "softmax_axis_1",
    "split_zero_size_splits_opset18",
    "top_k",
]


@pytest.fixture(scope="module")
def node_tests():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return onnx.backend.test.BackendTest(backend).test_cases["OnnxBackendNodeModelTest"]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", SAMPLE)
def test_the_standard_runner(node_tests, name, device):
    if not backend.supports_device(device.upper()):
        pytest.skip("no GPU")
    result = unittest.TestResult()
    node_tests(f"test_{name}_{device}").run(result)
    assert (result.testsRun, result.errors, result.failures, result.skipped) == (1, [], [], [])


def test_inputs_and_outputs_go_by_position_or_name():
    proto, a, b = model([node("Sub", "a b")], [port("a", [2]), port("b", [2])]), random(2), random(2, seed=1)
    np.testing.assert_array_equal(backend.run_model(proto, [a, b])[0], a - b)
    np.testing.assert_array_equal(backend.prepare(proto).run({"b": b, "a": a})["y"], a - b)
    with pytest.raises(ValueError, match=r"2 inputs \['a', 'b'\], but got 1"):
        backend.run_model(proto, a)


def test_run_node():
    x = random(2, 3)
    (clipped,) = backend.run_node(node("Clip", "x  high"), [x, np.float32(0.25)])
    np.testing.assert_array_equal(clipped, np.minimum(x, np.float32(0.25)), strict=True)
    (less,) = backend.run_node(node("Less", "a b"), [x, -x], outputs_info=[(np.bool_, (2, 3))])
    np.testing.assert_array_equal(less, x < 0, strict=True)
    (wider,) = backend.run_node(node("Unsqueeze", "x", axes=[0]), [x], opset_version=11)
    np.testing.assert_array_equal(wider, x[None], strict=True)


def test_what_is_supported():
    relu, unknown = (model([node(op, "x")], [port("x", [2])]) for op in ("Relu", "ImageDecoder"))
    assert backend.is_compatible(relu)
    assert not backend.is_compatible(unknown)
    assert not backend.is_compatible(relu, "CUDA:99")
    assert [backend.supports_device(device) for device in ("CPU", "CUDA:99", "TPU")] == [True, False, False]
    with pytest.raises(rabbet.Error, match="ImageDecoder"):
        backend.prepare(unknown)
    with pytest.raises(rabbet.Error):
        backend.prepare(relu, "CUDA:99")
