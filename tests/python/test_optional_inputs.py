"""From IR version 4 on, an initializer that is also an input is only that input's default."""

import json

import numpy as np
import pytest
from onnx import numpy_helper

import rabbet as rb
import rabbet.backend
from onnx_models import model, node, port, write_case
from rabbet.ray import Predictor

X, GAIN = np.float32([1, 2]), np.float32([10, 30])


def scaled():
    inputs = [port("gain", ["n"]), port("x", ["n"]), port("shift", [1])]
    weights = {"gain": np.float32([2]), "shift": np.float32([100])}
    return model([node("Mul", "x gain", "a"), node("Add", "a shift")], inputs, weights=weights)


def test_check_binds_files_by_their_names_or_their_order(rabbet, tmp_path):
    named = [numpy_helper.from_array(X, "x"), numpy_helper.from_array(GAIN, "gain")]
    write_case(tmp_path / "case", scaled(), [X], [np.float32([102, 104])])
    write_case(tmp_path / "case", scaled(), named, [np.float32([110, 160])], 1)
    write_case(tmp_path / "case", scaled(), [GAIN, X, np.float32([5])], [np.float32([15, 65])], 2)
    write_case(tmp_path / "unclear", scaled(), [X, GAIN], [np.float32([102, 104])])
    verdicts = rabbet.verdicts([tmp_path / "case", tmp_path / "unclear"])
    assert verdicts["case"].startswith("PASS")
    assert "it has 2 inputs whose names do not tell what they are" in verdicts["unclear"]


def test_the_commands_take_one_by_name(rabbet, save, outputs_of):
    path, x, gain = save("m.onnx", scaled()), save("x.npy", X), save("gain.npy", GAIN)
    assert outputs_of(path, x)[0].tolist() == [102, 104]
    assert outputs_of(path, x, f"gain={gain}")[0].tolist() == [110, 160]
    save("in/x.npy", X)
    scored = rabbet.succeeds("run", path, x.parent / "in", f"gain={gain}", "--format", "jsonl")
    assert json.loads(scored)["outputs"]["y"] == [110, 160]
    plan = json.loads(rabbet.succeeds("bench", path, x, "--shape", "gain=2", "--json"))
    assert list(plan["inputs"]) == ["gain", "x"]
    listed = json.loads(rabbet.succeeds("inspect", path, "--json"))
    assert [given["name"] for given in listed["optional_inputs"]] == ["gain", "shift"]


def test_every_way_in_from_python_takes_one(save):
    path = save("m.onnx", scaled())
    loaded = rb.load(path, device="cpu")
    assert [given.name for given in loaded.optional_inputs] == ["gain", "shift"]
    assert loaded(X, gain=GAIN).tolist() == [110, 160]
    assert loaded(shift=[0], x=X).tolist() == [2, 4]
    assert loaded(X).tolist() == [102, 104]

    session = rb.InferenceSession(path)
    assert [given.name for given in session.get_overridable_initializers()] == ["gain", "shift"]
    assert session.run(None, {"x": X, "gain": GAIN})[0].tolist() == [110, 160]
    assert rabbet.backend.run_model(scaled(), [GAIN, X, np.float32([5])])[0].tolist() == [15, 65]
    assert Predictor(path)({"x": X, "gain": GAIN})["y"].tolist() == Predictor(path)({"x": X})["y"].tolist()
    assert Predictor(path, inputs={"gain": "g"})({"x": X, "g": GAIN})["y"].tolist() == [110, 160]


def test_before_version_4_it_is_a_weight(save):
    proto = scaled()
    proto.ir_version = 3
    with pytest.raises(rb.Error, match="input 'gain' is unknown"):
        rb.load(save("m.onnx", proto), device="cpu")(X, gain=GAIN)
