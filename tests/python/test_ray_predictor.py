"""rabbet.ray.Predictor on batches as Ray gives them. It needs no Ray: test_ray_cluster.py has the real one."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import rabbet
import rabbet.ray
from onnx_models import identity, model, node, port, random
from rabbet.ray import Predictor


def difference(rows="batch"):
    nodes = [node("Sub", "a b", "y"), node("ReduceMax", "y", "top", axes=[1], keepdims=0)]
    inputs, outputs = [port("a", [rows, 3]), port("b", [rows, 3])], [port("y", [rows, 3]), port("top", [rows])]
    return model(nodes, inputs, outputs).SerializeToString()


def batch_of(rows):
    return {"id": np.arange(rows), "a": random(rows, 3), "b": random(rows, 3, seed=1)}


def test_outputs_join_the_columns(save):
    batch = batch_of(5)
    scored = Predictor(save("model.onnx", difference()))(batch)
    assert list(scored) == ["id", "a", "b", "y", "top"] and list(batch) == ["id", "a", "b"]
    assert all(scored[name] is batch[name] for name in batch)
    np.testing.assert_array_equal(scored["y"], batch["a"] - batch["b"], strict=True)
    np.testing.assert_array_equal(scored["top"], (batch["a"] - batch["b"]).max(1), strict=True)


def test_mappings_choose_the_columns():
    left, right = random(4, 3), random(4, 3, seed=1)
    scored = Predictor(difference(), inputs={"a": "left"}, outputs={"top": "score"})({"left": left, "b": right})
    assert list(scored) == ["left", "b", "score"]
    np.testing.assert_array_equal(scored["score"], (left - right).max(1))


@pytest.mark.parametrize(
    ("declared", "batch_size", "batches", "calls"),
    [("batch", None, [8, 3, 8, 1], [8] * 4), ("batch", 4, [1, 4, 9], [4] * 5), (2, 64, [5, 1], [2] * 4)],
)
def test_ragged_batches_reach_the_model_in_one_shape(monkeypatch, declared, batch_size, batches, calls):
    predictor, seen = Predictor(difference(declared), batch_size=batch_size), []
    real = rabbet.Model.__call__
    monkeypatch.setattr(rabbet.Model, "__call__", lambda self, a, b: seen.append(len(a)) or real(self, a, b))
    for batch in map(batch_of, batches):
        np.testing.assert_array_equal(predictor(batch)["y"], batch["a"] - batch["b"])
    assert seen == calls


@pytest.mark.parametrize(("dtype", "rows"), [(np.float32, [[0.5, 2.0], [3.0, 4.0]]), (np.int32, [[1, 2], [3, -4]])])
def test_a_column_of_lists_takes_the_inputs_type(dtype, rows):
    column = np.fromiter(map(np.array, rows), object)
    scored = Predictor(identity(["batch", 2], dtype).SerializeToString())({"x": column})
    np.testing.assert_array_equal(scored["y"], np.array(rows, dtype), strict=True)


@pytest.mark.parametrize(
    ("source", "options", "batch", "message"),
    [
        (difference(), {}, {"a": random(2, 3)}, r"needs a column 'b', but the batch has \['a'\]"),
        (difference(), {}, batch_of(2) | {"y": random(2)}, "already has a column 'y'"),
        (difference(), {"inputs": {"c": "a"}}, {}, "no input 'c'"),
        (difference(), {"outputs": {"z": "z"}}, {}, "no output 'z'"),
        (difference(), {"outputs": {"y": "z", "top": "z"}}, {}, "the same column"),
        (difference(), {"batch_size": 0}, {}, "must be positive"),
        (identity(), {}, {"x": np.fromiter([random(2), random(3)], object)}, "differ in shape"),
        (identity(None, np.int32), {}, {"x": np.array([2**40])}, "cannot hold"),
        (model([node("ReduceMax", "x", keepdims=0)], [port("x")]), {}, {"x": random(2)}, "not a row for each"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mismatch_names_its_cause(source, options, batch, message):
    with pytest.raises((ValueError, rabbet.Error), match=message):
        Predictor(source if isinstance(source, bytes) else source.SerializeToString(), **options)(batch)


@pytest.mark.parametrize(
    ("given", "visible", "expected"),
    [([], "0,1", "cpu"), (["3"], "3", "cuda:0"), (["GPU-b"], "GPU-a,GPU-b", "cuda:1"), ([2], "", "cuda:2")],
)
def test_it_takes_the_gpu_that_ray_gave_it(monkeypatch, given, visible, expected):
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(is_initialized=lambda: True, get_gpu_ids=lambda: given))
    monkeypatch.setattr(rabbet.ray, "Device", str)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert rabbet.ray.assigned_device() == expected


def test_the_optional_packages_are_not_imported():
    code = "import sys, rabbet, rabbet.ray; print({'ray', 'onnx', 'onnxruntime'} & sys.modules.keys())"
    environment = os.environ | {"PYTHONPATH": str(Path(rabbet.__file__).parents[1])}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "set()\n"
