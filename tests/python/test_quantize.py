"""The files that rabbet.quantize writes. onnxruntime runs them, so that they are judged apart from Rabbet's kernels."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import decoder_models
import rabbet as rb
from onnx_models import model, node, port, random, reference, relative_error, residual_classifier
from rabbet._quantization import accuracy, destination

ROUGHLY = {"int8": 0.03, "fp8": 0.1, "int4": 0.2}


@pytest.fixture
def quantized(save, tmp_path):
    """The report and the new model, which ONNX's checker has passed."""

    def run(proto, data=None, to="int8", **options):
        out = tmp_path / "out.onnx"
        report = rb.quantize(save("in.onnx", proto), data, to=to, out=out, device="cpu", **options)
        onnx.checker.check_model(out)
        return report, onnx.load(out)

    return run


def perceptron(*weights, dtype=np.float32, opset=17, rows="n"):
    nodes = []
    for index in range(len(weights)):
        nodes.append(node("MatMul", f"x{index} w{index}", f"p{index}", name=f"layer{index}"))
        nodes.append(node("Relu", f"p{index}", f"x{index + 1}"))
    ports = [port("x0", [rows, len(weights[0])], dtype)], [port(nodes[-2].output[0], [rows, None], dtype)]
    return model(nodes[:-1], *ports, {f"w{index}": w.astype(dtype) for index, w in enumerate(weights)}, opset)


def constants(proto):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in proto.graph.initializer}


def nodes_of(proto, op):
    return [each for each in proto.graph.node if each.op_type == op]


def rounded_values(proto):
    """From each value that is quantised to its scale and zero point."""
    values = constants(proto)
    return {each.input[0]: [values[name] for name in each.input[1:]] for each in nodes_of(proto, "QuantizeLinear")}


def error_of(new, old, *arguments):
    return relative_error(*(reference(proto, *arguments)[0].astype(np.float64) for proto in (new, old)))


def test_a_residual_network_stays_in_8_bits_between_layers(quantized):
    proto, x = residual_classifier(), random(16, 3, 16, 16)
    report, new = quantized(proto, x)
    rounded = rounded_values(new)
    assert {name: zero.dtype.name for name, (_, zero) in rounded.items()} == {
        "x": "int8",
        "b": "uint8",
        "c": "uint8",
        "i": "uint8",
    }
    assert all(zero == 0 for _, zero in rounded.values()) and rounded["b"][0] == rounded["c"][0]
    by_name = {each.name: each for each in new.graph.node}
    assert "norm" not in by_name
    assert by_name["shortcut"].input == [by_name["block"].output[0], by_name["block"].input[0]]
    assert report.quantized == ["stem", "block", "head"]
    assert report.error == pytest.approx(error_of(new, proto, x), rel=0.05)
    assert error_of(new, proto, random(16, 3, 16, 16, seed=1)) < ROUGHLY["int8"]


def test_weights_are_symmetric_for_each_output_channel(quantized):
    weight = random(16, 5) * [1, 10, 100, 0, 1e-3]
    _, new = quantized(perceptron(weight), random(8, 16))
    values = constants(new)
    np.testing.assert_allclose(values["w0_scale"], np.abs(weight).max(0) / 127, rtol=1e-6, atol=1e-19)
    assert values["w0_scale"].all() and not values["w0_zero"].any() and "w0" not in values
    np.testing.assert_array_equal(values["w0_int8"], np.round(weight / values["w0_scale"]).astype(np.int8))


def test_a_concat_shares_one_scale(quantized):
    nodes = [
        node("Conv", "x u", "a"),
        node("Conv", "x v", "b"),
        node("Concat", "a b", "c", axis=1),
        node("Conv", "c w"),
    ]
    weights = {"u": random(4, 3, 1, 1), "v": random(4, 3, 1, 1, seed=1) * 3, "w": random(2, 8, 1, 1)}
    _, new = quantized(model(nodes, [port("x", [2, 3, 4, 4])], [port("y", [2, 2, 4, 4])], weights), random(2, 3, 4, 4))
    rounded = rounded_values(new)
    assert set(rounded) == {"x", "a", "b", "c"} and rounded["a"] == rounded["b"] == rounded["c"]


def decoder():
    proto = decoder_models.optimum(positions=2)
    proto.graph.output[0].CopyFrom(port("logits", ["batch", "new", decoder_models.VOCABULARY]))
    ids = np.random.default_rng(0).integers(0, decoder_models.VOCABULARY, (4, 9))
    return proto, {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": ids % 2}


@pytest.mark.parametrize("to", ["int8", "fp8"])
def test_a_transformer_rounds_only_the_inputs_of_its_layers(quantized, to):
    report, new = quantized(*decoder(), to)
    assert sorted(rounded_values(new)) == ["h0", "h1", "mixed0", "mixed1", "x2"]
    assert len(nodes_of(new, "QuantizeLinear")) == 5 and list(report.output_errors) == ["logits"]
    assert [each.input[0] for each in nodes_of(new, "Add") if each.output[0] in ("x1", "x2")] == ["x0", "x1"]


@pytest.mark.parametrize("to", ROUGHLY)
@pytest.mark.parametrize(("dtype", "opset"), [(np.float32, 7), (np.float32, 22), (np.float16, 14)])
def test_onnxruntime_runs_it_with_its_optimiser_on(quantized, to, dtype, opset):
    proto = perceptron(random(40, 32), random(32, 32) / 6, random(32, 1) ** 2, dtype=dtype, opset=opset)
    proto.ir_version = 10
    x = random(64, 40).astype(dtype)
    report, new = quantized(proto, x, to)
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")  # or sums saturate without VNNI
    (got,) = onnxruntime.InferenceSession(new.SerializeToString(), options).run(None, {"x0": x})
    error = relative_error(got.astype(float), reference(proto, x)[0].astype(float))
    assert 0 < error < ROUGHLY[to] and report.error == pytest.approx(error, rel=0.1)


def test_fp8_convolutions_keep_their_relus_in_onnxruntime(quantized):
    nodes = [node("Conv", "x stem", "a", name="stem")]
    for source, result in ("ab", "bc", "cy"):
        nodes += [node("Relu", source, source * 2), node("Conv", f"{source * 2} w", result)]
    weights = {"stem": random(16, 3, 1, 1), "w": random(16, 16, 1, 1)}
    proto, x = model(nodes, [port("x", [2, 3, 4, 4])], [port("y", [2, 16, 4, 4])], weights), random(2, 3, 4, 4)
    report, new = quantized(proto, x, "fp8")
    (got,) = onnxruntime.InferenceSession(new.SerializeToString()).run(None, {"x": x})
    assert relative_error(got, reference(proto, x)[0]) < ROUGHLY["fp8"]
    assert list(report.skipped) == ["stem"]
    assert [tensor.data_type for tensor in new.graph.initializer].count(TensorProto.FLOAT8E4M3FN) == 1


def test_a_bias_undoes_the_shift_that_rounded_weights_cause(quantized):
    weights = {"w": random(6, 32, 3, 3)}
    proto = model([node("Conv", "x w", group=2)], [port("x", [1, 64, 3, 3])], [port("y", [1, 6, 1, 1])], weights)
    x = np.broadcast_to(np.arange(192, 256, dtype=np.float32)[:, None, None], (1, 64, 3, 3)).copy()
    _, new = quantized(proto, x, measure=False)
    values = constants(new)
    weights = {"w": values["w_int8"] * values["w_scale"][:, None, None, None], "b": values["y_corrected"]}
    rounded = model([node("Conv", "x w b", group=2)], proto.graph.input, weights=weights)
    assert error_of(rounded, proto, x) < 1e-5


def test_a_bias_fits_32_bits_beside_tiny_weights(quantized):
    weights = {"w": random(8, 2) * np.float32([1, 1e-12]), "b": np.float32([1, 5])}
    _, new = quantized(model([node("Gemm", "x w b")], [port("x", [4, 8])], [port("y", [4, 2])], weights), random(4, 8))
    assert (weights["b"] / constants(new)["w_scale"] / rounded_values(new)["x"][0] < 2**31).all()


def test_outlying_channels_are_balanced_if_there_is_enough_data(quantized):
    sizes = np.float32([100, *[1] * 31])
    proto, x = perceptron(random(32, 16) / sizes[:, None]), random(2, 1024, 32) * sizes
    proto.graph.input[0].CopyFrom(port("x0", [1024, 32]))
    _, new = quantized(proto, x[0], measure=False)
    assert len(nodes_of(new, "Mul")) == 1 and error_of(new, proto, x[1]) < ROUGHLY["int8"]
    _, new = quantized(proto, x[0] / sizes, measure=False, to="fp8")
    assert not nodes_of(new, "Mul")
    _, new = quantized(perceptron(random(32, 16) / sizes[:, None]), x[0, :16], measure=False)
    assert not nodes_of(new, "Mul")


def test_rare_large_values_are_clipped(quantized):
    x = np.random.default_rng(0).laplace(size=(4, 1 << 16)).astype(np.float32)
    _, new = quantized(perceptron(random(1 << 16, 1)), x, measure=False)
    scale = rounded_values(new)["x0"][0]

    def error(step):
        return np.linalg.norm(np.round(x / step).clip(-128, 127) * step - x)

    assert error(scale) < 1.02 * min(map(error, np.linspace(0.5, 1, 20) * np.abs(x).max() / 127))


@pytest.mark.parametrize("symmetric", [False, True])
def test_int4_needs_no_data_and_beats_scaling_by_the_extremes(quantized, symmetric):
    weight = random(96, 48)
    report, new = quantized(perceptron(weight), to="int4", symmetric=symmetric)
    (got,) = reference(new, np.eye(96, dtype=np.float32))
    blocks = weight.T.reshape(-1, 32)
    if symmetric:
        steps, zeros = np.take_along_axis(blocks, np.abs(blocks).argmax(1)[:, None], 1) / -8, 8
    else:
        steps = np.ptp(blocks, axis=1, keepdims=True) / 15
        zeros = np.round(-blocks.min(axis=1, keepdims=True) / steps)
    plain = (((np.round(blocks / steps) + zeros).clip(0, 15) - zeros) * steps).reshape(48, 96).T
    assert relative_error(got, weight) < relative_error(plain, weight)
    assert len(new.graph.node[0].input) == (3 if symmetric else 4)
    assert (report.error, report.layer_errors) == (None, {})


@pytest.mark.parametrize("symmetric", [False, True])
def test_int4_keeps_constant_blocks_of_any_size(quantized, symmetric):
    weight = np.ones((32, 1), np.float32) * np.float32([0, 1e-30, -1, 1e30])
    _, new = quantized(perceptron(weight), to="int4", symmetric=symmetric)
    np.testing.assert_allclose(reference(new, np.eye(32, dtype=np.float32))[0], weight, rtol=1e-5)


def test_int4_spends_its_precision_where_the_data_is_large(quantized):
    proto, x = perceptron(random(64, 64)), random(2, 32, 64) * np.float32([30, *[1] * 31] * 2)
    blind, informed = (error_of(quantized(proto, data, "int4")[1], proto, x[1]) for data in (None, x[0]))
    assert informed < 0.6 * blind


@pytest.mark.parametrize("tie", ["transposed by a node", "written twice"])
def test_int4_stores_a_tied_embedding_once(quantized, tie):
    table = random(500, 96).astype(np.float16)
    nodes = [node("Gather", "table ids", "a"), node("Gather", "places ids", "b"), node("Add", "a b", "x")]
    weights = {"table": table, "places": table[:4] / 2}
    if tie == "written twice":
        weights["head"] = table.T
    else:
        nodes.append(node("Transpose", "table", "head"))
    ports = [port("ids", ["n"], np.int64)], [port("y", ["n", 500], np.float16)]
    proto = model([*nodes, node("MatMul", "x head")], *ports, weights)
    report, new = quantized(proto, to="int4")
    assert report.quantized == ["a", "y"] and report.quantized_bytes < 0.32 * table.nbytes
    assert error_of(new, proto, np.arange(4)) < ROUGHLY["int4"]
    report, new = quantized(proto, np.arange(4), "int4")
    assert report.quantized_bytes < 0.32 * table.nbytes
    assert report.error == pytest.approx(error_of(new, proto, np.arange(4)), rel=0.05)


@pytest.mark.parametrize("to", ROUGHLY)
def test_a_weight_may_be_shared_and_come_from_a_node(quantized, to):
    nodes = [
        node("Constant", "", "w", value=numpy_helper.from_array(random(32, 32) / 6)),
        node("Identity", "w", "same"),
        node("MatMul", "x w", "a"),
        node("Gemm", "a same b", "c", transB=1),
        node("MatMul", "c w", "d"),
        node("Add", "d w"),
    ]
    proto, x = model(nodes, [port("x", [32, 32])], [port("y", [32, 32])], {"b": random(32)}), random(32, 32, seed=1)
    report, new = quantized(proto, x, to)
    assert report.quantized == ["a", "c", "d"] and error_of(new, proto, x) < ROUGHLY[to]


def test_an_ir_3_model_lists_its_weights_as_inputs(quantized):
    proto, x = perceptron(random(8, 8), opset=7), random(4, 8)
    proto.ir_version = 3
    proto.graph.input.append(port("w0", [8, 8]))
    _, new = quantized(proto, x)
    assert [each.name for each in new.graph.input] == ["x0"] and error_of(new, proto, x) < ROUGHLY["int8"]


def test_layers_in_functions_are_quantised_and_those_in_subgraphs_are_named(quantized):
    def branch(name):
        return helper.make_graph([node("MatMul", "a w", name, name=name)], name, [], [port(name, [4, 32])])

    nodes = [node("Dense", "x w", "a", domain="own"), node("If", "c", then_branch=branch("t"), else_branch=branch("e"))]
    proto = model(nodes, [port("x", [4, 32]), port("c", [], np.bool_)], [port("y", [4, 32])], {"w": random(32, 32)})
    body = [node("MatMul", "p q", "r")]
    proto.functions.append(helper.make_function("own", "Dense", ["p", "q"], ["r"], body, proto.opset_import))
    proto.opset_import.append(helper.make_opsetid("own", 1))
    data = {"x": random(4, 32), "c": np.array(True)}
    report, new = quantized(proto, data, "fp8")
    assert len(report.quantized) == 1 and report.skipped == dict.fromkeys("et", "inside a subgraph of If")
    assert error_of(new, proto, *data.values()) < ROUGHLY["fp8"]


def test_external_weights_come_in_and_go_out_past_the_limit_of_one_file(tmp_path, monkeypatch):
    proto, x = perceptron(random(64, 64), random(64, 32)), random(4, 64)
    (expected,) = reference(proto, x)
    onnx.save(proto, tmp_path / "in.onnx", save_as_external_data=True, location="big.onnx.data")
    rb.quantize(tmp_path / "in.onnx", x, to="int8", out=tmp_path / "small.onnx")
    monkeypatch.setattr(destination, "MOST_BYTES_IN_ONE_FILE", 1000)
    report = rb.quantize(tmp_path / "in.onnx", x, to="int8", out=tmp_path / "out.onnx")
    for out in ("big.onnx", "big.onnx.data"):
        with pytest.raises(rb.Error, match=r"big\.onnx\.data: is also an input"):
            rb.quantize(tmp_path / "in.onnx", x, to="int8", out=tmp_path / out)
    sizes = {file.name: file.stat().st_size for file in tmp_path.iterdir()}
    assert sizes.keys() == {"in.onnx", "big.onnx.data", "small.onnx", "out.onnx", "out.onnx.data"}
    assert report.quantized_bytes == sizes["out.onnx"] + sizes["out.onnx.data"]
    for name in ("small.onnx", "out.onnx"):
        assert relative_error(reference(onnx.load(tmp_path / name), x)[0], expected) < ROUGHLY["int8"]


def with_one_fragile_layer():
    """A channel that counts for nothing takes up the range of layer2's input."""
    weights = [random(16, 16, seed=seed) / 3 for seed in range(5)]
    weights[1][:, 0] = np.abs(weights[1][:, 0]) * 100
    weights[2][0] = 0
    return perceptron(*weights), random(32, 16)


def test_the_worst_layer_is_named_and_kept_to_meet_the_limit(quantized):
    proto, x = with_one_fragile_layer()
    report, _ = quantized(proto, x)
    assert next(iter(report.layer_errors)) == "layer2" and report.error > 0.1 and "layer2" in str(report)
    report, new = quantized(proto, x, max_error=0.05)
    assert report.kept == ["layer2"] and len(nodes_of(new, "QuantizeLinear")) == 4
    assert report.error == pytest.approx(error_of(new, proto, x), rel=0.05) and report.error <= 0.05
    assert quantized(proto, x, keep=["layer[12]", "layer4"], measure=False)[0].quantized == ["layer0", "layer3"]


@pytest.mark.parametrize("limit", [0.3, 1, 3, 5, 20])
@pytest.mark.parametrize("power", [2, 1.2])
def test_the_search_finds_the_fewest_layers_in_few_builds(limit, power):
    alone, tried = np.geomspace(1, 0.01, 300), []

    def error_without(count):
        tried.append(count)
        return np.linalg.norm(alone[count:], power)

    found = accuracy.fewest_to_keep(alone, error_without, limit)
    assert len(tried) <= (3 if power == 2 else 13)
    assert found == next(count for count in range(301) if error_without(count) <= limit)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"max_error": 1e-9}, rb.Error, "cannot be met: quantising only 'layer"),
        ({"keep": ["absent"]}, rb.Error, "no layer 'absent' to keep"),
        ({"keep": ["*"]}, rb.Error, "every layer is to be kept"),
        ({"outputs": ["absent"]}, rb.Error, "no output 'absent'"),
        ({"keep": "layer0"}, TypeError, "lists of names"),
        ({"images": {"sise": 3}}, TypeError, "unknown image option 'sise'"),
        ({"to": "int3"}, ValueError, "to must be"),
        ({"max_error": float("nan")}, ValueError, "positive number"),
        ({"max_error": 1, "measure": False}, ValueError, "measure=False"),
    ],
)
def test_bad_options_leave_no_file(quantized, tmp_path, options, kind, message):
    with pytest.raises(kind, match=message):
        quantized(*with_one_fragile_layer(), **options)
    assert [file.name for file in tmp_path.iterdir()] == ["in.onnx"]


@pytest.mark.parametrize(
    ("weight", "dtype", "message"),
    [
        (random(8, 8), np.float64, "weights are float64"),
        (random(8, 8) * np.inf, np.float32, "weights are not finite"),
        (random(8, 8, 8), np.float32, "not one matrix"),
    ],
)
def test_a_model_with_nothing_to_quantise_is_refused_with_the_cause(quantized, weight, dtype, message):
    with pytest.raises(rb.Error, match=f"has nothing to quantise: .*{message}"):
        quantized(perceptron(weight, dtype=dtype), to="int4")


@pytest.mark.parametrize("to", ROUGHLY)
def test_a_quantised_model_is_refused(quantized, to):
    _, new = quantized(perceptron(random(32, 8)), random(4, 32), to, measure=False)
    with pytest.raises(rb.Error, match="quantised already"):
        quantized(new, random(4, 32))
