"""RabbetExecutionProvider inside the real onnxruntime, whose CPU provider gives the expected values."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper

import rabbet as rb
from onnx_models import TOLERANCES, model, node, port, random, reference, relative_error, residual_classifier
from plugin_sessions import NAME, devices, session_of

SIMULATOR = Path(__file__).parents[2] / "build/simulator"


def agrees(session, proto, *arguments, tolerance=TOLERANCES["f32"]):
    feeds = dict(zip([given.name for given in session.get_inputs()], arguments, strict=True))
    for got, expected in zip(session.run(None, feeds), reference(proto, *arguments), strict=True):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        if got.dtype.kind == "f" and expected.any():
            assert relative_error(got, expected) < tolerance
        else:
            np.testing.assert_array_equal(got, expected)


@pytest.fixture
def divided(capfd):
    """A session with the fallback, how many nodes each of Rabbet's parts has, and why any node was left."""

    def divide(proto, **settings):
        session = session_of(proto, fallback=True, log_level=1, **settings)
        log = capfd.readouterr().err
        sizes = sorted(int(count) for count in re.findall(r"a part of (\d+) nodes", log))
        return session, sizes, dict(re.findall(r"left to onnxruntime: '.*?' \((\w+)\): (.*)", log))

    return divide


def encoder():
    """A layer of BERT as PyTorch's exporter spells it, with free batch and length."""
    weights = {"words": random(50, 16), "places": random(32, 16), "up": random(16, 32) / 4, "down": random(32, 16) / 4}
    weights |= {name: random(16, 16, seed=seed) / 4 for seed, name in enumerate(["wq", "wk", "wv", "wo"])}
    weights |= {"gain": random(16), "shift": random(16, seed=1), "heads": [2, 8], "zero": [0], "one": [1], "two": [2]}
    weights |= {"middle": [1, 2], "unit": np.float32(1), "hidden": np.float32(-1e9), "root": np.float32(2**0.5)}
    nodes = [
        node("Shape", "ids", "size"),
        node("Slice", "size one two", "length"),
        node("Slice", "places zero length", "position"),
        node("Gather", "words ids", "word"),
        node("Add", "word position", "sum"),
        node("LayerNormalization", "sum gain shift", "x", epsilon=1e-12),
        node("Concat", "size heads", "split", axis=0),
        node("Cast", "mask", "real", to=TensorProto.FLOAT),
        node("Unsqueeze", "real middle", "keys"),
        node("Equal", "keys unit", "seen"),
    ]
    for name, order in {"q": [0, 2, 1, 3], "k": [0, 2, 3, 1], "v": [0, 2, 1, 3]}.items():
        nodes += [node("MatMul", f"x w{name}", f"{name}0"), node("Reshape", f"{name}0 split", f"{name}1")]
        nodes += [node("Transpose", f"{name}1", name, perm=order)]
    nodes += [
        node("MatMul", "q k", "scores"),
        node("Where", "seen scores hidden", "masked"),
        node("Softmax", "masked", "odds"),
        node("MatMul", "odds v", "mixed"),
        node("Transpose", "mixed", "rows", perm=[0, 2, 1, 3]),
        node("Shape", "x", "whole"),
        node("Reshape", "rows whole", "joined"),
        node("MatMul", "joined wo", "attended"),
        node("Add", "attended x", "a"),
        node("MatMul", "a up", "b"),
        node("Div", "b root", "c"),
        node("Erf", "c", "d"),
        node("Add", "d unit", "e"),
        node("Mul", "b e", "f"),
        node("MatMul", "f down", "g"),
        node("LayerNormalization", "g gain shift"),
    ]
    return model(nodes, [port(name, ["batch", "length"], np.int64) for name in ("ids", "mask")], weights=weights)


def tokens(batch, length):
    return np.random.default_rng(length).integers(50, size=(batch, length)), np.tri(batch, length, 2, np.int64)


def test_it_offers_one_device_and_exports_only_its_entries():
    assert [(device.ep_vendor, device.ep_metadata["version"]) for device in devices()] == [("Rabbet", rb.__version__)]
    exported = subprocess.check_output(["nm", "-D", "--defined-only", "-j", rb.onnxruntime_plugin()], text=True)
    assert exported.split() == ["CreateEpFactories", "ReleaseEpFactory"]


def test_a_build_without_it_says_why(monkeypatch, tmp_path):
    monkeypatch.setattr(rb._libraries, "PACKAGE", tmp_path)
    with pytest.raises(rb.Error, match="no headers of onnxruntime"):
        rb.onnxruntime_plugin()


def test_a_resnet_needs_no_fallback():
    session = session_of(proto := residual_classifier())
    assert session.get_providers()[0] == NAME
    for batch in (2, 1, 0, 5):
        agrees(session, proto, random(batch, 3, 16, 16))


def test_an_encoder_needs_no_fallback():
    session = session_of(proto := encoder())
    for shape in [(2, 7), (1, 3), (3, 32), (2, 8)]:
        agrees(session, proto, *tokens(*shape))


@pytest.mark.slow
@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
@pytest.mark.parametrize("name", ["resnet50", "bert_base"])
def test_a_whole_network_needs_no_fallback(name, exporter, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "bench")
    import models

    network, random_inputs, path = models.create(name), models.RECIPES[name].random_inputs, tmp_path / "model.onnx"
    models.export(network, random_inputs(2), path, dynamo=exporter == "dynamo")
    inputs = random_inputs(3)
    got = session_of(path).run(None, {key: value.numpy() for key, value in inputs.items()})[0]
    assert relative_error(got, network(*inputs.values()).numpy()) < TOLERANCES["f32"]


def with_a_gap():
    """Rabbet lacks Binarizer. One path goes through it and one around it."""
    nodes = [node("Sin", "x", "a", name="first"), node("Binarizer", "a", "b", domain="ai.onnx.ml", threshold=0.3)]
    nodes += [node("Exp", "a", "c"), node("MatMul", "b w", "d", name="last"), node("Sub", "d c")]
    proto = model(nodes, [port("x", ["rows", 4])], weights={"w": random(4, 4)})
    proto.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    return proto


def test_an_operator_that_rabbet_lacks_runs_in_onnxruntime(divided):
    session, sizes, left = divided(proto := with_a_gap())
    assert (sizes, list(left)) == ([2, 2], ["Binarizer"]) and "unsupported operator" in left["Binarizer"]
    agrees(session, proto, random(3, 4))
    with pytest.raises(Exception, match="fallback to CPU EP has been explicitly disabled"):
        session_of(proto, log_level=4)


@pytest.mark.parametrize("shape", [[3, 4], ["rows", 4], None])
@pytest.mark.parametrize("is_constant", [True, False])
def test_a_form_that_would_fail_at_the_first_run_is_left(shape, is_constant, divided):
    nodes = [node("Abs", "x", "a"), node("Dropout", "a ratio training")]
    inputs, weights = [port("x", shape)], {"ratio": np.float32(0.5), "training": True}
    if not is_constant:
        inputs.append(port("training", [], bool))
    session, sizes, left = divided(model(nodes, inputs, weights=weights))
    assert sizes == [1] and "training_mode is not supported" in left["Dropout"]
    assert set(session.run(None, {"x": -np.ones((3, 4), np.float32)})[0].flat) <= {0, 2}


@pytest.mark.parametrize("shape", [[1, 1, 2, 3], [None] * 4, None])
def test_a_type_that_an_operator_may_lack_is_run_by_one_or_the_other(shape):
    inputs, outputs = [port("x", shape, np.uint8)], [port("y", None, np.uint8)]
    proto = model([node("Resize", "x  by", mode="linear")], inputs, outputs, {"by": np.float32([1, 1, 2, 2])})
    agrees(session_of(proto, fallback=True), proto, np.uint8([[[[0, 16, 32], [64, 128, 240]]]]))


def test_strings_and_sequences_are_left(divided):
    nodes = [node("Cast", "text", "a", to=TensorProto.FLOAT), node("Exp", "a", "b")]
    nodes += [node("SequenceConstruct", "a b", "both"), node("ConcatFromSequence", "both", axis=0)]
    session, sizes, left = divided(proto := model(nodes, [port("text", [2], object)]))
    assert (sizes, set(left)) == ([1], {"Cast", "SequenceConstruct", "ConcatFromSequence"})
    agrees(session, proto, np.array(["1.5", "-2"], object))


def test_the_nodes_inside_branches_and_loops_run_on_rabbet(divided):
    def branch(name, operator):
        return helper.make_graph([node(operator, "carried w", name)], name, [], [port(name, [4, 4])])

    turn = [node("Less", "turn two", "early"), node("Identity", "going", "still")]
    turn += [node("If", "early", "next", then_branch=branch("p", "MatMul"), else_branch=branch("s", "Sub"))]
    ports = [port("turn", [], np.int64), port("going", [], bool), port("carried", [4, 4])]
    body = helper.make_graph(turn, "body", ports, [port("still", [], bool), port("next", [4, 4])])
    nodes = [node("Mul", "x w", "start"), node("Loop", "turns  start", body=body)]
    proto = model(nodes, [port("x", [4, 4]), port("turns", [], np.int64)], weights={"w": random(4, 4), "two": 2})
    session, sizes, left = divided(proto)
    assert len(sizes) == 4 and set(left) == {"If", "Loop"}
    for turns in (0, 1, 4):
        agrees(session, proto, random(4, 4, seed=1), np.array(turns))


def test_the_body_of_an_operator_that_onnxruntime_expands():
    body = helper.make_graph([node("Sin", "item", "sine")], "body", [port("item")], [port("sine")])
    nodes = [node("SplitToSequence", "x", "rows"), node("SequenceMap", "rows", "sines", body=body)]
    proto = model([*nodes, node("ConcatFromSequence", "sines", axis=0)], [port("x", [3, 4])])
    agrees(session_of(proto, fallback=True), proto, random(3, 4))


def test_data_may_decide_a_shape():
    nodes = [node("NonZero", "x", "at"), node("Reshape", "at shape")]
    proto = model(nodes, [port("x"), port("shape", [None], np.int64)], [port("y", None, np.int64)])
    session = session_of(proto)
    agrees(session, proto, np.float32([[0, 1, 2], [3, 0, 0]]), np.array([3, -1]))
    agrees(session, proto, np.float32([0, 0]), np.array([-1]))


def test_external_weights_and_a_default_that_is_overridden(tmp_path):
    weights = {"w": random(300, 300), "bias": random(300)}
    proto = model([node("MatMul", "x w", "a"), node("Add", "a bias")], [port("x"), port("bias", [300])], None, weights)
    onnx.save(proto, tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    session, x = session_of(tmp_path / "model.onnx", log_level=3), random(2, 300)
    assert relative_error(session.run(None, {"x": x})[0], x @ weights["w"] + weights["bias"]) < TOLERANCES["f32"]
    assert relative_error(session.run(None, {"x": x, "bias": x[0]})[0], x @ weights["w"] + x[0]) < TOLERANCES["f32"]


def test_weights_of_four_bits():
    codes = helper.make_tensor("codes", TensorProto.INT4, [41, 41], np.arange(41 * 41) % 16 - 8)
    nodes = [node("DequantizeLinear", "codes scale", "w"), node("MatMul", "x w")]
    proto = model(nodes, [port("x", [2, 41])], weights={"codes": codes, "scale": np.float32(0.5)}, opset=21)
    agrees(session_of(proto), proto, random(2, 41))


def test_the_defaults_that_onnxruntime_adds_to_a_decoders_attention():
    attention = node("GroupQueryAttention", "q k v pk pv last total", "y nk nv", num_heads=4, kv_num_heads=2)
    attention.domain = "com.microsoft"
    inputs = [port(name, [1, "new", width]) for name, width in {"q": 64, "k": 32, "v": 32}.items()]
    inputs += [port(name, [1, 2, "past", 16]) for name in ("pk", "pv")]
    inputs += [port("last", [1], np.int32), port("total", [], np.int32)]
    proto = model([attention], inputs, [port("y"), port("nk"), port("nv")])
    proto.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    session = session_of(proto)
    for past, new in [(0, 3), (3, 1)]:
        shapes = [(1, new, 64), (1, new, 32), (1, new, 32), (1, 2, past, 16), (1, 2, past, 16)]
        values = [random(*shape, seed=seed) for seed, shape in enumerate(shapes)]
        agrees(session, proto, *values, np.int32([past + new - 1]), np.array(past + new, np.int32))


def test_nodes_that_nothing_reads():
    proto = with_a_gap()
    proto.graph.output[0].name = "b"
    agrees(session_of(proto, fallback=True), proto, random(3, 4))


def test_threads_share_a_session():
    session, inputs = session_of(proto := with_a_gap(), fallback=True, parallel=True), range(1, 41)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda seed: agrees(session, proto, random(1 + seed % 5, 4, seed=seed)), inputs))


def test_options_reach_each_part(capfd):
    proto, x = with_a_gap(), random(3, 4)
    (exact,) = reference(proto, x)

    def error(**settings):
        return relative_error(session_of(proto, fallback=True, **settings).run(None, {"x": x})[0], exact)

    assert error() < 1e-6 < error(precision="bf16") < 2e-2
    assert error(precision="bf16", keep_f32="first,c,last,y,lost") < 1e-6
    assert re.findall(r"no node '(\w+)'", capfd.readouterr().err) == ["lost"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"speed": "9"}, "no option 'speed'"), ({"precision": "f8"}, "precision is 'f8'"), ({"device": "tpu"}, "tpu")],
)
def test_a_bad_option_is_an_error(settings, message):
    with pytest.raises(Exception, match=message):
        session_of(residual_classifier(), log_level=4, **settings)


def test_it_takes_the_inputs_that_onnxruntime_takes():
    proto = model([node("Mul", "x t")], [port("x", ["n"]), port("t", [])])
    misaligned = np.frombuffer(b"\0" + random(3).tobytes(), np.float32, offset=1)
    session = session_of(proto)
    for x, t in (misaligned, np.array(2, np.float32)), (random(3), np.float32([2])):
        agrees(session, proto, x, t)


def test_a_failed_run_is_onnxruntimes_error_and_the_next_one_works():
    session = session_of(proto := encoder(), log_level=4)
    ids, mask = tokens(2, 7)
    with pytest.raises(onnxruntime.capi.onnxruntime_pybind11_state.Fail, match="out of range"):
        session.run(None, {"ids": ids + 50, "mask": mask})
    agrees(session, proto, ids, mask)


SCRIPT = """
import numpy, onnxruntime, rabbet
from onnx_models import *
onnxruntime.set_default_logger_severity(3)
proto, x = model([node("Sin", "x")], [port("x", ["rows"])]), random(5)
for _ in range(2):
    onnxruntime.register_execution_provider_library("rabbet", rabbet.onnxruntime_plugin())
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    ours = [device for device in onnxruntime.get_ep_devices() if device.ep_name == "RabbetExecutionProvider"]
    options.add_provider_for_devices(ours, {})
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    assert relative_error(session.run(None, {"x": x})[0], numpy.sin(x)) < 1e-6
    del session, options, ours
    onnxruntime.unregister_execution_provider_library("rabbet")
"""


@pytest.mark.skipif(not SIMULATOR.exists(), reason="this build has no CUDA back end")
def test_it_takes_a_gpu_that_onnxruntime_does_not_see_and_can_be_registered_again(python, tmp_path):
    hidden = "import os, rabbet; os.environ.pop('RABBET_CUDA_ROOTS', None)\n"
    python(hidden + SCRIPT, LD_LIBRARY_PATH=SIMULATOR, RABBET_SIMULATOR_SMS=4)
    assert any(b".entry" in file.read_bytes() for file in (tmp_path / "cache").rglob("*") if file.is_file())
