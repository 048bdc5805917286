"""Values that f16 cannot hold, in models whose inputs and results it can. onnxruntime gives the answers, in f32."""

import numpy as np
import pytest

from onnx_models import model, node, port, reference

WEIGHTS = {
    "eye": np.eye(2, dtype=np.float32),
    "filter": np.eye(2, dtype=np.float32).reshape(2, 2, 1, 1),
    "hidden": np.full((1, 2), -1e9, np.float32),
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
    "spectrum": ([node("DFT", "x")], np.full((1, 256, 1), 300, np.float32)),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_f32(save, outputs_of, name):
    nodes, x = CASES[name]
    proto = model(nodes, [port("x", x.shape)], weights=WEIGHTS)
    (got,) = outputs_of(save("model.onnx", proto), save("x.npy", x), "--precision", "f16")
    (expected,) = reference(proto, x)
    np.testing.assert_allclose(got, expected, rtol=2e-3, atol=1e-4 * np.abs(expected).max())
