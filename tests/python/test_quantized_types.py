"""QuantizeLinear, DequantizeLinear and Cast for each type of code, against ONNX's reference implementation."""

import numpy as np
import onnx
import pytest
from ml_dtypes import float8_e4m3fn, float8_e4m3fnuz, float8_e5m2, int2, int4, uint2, uint4
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import rabbet as rb
from decoder_models import microsoft
from onnx_models import model, node, port, random, reference, write_case
from quantized_models import (
    DEVICE,
    Given,
    assert_same,
    codes,
    graph_model,
    load,
    one_node,
    results_of,
    run,
    scales,
    type_number,
)

SMALL = [int4, uint4, int2, uint2]
INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, *SMALL]
FLOATS = [float8_e4m3fn, float8_e5m2]
# For codes of shape [3, 10, 5].
GRANULARITIES = {
    "tensor": ((), {}),
    "axis": ((10,), {}),
    "last axis": ((5,), {"axis": -1}),
    "blocks": ((3, 5, 5), {"block_size": 2}),
    "short last block": ((3, 10, 2), {"axis": 2, "block_size": 3}),
}


def check(proto, arguments):
    feed = {given.name: x for given, x in zip(proto.graph.input, arguments, strict=True)}
    with np.errstate(all="ignore"):
        expected = ReferenceEvaluator(proto).run(None, feed)
    for ours, theirs in zip(run(proto, arguments), expected, strict=True):
        assert_same(ours, theirs)


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS)
@pytest.mark.parametrize(("shape", "attributes"), GRANULARITIES.values(), ids=GRANULARITIES)
def test_each_type_and_granularity(dtype, shape, attributes):
    zero = np.zeros(shape, dtype) if dtype in FLOATS else codes(dtype, *shape)
    x = random(3, 10, 5) * 10.0 ** np.arange(-2, 3, dtype=np.float32)
    nodes = [node("QuantizeLinear", "x s z", "q", **attributes), node("DequantizeLinear", "q s z", **attributes)]
    for outputs in ("q y", "y"):
        check(*graph_model(nodes, {"x": Given(x), "s": scales(*shape), "z": zero}, outputs, opset=25))


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS)
def test_output_dtype_stands_for_a_zero_point(dtype):
    x = Given(np.arange(-600, 600, dtype=np.float32) / 4)
    check(*one_node(node, "QuantizeLinear", x, np.float32(0.5), output_dtype=type_number(dtype), opset=25))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("saturate", [0, 1])
def test_what_overflows_an_8_bit_float(dtype, saturate):
    edges = np.array([0, 448, 464, 464.001, 500, 57344, 61439, 61440, 1e30, np.inf, np.nan], np.float32)
    x = np.concatenate([edges, -edges])
    check(*one_node(node, "Cast", Given(x), to=type_number(dtype), saturate=saturate))
    check(*one_node(node, "CastLike", Given(x), np.zeros(1, dtype), saturate=saturate))
    check(*one_node(node, "QuantizeLinear", Given(x * 2), np.float32(2), np.zeros((), dtype), saturate=saturate))


@pytest.mark.parametrize("dtype", SMALL)
def test_a_cast_keeps_the_low_bits(dtype):
    for source in (np.int32, np.int64, np.uint8):
        x = Given(np.arange(-300, 300).astype(source))
        check(*one_node(node, "Cast", x, to=type_number(dtype), opset=25))
        check(*one_node(node, "CastLike", x, Given(np.zeros(1, dtype)), opset=25))


def test_a_cast_of_floats_rounds_to_even():
    x = np.float32([-8.4, -1.5, -0.2, 0.6, 2.5, 7.4, 7.6, -100, np.inf, np.nan])
    assert run(*one_node(node, "Cast", Given(x), to=TensorProto.INT4))[0].tolist() == [-8, -2, 0, 1, 2, 7, 0, 0, 0, 0]


@pytest.mark.parametrize("dtype", SMALL)
@pytest.mark.parametrize("shape", [(), (0, 4), (7,), (3, 5), (3, 8), (2, 3, 4)])
def test_packed_tensors_of_any_shape(dtype, shape, rabbet, tmp_path):
    w = codes(dtype, *shape)
    listed = helper.make_tensor("in0", type_number(dtype), shape, w.astype(int).ravel().tolist())
    for stored in (w, listed):
        assert_same(run(*one_node(node, "Identity", stored, opset=25))[0], w)
    assert_same(run(*one_node(node, "Constant", value=listed, opset=25))[0], w)
    proto = model([node("Cast", "in0", to=TensorProto.FLOAT)], [port("in0", shape, dtype)], opset=25)
    rabbet.succeeds("check", write_case(tmp_path / "case", proto, [listed], [w.astype(np.float32)]))


@pytest.mark.parametrize("is_external", [False, True])
def test_weights_stay_packed(rabbet, tmp_path, is_external):
    table, rows = codes(int4, 300, 64), np.array([[7, -1], [299, 0]])
    proto, _ = one_node(node, "Gather", table, Given(rows))
    onnx.save(proto, tmp_path / "model.onnx", save_as_external_data=is_external, location="weights")
    loaded = rb.load(tmp_path / "model.onnx", device=DEVICE, tune="off")
    assert_same(results_of(loaded, [rows])[0], table[rows])
    assert loaded.explain(rows).constant_bytes < table.size * 0.6
    assert "9.6 kB" in rabbet.succeeds("inspect", tmp_path / "model.onnx")


@pytest.mark.parametrize(("shape", "axis"), [((5, 3), 0), ((5, 4), 1), ((2, 5, 4), -2)])
def test_any_gather_of_packed_weights(shape, axis):
    check(*one_node(node, "Gather", codes(uint4, *shape), Given([[2, 0], [-1, 2]]), axis=axis))


@pytest.mark.parametrize(("shape", "attributes"), GRANULARITIES.values(), ids=GRANULARITIES)
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_any_gather_of_dequantised_weights(shape, attributes, axis):
    nodes = [node("DequantizeLinear", "w s z", "table", **attributes), node("Gather", "table rows", axis=axis)]
    operands = {"w": codes(uint4, 3, 10, 5), "s": scales(*shape), "z": codes(uint4, *shape)}
    for rows in ([[2, 0], [-1, 2]], 1):
        check(*graph_model(nodes, operands | {"rows": Given(rows)}))


@pytest.mark.parametrize(("dtype", "size"), [(int4, 0.5), (np.int8, 1), (float8_e4m3fn, 1)])
@pytest.mark.parametrize(("shape", "attributes"), [((300,), {"axis": 0}), ((300, 2), {"block_size": 32})])
def test_a_gathered_table_is_never_dequantised_whole(dtype, size, shape, attributes):
    nodes = [node("DequantizeLinear", "w s", "table", **attributes), node("Gather", "table rows")]
    table = codes(int4, 300, 64).astype(np.float32).astype(dtype)
    proto, arguments = graph_model(nodes, {"w": table, "s": scales(*shape), "rows": Given([7, 299])})
    check(proto, arguments)
    assert load(proto).explain(*arguments).constant_bytes < table.size * (size + 0.2)


def branch(*nodes):
    return helper.make_graph(nodes, "branch", [], [helper.make_empty_tensor_value_info(nodes[-1].output[0])])


ONE = numpy_helper.from_array(np.ones(1, int4))
ZERO_POINTS = {
    "constant": [node("Constant", "", "z", value=ONE)],
    "filled": [node("Constant", "", "n", value_ints=[1]), node("ConstantOfShape", "n", "z", value=ONE)],
    "cast": [node("Constant", "", "n", value_int=1), node("Cast", "n", "z", to=TensorProto.INT4)],
    "view": [node("Constant", "", "n", value=ONE), node("Transpose", "n", "z")],
    "branch": [
        node("Constant", "", "n", value=ONE),
        node("ReduceMax", "x", "most"),
        node("Greater", "most s", "is_large"),
        node(
            "If",
            "is_large",
            "z",
            then_branch=branch(node("Identity", "n", "a")),
            else_branch=branch(node("Identity", "n", "b")),
        ),
    ],
}


@pytest.mark.parametrize("nodes", ZERO_POINTS.values(), ids=ZERO_POINTS)
def test_a_zero_point_has_four_bits_wherever_it_comes_from(nodes):
    operands = {"x": Given(np.array([-100, 2, 100], np.float32)), "s": np.float32(1)}
    (y,) = run(*graph_model([*nodes, node("QuantizeLinear", "x s z")], operands))
    assert y.tolist() == [-8, 3, 7]


def test_a_packed_default_may_be_replaced():
    inputs = [port("x", [2]), port("z", [2], int4)]
    weights = {"s": np.ones(2, np.float32), "z": np.array([1, -2], int4)}
    nodes = [node("QuantizeLinear", "x s z", axis=0)]
    loaded = load(model(nodes, inputs, [port("y", [2], int4)], weights, opset=21))
    x = np.array([100, 1], np.float32)
    assert (loaded(x).tolist(), loaded(x, z=np.array([0, 3], np.int8)).tolist()) == ([7, -1], [7, 4])


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16, np.int16, int4, uint4])
def test_the_spellings_of_com_microsoft(dtype):
    nodes = [microsoft("QuantizeLinear", "x s z", "q", axis=0), microsoft("DequantizeLinear", "q s z", axis=0)]
    proto, arguments = graph_model(nodes, {"x": Given(random(3, 8)), "s": scales(3), "z": codes(dtype, 3)}, opset=13)
    assert_same(run(proto, arguments)[0], reference(proto, *arguments)[0])


X, BYTES, ONE_SCALE = Given(random(2, 6)), Given(codes(np.int8, 2, 6)), np.float32(1)
MISTAKES = [
    ("QuantizeLinear", [X, scales(5)], {}, r"scale \[5\] should be one number, or a list of 6 for axis 1 of \[2,6\]"),
    ("QuantizeLinear", [X, scales(6)], {"axis": 2}, "axis 2 is out of range"),
    ("QuantizeLinear", [X, scales(2, 2)], {"block_size": 2}, r"scale \[2,2\] should be \[2,3\]"),
    ("QuantizeLinear", [X, scales(2, 3)], {"block_size": -2}, "block_size is -2"),
    ("QuantizeLinear", [X, ONE_SCALE, np.float32(0)], {}, "its codes must be integers .*, but are f32"),
    ("QuantizeLinear", [X, ONE_SCALE, np.int8(0)], {"output_dtype": TensorProto.INT4}, "output_dtype differs"),
    ("QuantizeLinear", [X, ONE_SCALE], {"precision": TensorProto.INT32}, "precision must be a float type"),
    ("QuantizeLinear", [BYTES, ONE_SCALE], {}, "input must hold floats"),
    ("QuantizeLinear", [X, ONE_SCALE, np.zeros((), float8_e4m3fnuz)], {}, "float8e4m3fnuz is not supported"),
    ("DequantizeLinear", [X, ONE_SCALE], {}, "its codes must be integers"),
    ("DequantizeLinear", [BYTES, np.int8(1)], {}, "scale must hold floats"),
    ("DequantizeLinear", [BYTES, ONE_SCALE, np.uint8(0)], {}, "zero point is u8, but its codes are i8"),
    ("DequantizeLinear", [BYTES, scales(1, 3)], {"block_size": 2}, r"scale \[1,3\] should be \[2,3\]"),
    ("DequantizeLinear", [BYTES, scales(2, 3), codes(np.int8, 3)], {"block_size": 2}, r"zero point \[3\] should be"),
    ("Cast", [X], {"to": TensorProto.FLOAT4E2M1}, "float4e2m1 is not supported"),
    ("EyeLike", [X], {"dtype": TensorProto.INT4}, "int4 is not supported here"),
    ("Identity", [TensorProto(name="in0", data_type=22, dims=[5], raw_data=bytes(5))], {}, "needs 3 bytes"),
]


@pytest.mark.parametrize(("op", "operands", "attributes", "message"), MISTAKES)
def test_a_mistake_is_named(op, operands, attributes, message):
    with pytest.raises(rb.Error, match=message):
        run(*one_node(node, op, *operands, opset=25, **attributes))
