"""`rabbet inspect`, and `rabbet check --against`."""

import json

import pytest
from onnx import helper

from onnx_models import model, node, port, random, residual_classifier

# The product passes f16's largest number, 65,504, and the division would bring it back.
OVERFLOWING = model(
    [
        node("MatMul", "x small", "a", name="harmless"),
        node("MatMul", "a large", "b", name="grow"),
        node("MatMul", "b tiny", name="shrink"),
    ],
    [port("x", ["rows", 8])],
    weights={"small": random(8, 8) * 30, "large": random(8, 8, seed=1) * 3000, "tiny": random(8, 8, seed=2) / 1000},
)


def test_inspect_describes_a_model(rabbet, save):
    lines = rabbet.succeeds("inspect", save("model.onnx", residual_classifier())).splitlines()
    assert lines[:3] == ["input        x f32[batch,3,16,16]", "output       y f32[batch,10]", "opset        17"]
    assert lines[4].startswith("nodes        10: 1 Add, 1 BatchNormalization, 2 Conv, ")


def test_inspect_lists_every_unsupported_node(rabbet, save):
    branch = helper.make_graph([node("Blur", "w", "inner", name="deep")], "branch", [], [port("inner")])
    nodes = [
        node("Blur", "x", "a", name="first"),
        node("Relu", "x", "b", name="custom", domain="com.example"),
        node("If", "x", then_branch=branch, else_branch=helper.make_graph([], "other", [], [port("a")])),
    ]
    path = save("model.onnx", model(nodes, [port("x", ["batch", None, 3])], weights={"w": random(5)}))
    done = rabbet("inspect", path, "--json")
    assert (done.returncode, done.stderr) == (1, "")
    assert json.loads(done.stdout) == {
        "engine": None,
        "inputs": [{"name": "x", "dtype": "f32", "shape": ["batch", None, 3]}],
        "optional_inputs": [],
        "outputs": [{"name": "y", "dtype": "f32", "shape": None}],
        "opset": 17,
        "weight_bytes": 20,
        "nodes": 4,
        "operators": {"Blur": 2, "If": 1, "com.example.Relu": 1},
        "unsupported": [
            {"name": "first", "type": "Blur"},
            {"name": "custom", "type": "com.example.Relu"},
            {"name": "deep", "type": "Blur"},
        ],
    }
    assert rabbet("inspect", path).stdout.count("unsupported  ") == 3


def test_inspect_refuses_an_unknown_opset(rabbet, save):
    done = rabbet("inspect", save("model.onnx", model([node("Relu", "x")], [port("x")], opset=99)))
    assert done.returncode == 1 and "uses opset 99" in done.stderr


@pytest.mark.parametrize("against", ["cpu", "f16"])
def test_runs_that_agree_pass(rabbet, save, against):
    path = save("model.onnx", residual_classifier())
    assert rabbet.succeeds("check", path, "--against", against, "--shape", "2x3x16x16").startswith("PASS")


def test_names_the_first_node_where_runs_part(rabbet, save):
    files = [save("model.onnx", OVERFLOWING), save("x.npy", random(4, 8))]
    done = rabbet("check", *files, "--precision", "f16", "--against", "f32")
    verdict, cause = done.stdout.splitlines()
    assert done.returncode == 1 and verdict.startswith("FAIL") and "output 'y'" in verdict
    assert cause.startswith("they first part at node 'grow' (MatMul)")
    mended = rabbet.succeeds("check", *files, "--precision", "f16", "--keep-f32", "grow,shrink", "--against", "f32")
    assert mended.startswith("PASS")


def test_refuses_bad_flags(rabbet, save):
    path = save("model.onnx", OVERFLOWING)
    assert "neither a device nor a precision" in rabbet.refuses("check", path, "--against", "f8", status=2)
    assert "there is no node 'gro'" in rabbet.refuses("explain", path, "--keep-f32", "gro")
