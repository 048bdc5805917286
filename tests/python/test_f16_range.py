"""Values that f16 cannot hold, in models whose inputs and results it can. onnxruntime gives the answers, in f32."""

import json

import numpy as np
import pytest

from onnx_models import model, node, port, reference

WEIGHTS = {
    "eye": np.eye(2, dtype=np.float32),
    "filter": np.eye(2, dtype=np.float32).reshape(2, 2, 1, 1),
    "hidden": np.full((1, 2), -1e9, np.float32),
    "lowest": np.float32([[0, np.finfo("f").min]]),
    "huge": np.eye(2, dtype=np.float32) * 1e6,
    **{"tiny": np.float32(1e-36), "thousand": np.float32(1000), "gap": np.float32(7680)},
    "millionth": np.float32(1e-6),
    "never": np.zeros((1, 2), bool),
    **{name: np.float32(value) for name, value in {"mask": -1e9, "floor": 1e-10, "three": 3, "third": 1 / 3}.items()},
    **{"axis": 1, "zero": [0], "one": [1], "swap": [1, 0], "first_row": [[0]], "after": [0, 0, 0, 1]},
}


def of_image(level, *nodes):
    return [node("Conv", "x filter", "a"), *nodes], np.full((1, 2, 2, 2), level, np.float32)


def of_rows(values, *nodes):
    return [node("MatMul", "x eye", "a"), *nodes], np.float32(values)


CASES = {
    "lrn": of_image(300, node("LRN", "a", size=5)),
    "lp_pool": of_image(300, node("LpPool", "a", kernel_shape=[2, 2])),
    "generalised_mean": of_image(
        41, node("Pow", "a three", "b"), node("AveragePool", "b", "c", kernel_shape=[2, 2]), node("Pow", "c third")
    ),
    "running_sum": of_rows([[12, 12]], node("Exp", "a", "b"), node("CumSum", "b axis", "c"), node("Log", "c")),
    "filled_and_joined": of_rows(
        [[1, 2]], node("Where", "never a mask", "b"), node("Concat", "b b", "c", axis=1), node("Softmax", "c")
    ),
    "added_and_gathered": of_rows(
        [[1, 1]], node("Add", "a hidden", "b"), node("Gather", "b swap", "c", axis=1), node("Softmax", "c")
    ),
    "joined_into_the_result": of_rows([[1, 2]], node("Concat", "a hidden", axis=1)),
    "scattered": of_rows([[1, 2]], node("ScatterND", "a first_row hidden", "b"), node("Softmax", "b")),
    "padded": of_rows([[1, 2]], node("Pad", "a after mask", "b"), node("Sub", "b b")),
    "clipped_and_sliced": of_rows(
        [[0, 1], [0, 1]], node("Clip", "a floor", "b"), node("Slice", "b zero one", "c"), node("Log", "c")
    ),
    "guard_with_two_readers": of_rows(
        [[0, 1]], node("Add", "a floor", "b"), node("Log", "b", "c"), node("MatMul", "b eye", "d"), node("Add", "c d")
    ),
    "masked_minimum": of_rows(
        [[1, 2]], node("Where", "never a mask", "b"), node("Gather", "b swap", "c", axis=1), node("Div", "c mask")
    ),
    "lowest_joined_and_scaled": of_rows(
        [[1, 2]], node("Add", "a lowest", "b"), node("Concat", "b a", "c", axis=1), node("Mul", "c tiny")
    ),
    "mask_through_a_product": of_rows(
        [[1, 2]], node("Add", "a hidden", "b"), node("MatMul", "b eye", "c"), node("Div", "c mask")
    ),
    "huge_weights": of_rows([[1, 2]], node("MatMul", "a huge", "b"), node("Gather", "b swap", axis=1)),
    "scaled_in_two_steps": of_rows(
        [[1, 2]],
        *[node("Abs", "a", "b"), node("Mul", "b thousand", "c"), node("Abs", "c", "d"), node("Mul", "d thousand", "e")],
        *[node("Gather", "e swap", "f", axis=1), node("Sqrt", "f")],
    ),
    "steep_exponential": of_rows([[2, 20]], node("Exp", "a", "b"), node("MatMul", "b eye", "c"), node("Log", "c")),
    "floored_divisor": of_rows(
        [[0, 1]], node("Max", "a millionth", "b"), node("Reciprocal", "b", "c"), node("MatMul", "c eye")
    ),
    "product_of_a_row": of_rows(
        [[1, 1]],
        *[node("Mul", "a thousand", "b"), node("ReduceProd", "b", "c"), node("Mul", "a c", "d")],
        node("Gather", "d swap", axis=1),
    ),
    "tiny_operand": of_rows([[1, 2]], node("Mul", "a tiny", "b"), node("MatMul", "b huge")),
    "offset_by_the_best_class": of_rows(
        [[1, 2]],
        *[node("ArgMax", "a", "b", axis=1), node("Cast", "b", "c", to=1), node("Mul", "c gap", "d")],
        *[node("Add", "a d", "e"), node("Gather", "e swap", "f", axis=1), node("Sub", "f gap")],
    ),
    "spectrum": ([node("DFT", "x")], np.full((1, 256, 1), 300, np.float32)),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_f32(save, outputs_of, name):
    nodes, x = CASES[name]
    proto = model(nodes, [port("x", x.shape)], weights=WEIGHTS)
    (got,) = outputs_of(save("model.onnx", proto), save("x.npy", x), "--precision", "f16")
    (expected,) = reference(proto, x)
    np.testing.assert_allclose(got, expected, rtol=2e-3, atol=1e-4 * np.abs(expected).max())


ARGUMENTS = {
    # Detectors keep classes apart by adding class * 7680 to the boxes.
    "class_offset": (np.int64([[60, 2]]), node("Mul", "float gap", "term")),
    "large_integers": (np.int64([[100_000, 3]]), node("Identity", "float", "term")),
    "mask": (np.float32([[0, -1e9]]), node("Identity", "float", "term")),
    "positions": (np.int64([[4097, 70_001]]), node("MatMul", "float eye", "term")),
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_an_argument_that_no_product_vouches_for_keeps_its_range(save, outputs_of, name):
    given, term = ARGUMENTS[name]
    nodes = [node("MatMul", "x eye", "a"), node("Cast", "given", "float", to=1), term, node("Add", "a term", "b")]
    nodes += [node("Gather", "b swap", "c", axis=1), node("Neg", "c")]
    proto, x = model(nodes, [port("x"), port("given", None, given.dtype)], weights=WEIGHTS), np.float32([[1, 2]])
    (got,) = outputs_of(save("m.onnx", proto), save("x.npy", x), save("given.npy", given), "--precision", "f16")
    np.testing.assert_array_equal(got, reference(proto, x, given)[0])


def test_the_lowest_f32_is_beyond_bf16_too(save, outputs_of):
    nodes, x = CASES["lowest_joined_and_scaled"]
    proto = model(nodes, [port("x", x.shape)], weights=WEIGHTS)
    (got,) = outputs_of(save("model.onnx", proto), save("x.npy", x), "--precision", "bf16")
    np.testing.assert_allclose(got, reference(proto, x)[0], rtol=1e-6)


def test_products_are_narrow_again_once_a_mask_has_done_its_work(rabbet, save):
    nodes = [node("MatMul", "x eye", "a"), node("Add", "a hidden", "b"), node("Relu", "b", "c")]
    proto = model([*nodes, node("MatMul", "c eye")], [port("x", [1, 2])], weights=WEIGHTS)
    plan = json.loads(rabbet.succeeds("explain", save("m.onnx", proto), "--precision", "f16", "--json"))
    assert [step["work"]["precision"] for step in plan["steps"] if "matmul" in step["operations"]] == ["f16", "f16"]
