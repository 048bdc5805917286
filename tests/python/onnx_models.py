"""Small ONNX models for tests, and onnxruntime's answers to them."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

# The largest relative error of a whole model, by precision.
TOLERANCES = {"f32": 1e-4, "f16": 1e-2}


def node(op, inputs, outputs="y", **attributes):
    return helper.make_node(op, inputs.split(" ") if inputs else [], outputs.split(" "), **attributes)


def port(name, shape=None, dtype=np.float32):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def model(nodes, inputs, outputs=None, weights=None, opset=17):
    """By default its one output is the f32 value y."""
    initializers = [
        value if isinstance(value, onnx.TensorProto) else numpy_helper.from_array(np.asarray(value), name)
        for name, value in (weights or {}).items()
    ]
    graph = helper.make_graph(nodes, "test", inputs, outputs or [port("y")], initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)


def identity(shape=None, dtype=np.float32):
    return model([node("Identity", "x")], [port("x", shape, dtype)], [port("y", shape, dtype)])


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def residual_classifier(classes=10):
    """A stem, one residual block and a head, with a free batch size."""
    weights = {"stem": random(8, 3, 3, 3), "block": random(8, 8, 3, 3) / 8, "head": random(classes, 8) / 4}
    weights |= {name: random(8, seed=seed) for seed, name in enumerate(["bias", "scale", "shift", "mean"])}
    weights |= {"variance": random(8) ** 2 + 0.5, "offset": random(classes)}
    nodes = [
        node("Conv", "x stem bias", "a", name="stem", pads=[1] * 4, strides=[2, 2]),
        node("Relu", "a", "b", name="stem_relu"),
        node("MaxPool", "b", "c", name="pool", kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2]),
        node("Conv", "c block", "d", name="block", pads=[1] * 4),
        node("BatchNormalization", "d scale shift mean variance", "e", name="norm"),
        node("Add", "e c", "f", name="shortcut"),
        node("Relu", "f", "g", name="block_relu"),
        node("GlobalAveragePool", "g", "h", name="average"),
        node("Flatten", "h", "i", name="flatten"),
        node("Gemm", "i head offset", name="head", transB=1),
    ]
    return model(nodes, [port("x", ["batch", 3, 16, 16])], [port("y", ["batch", classes])], weights)


def reference(proto, *arguments):
    import onnxruntime  # Here, so that the node tests run without it.

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return session.run(None, {given.name: value for given, value in zip(session.get_inputs(), arguments, strict=True)})


def relative_error(got, expected):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def write_case(folder, proto, inputs, outputs, data_set=0):
    """In ONNX's test layout."""
    data = folder / f"test_data_set_{data_set}"
    data.mkdir(parents=True)
    onnx.save(proto, folder / "model.onnx")
    for role, values in (("input", inputs), ("output", outputs)):
        for index, value in enumerate(values):
            tensor = value if isinstance(value, onnx.TensorProto) else numpy_helper.from_array(np.asarray(value))
            (data / f"{role}_{index}.pb").write_bytes(tensor.SerializeToString())
    return folder
