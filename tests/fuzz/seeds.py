"""Writes the fuzzers' first inputs into a folder for each format, under FOLDER."""

import io
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import safetensors.numpy
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

LARGEST = 8192
STEERING_TYPES = {onnx.TensorProto.INT64, onnx.TensorProto.BOOL}
DTYPES = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"]
SHAPES = [(), (3,), (2, 0), (2, 3, 2)]


def with_weights(case):
    """The inputs after the first become weights, so that the fuzzer can change their values too."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    model.ClearField("producer_name")
    for index, (port, value) in enumerate(zip(case.model.graph.input, case.data_sets[0][0], strict=False)):
        is_size = len(case.model.graph.input) == 1 and port.type.tensor_type.elem_type == onnx.TensorProto.INT64
        if (index > 0 or is_size) and port.type.HasField("tensor_type") and isinstance(value, np.ndarray | np.generic):
            model.graph.input.remove(port)
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), port.name))
    for port in model.graph.output:
        if port.type.HasField("tensor_type"):
            port.type.tensor_type.ClearField("shape")
    return model


def with_external_data():
    """Its weight lies in the only file that is beside it, which is itself."""
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 17]> g (float[2] x) => (float[2] y) { y = Add(x, w) }'
    )
    weight = model.graph.initializer.add(name="w", dims=[2], data_type=onnx.TensorProto.FLOAT)
    weight.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": "input", "offset": "4", "length": "8"}.items():
        weight.external_data.add(key=key, value=value)
    return model


def with_function():
    return onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 17, "own": 1]>
        g (float[n, 3] x) => (float[n, 3] y) { y = own.Leak <slope = 0.5> (x) }
        <domain: "own", opset_import: ["": 17]>
        Leak <slope> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }
    """)


def onnx_seeds():
    yield with_external_data().SerializeToString()
    yield with_function().SerializeToString()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    for case in cases:
        if "expanded" not in case.name:
            yield with_weights(case).SerializeToString()
            # Where sizes or conditions are inputs, the model runs in segments.
            if any(port.type.tensor_type.elem_type in STEERING_TYPES for port in case.model.graph.input):
                yield case.model.SerializeToString()


def arrays():
    for dtype in DTYPES:
        for shape in SHAPES:
            yield np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


def npy_seeds():
    for index, array in enumerate(arrays()):
        for variant in (array, np.asfortranarray(array.astype(array.dtype.newbyteorder(">")))):
            file = io.BytesIO()
            np.lib.format.write_array(file, variant, version=(1 + index % 3, 0))
            yield file.getvalue()


def safetensors_seeds():
    for array in arrays():
        yield safetensors.numpy.save({"a": array})
        yield safetensors.numpy.save({"a": array, "é.b": np.float32([1, 2])}, metadata={"format": "np"})


def engine_seeds():
    for path in sorted(Path(__file__).parents[1].glob("formats/*.rabbet")):
        yield path.read_bytes()


if __name__ == "__main__":
    formats = {"onnx": onnx_seeds, "npy": npy_seeds, "safetensors": safetensors_seeds, "engine": engine_seeds}
    for name, seeds in formats.items():
        folder = Path(sys.argv[1], name)
        folder.mkdir(parents=True, exist_ok=True)
        for index, seed in enumerate(seed for seed in seeds() if len(seed) <= LARGEST):
            (folder / f"seed-{index}").write_bytes(seed)
