"""Rows share a call only where that is proven to leave each one's result as it is alone."""

import json

import numpy as np
import pytest

import rabbet as rb
from onnx_models import model, node, port, random, reference, residual_classifier
from rabbet.ray import Predictor

WEIGHT, TABLE, FILTER = rb.tensor(random(6, 6)), rb.tensor(random(40, 6)), rb.tensor(random(3, 4, 2))


def attention(x):
    heads = rb.permute(rb.reshape(x @ WEIGHT, (len(x), 4, 2, 3)), (0, 2, 1, 3))
    merged = rb.reshape(heads, (-1, 4, 3))
    return rb.reshape(rb.softmax(merged @ rb.permute(merged, (0, 2, 1))) @ merged, (len(x), -1))


APART = {
    "layer": lambda x: rb.relu(x @ WEIGHT + TABLE[0]),
    "image": lambda x: rb.mean(rb.max_pool(rb.conv(x, FILTER, padding=1), 2), axis=2),
    "attention": attention,
    "class token": lambda x: rb.concat([rb.broadcast_to(TABLE[:1], (len(x), 1, 6)), x], 1)[:, 0],
    "zero state": lambda x: rb.concat([rb.zeros((len(x), 40)), rb.reshape(x, (len(x), -1))], 1),
    "rows in the middle": lambda x: rb.reshape(rb.reshape(rb.permute(x, (1, 0, 2)), (-1, 6)) @ WEIGHT, (4, -1, 6))[2],
    "lookup": lambda x: rb.take(TABLE, rb.argmax(x, 2), 0),
    "idle gather": lambda x: rb.take(rb.reshape(x, (-1,)), rb.reshape(rb.arange(x.size), (len(x), -1)), 0),
    "own constants": lambda x: x * rb.tensor(random(4, 6)),
}
MIXED = {
    "mean": lambda x: x - rb.mean(x, axis=0),
    "largest": lambda x: x / rb.max(x),
    "running sum": lambda x: rb.cumsum(x, 0),
    "reversed": lambda x: x[::-1],
    "first row": lambda x: x + x[:1],
    "positions": lambda x: x + rb.reshape(TABLE[: len(x)], (-1, 1, 6)),
    "counted": lambda x: x + rb.reshape(rb.arange(len(x)), (-1, 1, 1)),
    "size": lambda x: x / len(x),
    "special size": lambda x: -x if len(x) == 8 else x + 0,
    "scrambled": lambda x: rb.reshape(rb.permute(x, (1, 0, 2)), x.shape),
    "gathered": lambda x: rb.take(x, len(x) - 1 - rb.arange(len(x)), 0),
    "pairs": lambda x: rb.sum(x[:, 0] @ x[:, 0].T, axis=1),
    "no rows": lambda x: rb.sum(x, axis=0),
}


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("name", APART | MIXED)
def test_the_proof_agrees_with_running_the_rows_alone(name, rows):
    function, x = rb.compile((APART | MIXED)[name], tune="off"), random(8, 4, 6)
    together = np.asarray(function(x))
    alone = np.concatenate([np.asarray(function(x[first : first + rows])) for first in range(0, 8, rows)])
    assert (together.shape == alone.shape and np.allclose(together, alone, atol=1e-5)) == (name in APART)
    assert function.can_batch(x, rows=rows) == (name in APART)
    with rb.DeviceGroup(["cpu"] * (8 // rows)) as group:
        np.testing.assert_allclose(np.asarray(group.run(function, x)), together, atol=1e-5)


def test_an_image_classifier_is_batched(save):
    classifier = rb.load(save("model.onnx", residual_classifier()), device="cpu")
    assert classifier.can_batch(rb.TensorSpec((32, 3, 16, 16)))


def recurrent(length="time"):
    """As PyTorch exports an LSTM by default: the first axis is time."""
    nodes = [node("LSTM", "x w r", "all", hidden_size=2), node("Squeeze", "all one")]
    weights = {"w": random(1, 8, 3), "r": random(1, 8, 2), "one": [1]}
    return model(nodes, [port("x", [length, 1, 3])], [port("y", [length, 1, 2])], weights)


def centred(rows="batch"):
    nodes = [node("ReduceMean", "x", "mean", axes=[0]), node("Sub", "x mean", "apart"), node("Add", "apart x")]
    return model(nodes, [port("x", [rows, 1, 3])], [port("y", [rows, 1, 3])])


@pytest.mark.parametrize("proto", [recurrent(), centred()], ids=["recurrent", "centred"])
def test_each_file_of_a_folder_gets_its_own_result(rabbet, save, tmp_path, proto):
    arrays = [random(1 + index % 4, 1, 3, seed=index) for index in range(12)]
    for index, x in enumerate(arrays):
        save(f"in/{index:02}.npy", x)
    lines = rabbet.succeeds("run", save("m.onnx", proto), tmp_path / "in", "--format", "jsonl").splitlines()
    expected = np.concatenate([reference(proto, x)[0] for x in arrays])
    np.testing.assert_allclose([json.loads(line)["outputs"]["y"] for line in lines], expected, atol=1e-5)


@pytest.mark.parametrize("proto", [recurrent(), centred(), centred(4)], ids=["recurrent", "centred", "fixed"])
def test_each_row_on_ray_gets_its_own_result(proto):
    rows = random(7, 1, 3)
    copies = proto.graph.input[0].type.tensor_type.shape.dim[0].dim_value or 1
    expected = [reference(proto, np.repeat(row[None], copies, 0))[0][0] for row in rows]
    np.testing.assert_allclose(Predictor(proto.SerializeToString())({"x": rows})["y"], expected, atol=1e-5)


def test_a_stream_may_fill_one_array_again():
    def batches():
        array = np.zeros((2, 3), "f")
        for value in range(20):
            array[:] = value
            yield array

    with rb.DeviceGroup(["cpu"]) as group:
        results = group.stream(rb.compile(lambda x: x * 2, tune="off"), batches())
        assert [result[0, 0].item() for result in results] == list(range(0, 40, 2))
