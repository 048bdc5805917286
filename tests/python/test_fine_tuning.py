"""Training an ONNX model's weights and saving it, against onnxruntime."""

import resource
import signal

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import rabbet as rb
from onnx_models import model, node, port, random, reference, relative_error, residual_classifier


def cnn():
    return residual_classifier(), random(2, 3, 16, 16), "stem block head bias scale shift offset"


def transformer():
    weights = {"table": random(11, 8), "places": random(9, 8), "qkv": random(24, 8) / 3, "up": random(8, 32) / 3}
    weights |= {"down": random(32, 8) / 6, "gain": random(8), "shift": random(8, seed=1)}
    trained = " ".join(weights)
    weights |= {"mask": np.triu(np.full((5, 5), -1e9, np.float32), 1), "half": np.float32(0.5), "zero": [0]}
    weights |= {"heads": [0, 0, 2, 4], "joined": [0, 0, 8], "one": [1]}
    nodes = [
        node("Gather", "table x", "words"),
        node("Shape", "x", "length", start=1),
        node("Slice", "places zero length", "near"),
        node("Add", "words near", "a"),
        node("LayerNormalization", "a gain shift", "normal"),
        node("Transpose", "qkv", "qkv_t"),
        node("MatMul", "normal qkv_t", "all"),
        node("Split", "all", "q0 k0 v0", axis=2),
        *[node("Reshape", f"{name}0 heads", f"{name}1") for name in "qkv"],
        *[node("Transpose", f"{name}1", name, perm=[0, 2, 3, 1] if name == "k" else [0, 2, 1, 3]) for name in "qkv"],
        node("MatMul", "q k", "scores"),
        node("Mul", "scores half", "scaled"),
        node("Add", "scaled mask", "masked"),
        node("Softmax", "masked", "p"),
        node("MatMul", "p v", "mixed"),
        node("Transpose", "mixed", "mixed_t", perm=[0, 2, 1, 3]),
        node("Reshape", "mixed_t joined", "attended"),
        node("Add", "a attended", "b"),
        node("MatMul", "b up", "wide"),
        node("Erf", "wide", "bent"),
        node("MatMul", "bent down", "c"),
        node("Add", "b c"),
    ]
    ports = [port("x", ["batch", "length"], np.int64)], [port("y", ["batch", "length", 8])]
    return model(nodes, *ports, weights), np.array([[1, 4, 4, 0, 10], [2, 3, 1, 7, 7]]), trained


def lstm():
    weights = {"w": random(2, 32, 6) / 2, "r": random(2, 32, 8) / 2, "b": random(2, 64), "h": random(2, 3, 8)}
    nodes = [node("LSTM", "x w r b  h h", hidden_size=8, direction="bidirectional")]
    return model(nodes, [port("x", ["time", 3, 6])], [port("y", ["time", 2, 3, 8])], weights), random(4, 3, 6), "w r b"


def with_weights(proto, weights):
    changed = onnx.ModelProto.FromString(proto.SerializeToString())
    for tensor in changed.graph.initializer:
        if tensor.name in weights:
            tensor.CopyFrom(numpy_helper.from_array(np.asarray(weights[tensor.name]), tensor.name))
    return changed


def run_file(path, x):
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, {"x": x})[0]


def trainable(source):
    return rb.TrainableModel(source, device="cpu")


@pytest.mark.parametrize("make", [cnn, transformer, lstm])
def test_gradients_match_onnxruntimes_finite_differences(make):
    proto, x, trained = make()
    tuned = trainable(proto)
    weights = tuned.weights()
    assert list(weights) == trained.split()
    (y,) = reference(proto, x)
    assert relative_error(tuned(weights, x=x).numpy(), y) < 1e-5
    probe = random(*y.shape, seed=5)
    gradient = rb.grad(lambda w, x, probe: rb.sum(tuned(w, x) * probe))
    for grads in gradient(weights, x, probe), rb.compile(gradient)(weights, x, probe):
        for name, weight in weights.items():
            grad = grads[name].numpy()
            for direction in grad, random(*grad.shape, seed=6):
                nudge = 2e-3 * direction / np.linalg.norm(direction)
                up, down = (reference(with_weights(proto, {name: weight.numpy() + n}), x)[0] for n in (nudge, -nudge))
                slope = np.sum((up.astype(np.float64) - down) * probe) / 4e-3
                assert abs(np.sum(grad * nudge) / 2e-3 - slope) < 3e-3 * np.linalg.norm(grad), name


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("make", [cnn, transformer, lstm])
def test_onnxruntime_runs_the_trained_model(tmp_path, make, external):
    proto, x, _ = make()
    proto.doc_string = "kept"
    tuned = trainable(proto)
    weights = tuned.weights()
    optimizer = rb.optim.Adam(weights, 0.02)

    @rb.compile
    def step(weights, optimizer, x):
        optimizer.update(weights, rb.grad(lambda w: rb.mean(rb.square(tuned(w, x))))(weights))

    for _ in range(20):
        step(weights, optimizer, x)
    path = tmp_path / "tuned.onnx"
    tuned.save(path, weights, external_data=external)
    onnx.checker.check_model(path, full_check=True)
    assert len(list(tmp_path.iterdir())) == 1 + external
    y = run_file(path, x)
    assert relative_error(tuned(weights, x).numpy(), y) < 1e-4
    assert relative_error(rb.load(path, device="cpu")(x).numpy(), y) < 1e-4
    assert np.mean(y**2) < np.mean(reference(proto, x)[0] ** 2) / 2
    saved = onnx.load(path)
    for tensor in saved.graph.initializer:
        tensor.ClearField("data_location")
    assert saved == with_weights(proto, weights)


def test_any_float_weight_trains_on_request_and_the_rest_stay():
    proto, x, _ = cnn()
    tuned = trainable(proto)
    assert tuned.frozen == ("mean", "variance")
    weights = tuned.weights(["mean", "head"])
    weights["mean"] += 1
    assert relative_error(tuned(weights, x).numpy(), reference(with_weights(proto, weights), x)[0]) < 1e-5
    assert relative_error(tuned({}, x).numpy(), reference(proto, x)[0]) < 1e-5


def constant(name, value):
    return node("Constant", "", name, value=numpy_helper.from_array(value))


def branch(name):
    return helper.make_graph([node("Mul", "x w", name)], name, [], [port(name)])


@pytest.mark.parametrize(
    ("nodes", "shapes", "expected"),
    [
        ([node("Resize", "x  w")], {"w": [2]}, ""),
        ([node("Resize", "x  w", "a"), node("Mul", "a w")], {"w": [2]}, ""),
        (
            [
                node("Shape", "x", "a"),
                node("Cast", "a", "b", to=1),
                node("Mul", "b w", "c"),
                node("Cast", "c", "d", to=7),
                node("Expand", "x d"),
            ],
            {"w": [2]},
            "",
        ),
        ([node("Shape", "x", "a"), node("Expand", "w a", "b"), node("Concat", "b x", axis=0)], {"w": [2]}, "w"),
        ([node("Sub", "x mean", "a"), node("Div", "a deviation")], {"mean": [2], "deviation": [2]}, ""),
        ([node("Sqrt", "v", "a"), node("Div", "w a", "b"), node("Mul", "x b")], {"v": [2], "w": [2]}, "w"),
        ([node("ReduceL2", "w", "a"), node("Div", "w a", "b"), node("MatMul", "x b")], {"w": [2, 2]}, "w"),
        ([node("Mul", "x c", "a"), node("Add", "a d")], {"c": [1], "d": []}, ""),
        ([node("MatMul", "x w", "a"), node("Add", "b a")], {"w": [2, 1], "b": [1], "unread": [2]}, "w b"),
        ([node("PRelu", "x w")], {"w": [1]}, "w"),
        ([node("QuantizeLinear", "x s", "a"), node("DequantizeLinear", "a s")], {"s": [2]}, ""),
        ([node("Equal", "w w", "a"), node("Where", "a x x")], {"w": [2]}, ""),
        (
            [constant("c", np.array(True)), node("If", "c", then_branch=branch("a"), else_branch=branch("b"))],
            {"w": [2]},
            "w",
        ),
        ([constant("c", random(2)), node("Mul", "x w", "a"), node("Add", "a c")], {"w": [2]}, "w"),
        ([constant("c", random(2)), node("Mul", "x c")], {}, "c"),
    ],
)
def test_what_trains_by_default(nodes, shapes, expected):
    weights = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    assert list(trainable(model(nodes, [port("x", ["n", 2])], weights=weights)).trainable) == expected.split()


@pytest.mark.parametrize("external", [False, True])
def test_tensors_of_every_kind_are_saved(tmp_path, external):
    codes = helper.make_tensor("codes", onnx.TensorProto.INT4, [4097], np.arange(4097) % 15 - 7)
    listed = helper.make_tensor("listed", onnx.TensorProto.FLOAT, [4097], random(4097))
    labels = helper.make_tensor("labels", onnx.TensorProto.STRING, [1], [b"cat"])
    inner = helper.make_graph([node("Mul", "d own", "e")], "inner", [], [port("e")])
    inner.initializer.append(numpy_helper.from_array(random(4097, seed=1), "own"))
    nodes = [
        constant("held", random(4097, seed=2)),
        node("DequantizeLinear", "codes unit", "a"),
        node("Cast", "half", "b", to=1),
        node("Shifted", "x", "c", domain="local"),
        node("Sum", "a b c held listed", "d"),
        node("If", "yes", then_branch=inner, else_branch=inner),
    ]
    weights = {"codes": codes, "listed": listed, "labels": labels, "unit": np.float32(1), "yes": True}
    weights["half"] = random(4097).astype(np.float16)
    proto = model(nodes, [port("x", [4097]), port("listed", [4097])], weights=weights, opset=21)
    proto.ir_version = 10
    proto.opset_import.append(helper.make_opsetid("local", 1))
    body = [constant("k", random(4097, seed=3)), node("Add", "x k")]
    proto.functions.append(helper.make_function("local", "Shifted", ["x"], ["y"], body, proto.opset_import))
    x, tuned, path = random(4097, seed=4), trainable(proto), tmp_path / "saved.onnx"
    weights = tuned.weights(["held", "listed", "half"])
    added = sum(weight.numpy().astype(np.float32) for weight in weights.values()) * random(4097, seed=1)
    doubled = {name: weight * 2 for name, weight in weights.items()}
    tuned.save(path, doubled, external_data=external)
    for y in run_file(path, x), tuned(doubled, x).numpy():
        assert relative_error(y, reference(proto, x)[0] + added) < 1e-6
    assert [tensor.string_data for tensor in onnx.load(path).graph.initializer if tensor.name == "labels"] == [[b"cat"]]


@pytest.fixture
def stored(tmp_path):
    """A model with external data."""
    proto = cnn()[0]
    proto.doc_string = "longer than its data " * 100
    onnx.save(proto, tmp_path / "model.onnx", save_as_external_data=True, location="shared.data")
    return tmp_path / "model.onnx"


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_saving_over_the_source_removes_only_its_own_earlier_data(stored):
    tuned, x, shared = trainable(stored), cnn()[1], files(stored.parent)["shared.data"]
    weights = tuned.weights()
    stored.chmod(0o600)
    for _ in range(3):
        weights["block"] *= 2
        tuned.save(stored, weights)
        assert relative_error(tuned(weights, x).numpy(), run_file(stored, x)) < 1e-5
        (data,) = stored.parent.glob("model.onnx.*.data")
        assert data.stat().st_mode & 0o777 == 0o600
    best = stored.rename(stored.with_name("best.onnx"))
    tuned.save(stored, {})
    assert relative_error(tuned(weights, x).numpy(), run_file(best, x)) < 1e-5
    assert files(stored.parent)["shared.data"] == shared


@pytest.mark.parametrize("most_bytes", [1000, 2400])  # fails in the data, and in the model
def test_a_failed_save_leaves_every_file_as_it_was(stored, most_bytes):
    tuned = trainable(stored)
    tuned.save(stored, {})
    before = files(stored.parent)
    assert sorted(map(len, before.values()))[-2:] == [2304, len(before["model.onnx"])]
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, limits[1]))
    try:
        with pytest.raises(rb.Error, match=r"model\.onnx: cannot write"):
            tuned.save(stored, {"block": rb.ones((8, 8, 3, 3))})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert files(stored.parent) == before


def test_mistakes_are_named(stored, tmp_path_factory):
    tuned, x, before = trainable(stored), cnn()[1], files(stored.parent)
    link = tmp_path_factory.mktemp("other") / "link.onnx"
    link.symlink_to(stored)
    for call, message in [
        (lambda: tuned(x), "expected a dict of weights"),
        (lambda: tuned({}), "takes x, but got 0 in order"),
        (lambda: tuned({}, x, x=x), "takes x, but got 1 in order, x"),
        (lambda: tuned({"tail": x}, x), "there is no float weight 'tail'"),
        (lambda: tuned({"bias": rb.ones(1)}, x), r"'bias' expects f32\[8\], but got f32\[1\]"),
        (lambda: tuned.weights("bias"), "expected a list of names"),
        (lambda: tuned.save(stored, {"bias": rb.ones(8, "f16")}), r"'bias' is f32\[8\], but got f16\[8\]"),
        (lambda: tuned.save(stored.with_name("shared.data"), {}), "is the model's external data"),
        (lambda: tuned.save(stored.parent / "absent" / "model.onnx", {}), "cannot write"),
        (lambda: tuned.save(link, {}), "links to another folder"),
        (lambda: trainable(model([node("Blur", "x")], [port("x")])), "unsupported operator: Blur"),
    ]:
        with pytest.raises((rb.Error, TypeError), match=message):
            call()
    assert files(stored.parent) == before
