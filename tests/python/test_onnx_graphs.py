"""Older opsets and the exporters' idioms, which ONNX's node tests leave out. onnxruntime gives the answers."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from onnx_models import model, node, port, random, reference, residual_classifier, write_case

IMAGE = random(2, 4, 7, 6)
LAST = np.iinfo(np.int64).max


def case(opset, *nodes, x=IMAGE, result=None, **weights):
    return model(nodes, [port("x", x.shape, x.dtype)], [port("y", None, result or x.dtype)], weights, opset), x


def constant(name, value):
    return node("Constant", "", name, value=helper.make_tensor("", TensorProto.INT64, np.shape(value), np.ravel(value)))


CASES = {
    "residual_classifier": (residual_classifier(), random(3, 3, 16, 16)),
    "softmax_11_joins_the_later_axes": case(11, node("Softmax", "x")),
    "softmax_13_takes_the_last_axis": case(13, node("Softmax", "x")),
    "log_softmax_9": case(9, node("LogSoftmax", "x", axis=2)),
    "clip_7": case(7, node("Clip", "x", min=-0.5, max=0.25)),
    "clip_7_one_bound": case(7, node("Clip", "x", min=0.0)),
    "clip_11_without_low": case(11, node("Clip", "x  high"), high=np.float32(0.5)),
    "pad_7": case(7, node("Pad", "x", pads=[0, 0, 1, 2, 0, 1, 0, 3], value=1.5)),
    "pad_11_crops": case(11, node("Pad", "x pads"), pads=[0, -1, 1, 0, 0, 0, -2, 3]),
    "pad_before_pool": case(
        13, node("Pad", "x pads", "a"), node("MaxPool", "a", kernel_shape=[2, 2]), pads=[0, 0, 1, 1, 0, 0, 1, 1]
    ),
    "slice_9": case(9, node("Slice", "x", starts=[1, -3], ends=[LAST, -1], axes=[1, 3])),
    "slice_backward_to_the_front": case(13, node("Slice", "x a b c d"), a=[-1], b=[-LAST], c=[2], d=[-2]),
    "slice_backward_from_before_the_front": case(13, node("Slice", "x a b c d"), a=[-99], b=[-LAST], c=[2], d=[-1]),
    "split_11": case(11, node("Split", "x", "a y", axis=1, split=[1, 3])),
    "squeeze_11": case(11, node("Unsqueeze", "x", "a", axes=[-1, 0]), node("Squeeze", "a", axes=[0])),
    "squeeze_all": case(13, node("Squeeze", "x"), x=random(1, 3, 1, 2)),
    "reduce_mean_17": case(17, node("ReduceMean", "x", axes=[2, 3], keepdims=0)),
    "reduce_mean_18": case(18, node("ReduceMean", "x axes"), axes=[-1, -2]),
    "reduce_sum_11": case(11, node("ReduceSum", "x", axes=[1])),
    "reduce_sum_keeps_i32": case(13, node("ReduceSum", "x"), x=np.arange(6, dtype=np.int32)),
    "top_k_9": case(9, node("TopK", "x", "y positions", k=2)),
    "dropout_7": case(7, node("Dropout", "x", "y mask", ratio=0.5)),
    "integer_division_truncates": case(13, node("Div", "x b"), x=np.array([-7, 7, -8]), b=[2, -2, 2]),
    "conv_same_lower_strided": case(
        11, node("Conv", "x w b", auto_pad="SAME_LOWER", strides=[2, 3]), w=random(5, 4, 2, 4), b=random(5)
    ),
    "conv_grouped_dilated_uneven": case(
        17, node("Conv", "x w", group=2, dilations=[2, 1], pads=[1, 0, 0, 2]), w=random(6, 2, 3, 3)
    ),
    "conv_1d": case(17, node("Conv", "x w b", pads=[1, 1]), x=random(2, 3, 9), w=random(4, 3, 3), b=random(4)),
    "conv_transpose_with_bias": case(
        17, node("ConvTranspose", "x w b", strides=[2, 2], group=2), w=random(4, 3, 2, 2), b=random(6)
    ),
    "batch_norm_7_on_a_matrix": case(
        7,
        node("BatchNormalization", "x s b m v"),
        x=random(5, 3),
        s=random(3),
        b=random(3),
        m=random(3),
        v=random(3) ** 2,
    ),
    "group_norm_18_scales_groups": case(
        18, node("GroupNormalization", "x s b", num_groups=2), s=random(2), b=random(2, seed=1)
    ),
    "hard_sigmoid_of_pytorch": case(17, node("HardSigmoid", "x", alpha=1 / 6), x=IMAGE * 4),
    "gather_elements_covers_the_front": case(13, node("GatherElements", "x i", axis=1), x=random(3, 4), i=[[3, -4]]),
    "class_token": case(17, constant("zero", 0), node("Gather", "x zero", axis=1)),
    "view_as_torchscript_writes_it": case(
        17,
        node("Relu", "x", "a"),
        node("Shape", "a", "shape"),
        constant("zero", 0),
        node("Gather", "shape zero", "batch"),
        constant("front", [0]),
        node("Unsqueeze", "batch front", "rows"),
        constant("rest", [-1]),
        node("Concat", "rows rest", "wanted", axis=0),
        node("Reshape", "a wanted"),
    ),
    "shape_through_floats": case(
        17,
        node("Shape", "x", "shape", start=3),
        node("Cast", "shape", "real", to=TensorProto.FLOAT),
        node("Mul", "real share", "scaled"),
        node("Floor", "scaled", "whole"),
        node("Cast", "whole", "end", to=TensorProto.INT64),
        node("Slice", "x zero end last"),
        share=np.float32(0.6),
        zero=[0],
        last=[3],
    ),
    "shape_as_the_output": case(17, node("Shape", "x"), result=np.int64),
    "weight_as_the_output": case(17, node("Identity", "w"), w=random(3)),
    "constant_spellings": case(
        17,
        node("Constant", "", "a", value_floats=[1.0, 2.0]),
        node("Constant", "", "b", value_float=0.5),
        node("Constant", "", "shape", value_ints=[-1, 2]),
        node("Reshape", "x shape", "c"),
        node("Sum", "a b c"),
    ),
    "unsorted_nodes": case(17, node("Add", "a b"), node("Exp", "a", "b"), node("Neg", "x", "a")),
    "empty_batch": case(17, node("Flatten", "x"), x=random(0, 3, 2)),
}


@pytest.fixture(scope="module")
def verdicts(rabbet, tmp_path_factory):
    root = tmp_path_factory.mktemp("graphs")
    return rabbet.verdicts([write_case(root / name, m, [x], reference(m, x)) for name, (m, x) in CASES.items()])


@pytest.mark.parametrize("name", CASES)
def test_matches_onnxruntime(verdicts, name):
    assert verdicts[name].startswith("PASS")


@pytest.mark.parametrize(
    ("refused", "message"),
    [
        (case(17, node("Relu", "x", name="act", slope=2)), "node 'act' (Relu): the attribute 'slope' is not supported"),
        (case(17, node("Softmax", "x", axis=1.0)), "the attribute 'axis' has the wrong type"),
        (case(17, node("Concat", "x x")), "the attribute 'axis' is missing"),
        (case(17, node("Add", "x")), "input 1 is missing"),
        (case(11, node("ReduceSum", "x axes"), axes=[1]), "input 1 ('axes') is not supported in opset 11"),
        (case(17, node("Pad", "x p", mode="mirror"), p=[0] * 8), "mode='mirror' is not supported"),
        (case(17, node("Constant", "", value_string="a")), "the attribute 'value_string' is not supported"),
        (case(17, node("Cast", "x", to=TensorProto.STRING)), "the element type string is not supported"),
        (case(17, node("Conv", "x w", name="stem"), w=random(2, 3, 1, 1)), "node 'stem' (Conv): conv: input [2,4,7,6]"),
        (case(17, node("Conv", "x w", strides=[0, 1]), w=random(2, 4, 1, 1)), "strides [0,1] must be positive"),
        (case(17, node("Conv", "x w b"), w=random(2, 4, 1, 1), b=random(1)), "its bias [1] should hold 2 values"),
        (case(17, node("Shape", "x")), "output 'y' is declared f32[...], but comes out as i64[4]"),
        (case(17, node("Gelu", "x")), "unsupported operator: Gelu"),
        (case(6, node("Relu", "x")), "uses opset 6; opsets 7 to"),
        (case(99, node("Relu", "x")), "uses opset 99; opsets 7 to"),
        (case(17, node("Relu", "z")), "reads 'z', which nothing defines"),
        (case(17, node("Relu", "x", "z")), "nothing computes the output 'y'"),
        (case(17, node("Relu", "x"), node("Abs", "x")), "the value 'y' is defined twice"),
        (case(17, node("Add", "x z"), node("Abs", "y", "z")), "depends on its own result"),
        (case(17, node("ConstantOfShape", "s"), s=[1 << 40, 4]), "(max_tensor_bytes)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refuses_by_name(rabbet, save, refused, message):
    proto, x = refused
    assert message in rabbet.refuses("run", save("model.onnx", proto), save("x.npy", x))


def test_names_every_unsupported_operator_at_once(rabbet, save):
    branch = helper.make_graph([node("Blur", "x", "inner", name="deep")], "branch", [], [port("inner")])
    proto, _ = case(
        17,
        node("Sharpen", "x", "a", name="first"),
        node("Sharpen", "x", "b", name="second"),
        node("Relu", "x", "c", name="custom", domain="com.example"),
        node("If", "x", name="choose", then_branch=branch, else_branch=branch),
    )
    assert rabbet.refuses("explain", save("model.onnx", proto)).endswith(
        "unsupported operators: Blur (node 'deep' and 1 more), "
        "Sharpen (node 'first' and 1 more), com.example.Relu (node 'custom')\n"
    )
