"""Files that onnxruntime's quantiser and optimiser write, against onnxruntime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.quantization import CalibrationDataReader, QuantFormat, QuantType, quantize_dynamic, quantize_static

from onnx_models import model, node, port, random, reference, relative_error
from quantized_models import run


def network():
    weights = {"stem": random(8, 3, 3, 3) / 4, "bias": random(8), "block": random(8, 8, 3, 3) / 8}
    weights |= {"mix": random(16, 12) / 2, "head": random(10, 12), "offset": random(10)}
    nodes = [
        node("Conv", "x stem bias", "a", pads=[1] * 4),
        node("Relu", "a", "b"),
        node("MaxPool", "b", "c", kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", "c block", "d", pads=[1] * 4),
        node("LeakyRelu", "d", "e", alpha=0.1),
        node("Add", "e c", "f"),
        node("Sigmoid", "f", "g"),
        node("Mul", "f g", "h"),
        node("Concat", "h c", "i", axis=1),
        node("AveragePool", "i", "j", kernel_shape=[3, 3]),
        node("GlobalAveragePool", "j", "k"),
        node("Flatten", "k", "l"),
        node("MatMul", "l mix", "m"),
        node("Gemm", "m head offset", "n", transB=1, alpha=0.1),
        node("Softmax", "n"),
    ]
    return model(nodes, [port("x", ["batch", 3, 12, 12])], [port("y", ["batch", 10])], weights, opset=21)


def tagger():
    weights = {"table": random(30, 16), "w": random(1, 32, 16) / 4, "r": random(1, 32, 8) / 4, "bias": random(5)}
    weights |= {"inner": random(16, 16) / 4, "head": random(8, 5)}
    nodes = [
        node("Gather", "table x", "a"),
        node("MatMul", "a inner", "b"),
        node("LSTM", "b w r", "c", hidden_size=8),
        node("MatMul", "c head", "d"),
        node("Add", "d bias"),
    ]
    return model(nodes, [port("x", ["length", 2], np.int64)], [port("y", ["length", 1, 2, 5])], weights)


class Images(CalibrationDataReader):
    def __init__(self):
        self.feeds = iter([{"x": random(4, 3, 12, 12, seed=seed)} for seed in range(4)])

    def get_next(self):
        return next(self.feeds, None)


def optimised(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path.with_name("optimised.onnx"))
    onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return onnx.load(options.optimized_model_filepath)


def check(proto, x, operators, tolerance):
    assert set(operators.split()) <= {each.op_type for each in proto.graph.node}
    assert relative_error(run(proto, [x])[0], reference(proto, x)[0]) < tolerance


# One activation that rounds the other way moves those after it by a step, which is about 1%.
STEP = 1e-2
IMAGES = random(16, 3, 12, 12, seed=9)
FAMILY = "QLinearConv QLinearAdd QLinearMul QLinearSigmoid QLinearLeakyRelu QLinearConcat QLinearAveragePool "
FAMILY += "QLinearGlobalAveragePool QLinearMatMul QLinearSoftmax"


@pytest.mark.parametrize("per_channel", [False, True])
def test_the_operator_form(tmp_path, per_channel):
    path, options = tmp_path / "model.onnx", {"per_channel": per_channel, "reduce_range": True}
    quantize_static(network(), path, Images(), QuantFormat.QOperator, activation_type=QuantType.QUInt8, **options)
    check(onnx.load(path), IMAGES, FAMILY + " QGemm", STEP)


@pytest.mark.parametrize(
    ("activations", "weights"),
    [("QInt8", "QInt8"), ("QUInt8", "QUInt8"), ("QUInt16", "QInt8"), ("QInt16", "QInt4"), ("QUInt8", "QUInt4")],
)
@pytest.mark.parametrize("per_channel", [False, True])
def test_the_qdq_form(tmp_path, activations, weights, per_channel):
    path, types = (
        tmp_path / "model.onnx",
        {"activation_type": QuantType[activations], "weight_type": QuantType[weights]},
    )
    quantize_static(network(), path, Images(), QuantFormat.QDQ, per_channel=per_channel, **types)
    check(onnx.load(path), IMAGES, "QuantizeLinear DequantizeLinear Conv", STEP)


def test_the_qdq_form_once_it_is_optimised(tmp_path):
    path = tmp_path / "model.onnx"
    quantize_static(network(), path, Images(), QuantFormat.QDQ, activation_type=QuantType.QUInt8, reduce_range=True)
    check(optimised(path), IMAGES, FAMILY, STEP)


@pytest.mark.parametrize("per_channel", [False, True])
def test_the_dynamic_form(tmp_path, per_channel):
    path, ids = tmp_path / "model.onnx", np.arange(18).reshape(9, 2) * 7 % 30
    quantize_dynamic(tagger(), path, per_channel=per_channel, reduce_range=True)
    check(onnx.load(path), ids, "DynamicQuantizeLinear MatMulInteger DynamicQuantizeLSTM", STEP)
    check(optimised(path), ids, "DynamicQuantizeMatMul DynamicQuantizeLSTM", STEP)
    quantize_dynamic(network(), path, weight_type=QuantType.QUInt8)
    check(onnx.load(path), IMAGES, "ConvInteger MatMulInteger", STEP)
