"""Models whose shapes or branches depend on data, subgraphs, sequences and functions. onnxruntime gives the answers."""

import json

import numpy as np
import pytest
from onnx import AttributeProto, TensorProto, helper

from onnx_models import model, node, port, random, reference, write_case

I64 = np.int64
X = random(4, 6)
X_PORT = port("x")


def graph(nodes, inputs, outputs):
    return helper.make_graph(nodes, "inner", inputs, outputs)


def branches(then_nodes, else_nodes):
    return {"then_branch": graph(then_nodes, [], [port("t")]), "else_branch": graph(else_nodes, [], [port("e")])}


def loop_body(nodes, carried, results):
    """Its inputs are i, go and `carried`. The nodes must compute `more`."""
    return graph(nodes, [port("i", [], I64), port("go", [], bool), *carried], [port("more", [], bool), *results])


def sequence_port(name):
    return helper.make_tensor_sequence_value_info(name, TensorProto.FLOAT, None)


GO_ON = node("Identity", "go", "more")

GIVEN_SHAPE = model(
    [node("Exp", "x", "a"), node("Mul", "shape one", "sizes"), node("Reshape", "a sizes", "b"), node("Neg", "b")],
    [X_PORT, port("shape", [2], I64)],
    weights={"one": [1]},
)

# The first shape is used after the cut, as are a weight and a value that is derived from one.
POSITIVE_ROWS = model(
    [
        node("Shape", "x", "width", start=1),
        node("Transpose", "w", "turned"),
        node("MatMul", "x turned", "a", name="before"),
        node("ReduceMean", "a", "score", axes=[1], keepdims=0),
        node("Greater", "score zero", "mask"),
        node("NonZero", "mask", "rows", name="find"),
        node("Gather", "a rows", "b"),
        node("Concat", "rest width", "shape", axis=0),
        node("Reshape", "b shape", "c"),
        node("MatMul", "c turned", name="after"),
    ],
    [port("x", ["rows", 6])],
    weights={"w": random(6, 6), "zero": np.float32(0), "rest": [-1]},
)

BRANCH_ON_DATA = model(
    [
        node("ReduceSum", "x", "total", keepdims=0),
        node("Greater", "total zero", "positive"),
        node("If", "positive", "a", **branches([node("Exp", "x", "t")], [node("Concat", "x x", "e", axis=0)])),
        node("Add", "a total"),
    ],
    [X_PORT],
    weights={"zero": np.float32(0)},
)

HALVING = loop_body(
    [
        node("Mul", "state share", "next", name="shrink"),
        node("ReduceMax", "next", "peak", keepdims=0),
        node("Greater", "peak one", "more"),
    ],
    [port("state")],
    [port("next"), port("peak", [])],
)
UNTIL_SMALL = model(
    [node("Loop", " yes x", "y peaks", body=HALVING)],
    [X_PORT],
    [port("y"), port("peaks")],
    {"yes": True, "share": np.float32(0.9), "one": np.float32(1)},
)

WINDOWS = loop_body(
    [
        GO_ON,
        node("Unsqueeze", "i front", "start"),
        node("Add", "start two", "end"),
        node("Slice", "x start end", "window"),
        node("Tanh", "window", "item"),
        node("SequenceInsert", "items item", "longer"),
    ],
    [sequence_port("items")],
    [sequence_port("longer")],
)


def collected(inputs, **weights):
    nodes = [
        node("SequenceEmpty", "", "none"),
        node("Loop", "count yes none", "all", body=WINDOWS),
        node("ConcatFromSequence", "all", axis=0),
    ]
    return model(nodes, inputs, weights={"yes": True, "front": [0], "two": [2]} | weights)


RUNNING_SUM = graph(
    [node("Add", "sum row", "next"), node("Tanh", "next", "out")],
    [port("sum", [3]), port("row", [3])],
    [port("next", [3]), port("out", [3])],
)
BACKWARD = {
    "scan_input_directions": [1],
    "scan_output_directions": [1],
    "scan_input_axes": [1],
    "scan_output_axes": [-1],
}
SCAN = model(
    [node("Scan", "start x", "y trail", body=RUNNING_SUM, num_scan_inputs=1, **BACKWARD)],
    [X_PORT],
    [port("y"), port("trail")],
    {"start": random(3)},
)

DETECTIONS = model(
    [
        node("Sigmoid", "logits", "scores"),
        node("NonMaxSuppression", "x scores most overlap least", "chosen", name="suppress"),
        node("Gather", "chosen last", "positions", axis=1),
        node("Gather", "x positions", axis=1),
    ],
    [X_PORT, port("logits")],
    [port("y"), port("chosen", None, I64)],
    {"most": [7], "overlap": np.float32([0.2]), "least": np.float32([0.4]), "last": 2},
)


def referring(proto, name, reference_name, kind=AttributeProto.FLOAT):
    proto.attribute.append(AttributeProto(name=name, type=kind, ref_attr_name=reference_name))
    return proto


def with_functions(proto, *functions):
    proto.opset_import.append(helper.make_opsetid("local", 1))
    proto.functions.extend(functions)
    return proto


def function(name, inputs, outputs, nodes, **options):
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("local", 1)]
    return helper.make_function("local", name, inputs.split(), outputs.split(), nodes, opsets, **options)


LEAK = function(
    "Leak",
    "x",
    "y",
    [referring(node("LeakyRelu", "x"), "alpha", "slope")],
    attribute_protos=[helper.make_attribute("slope", 0.5)],
)
LEAK_AND_CLIP = function(
    "LeakAndClip",
    "x low",
    "y a",
    [referring(node("Leak", "x", "a", domain="local"), "slope", "by"), node("Clip", "a low")],
    attributes=["by"],
)
CALLS = [
    node("LeakAndClip", "x", "a unused", domain="local", by=0.25),
    node("LeakAndClip", "a floor", "b c", domain="local", by=3.0),
    node("Leak", "x", "d", domain="local"),
    node("Sum", "b c d"),
]

# Each model with the arguments of several calls of one compiled function.
CASES = {
    "shape_as_an_input": (GIVEN_SHAPE, [[X, np.array(shape)] for shape in ([3, 8], [-1, 2], [3, 8])]),
    "slice_that_keeps_moving": (
        model([node("Slice", "x start end")], [X_PORT, port("start", [1], I64)], weights={"end": [99]}),
        [[random(40), np.array([start])] for start in range(40)],
    ),
    "rows_that_data_picks": (POSITIVE_ROWS, [[X], [-X], [0 * X], [random(9, 6)], [X]]),
    "range_up_to_a_count": (
        model(
            [node("ReduceSum", "x", "count", keepdims=0), node("Range", "zero count one")],
            [port("x", None, I64)],
            [port("y", None, I64)],
            {"zero": 0, "one": 1},
        ),
        [[np.array(mask)] for mask in ([1, 1, 0], [0, 0, 0], [1, 1, 1])],
    ),
    "non_zero_in_three_axes": (
        model([node("Relu", "x", "a"), node("NonZero", "a")], [X_PORT], [port("y", None, I64)]),
        [[random(2, 3, 4)], [-np.ones((2, 3, 4), np.float32)], [random(2, 0, 4)]],
    ),
    "compress": (
        model([node("Compress", "x keep", axis=1)], [X_PORT, port("keep", None, bool)]),
        [[X, random(5, seed=seed) > 0] for seed in range(3)],
    ),
    "unique": (
        model(
            [node("Round", "x", "a"), node("Unique", "a", "y first inverse count", sorted=0)],
            [X_PORT],
            [port("y"), *(port(name, None, I64) for name in ["first", "inverse", "count"])],
        ),
        [[X * 3 + 20], [X + 20]],
    ),
    "detections": (DETECTIONS, [[random(2, 50, 4), random(2, 3, 50) + shift] for shift in (0, -2, -99)]),
    "branch_on_data": (BRANCH_ON_DATA, [[X], [-X], [X]]),
    "loop_until_small": (UNTIL_SMALL, [[X], [X * 1e6]]),
    "loop_with_a_given_count": (
        collected([X_PORT, port("count", [], I64)]),
        [[random(50, 3), np.array(count)] for count in (1, 45, 3)],
    ),
    "loop_with_a_fixed_count": (collected([X_PORT], count=3), [[X]]),
    "short_and_long_scans": (SCAN, [[random(3, 5)], [random(3, 1500) / 30]]),
    "sequence_across_a_cut": (
        model(
            [
                node("SplitToSequence", "x", "rows", keepdims=0),
                node("SequenceErase", "rows", "fewer"),
                node("ArgMax", "scores", "best", keepdims=0),
                node("SequenceAt", "fewer best", "row"),
                node("Exp", "row"),
            ],
            [X_PORT, port("scores")],
        ),
        [[X, np.float32(scores)] for scores in ([0, 1, 0], [0, 0, 1])],
    ),
    "optional": (
        model(
            [
                node("Optional", "x", "maybe"),
                node("OptionalHasElement", "maybe", "there"),
                node("If", "there", **branches([node("OptionalGetElement", "maybe", "t")], [node("Neg", "x", "e")])),
            ],
            [X_PORT],
        ),
        [[X]],
    ),
    "functions": (
        with_functions(model(CALLS, [X_PORT], weights={"floor": np.float32(-0.3)}), LEAK, LEAK_AND_CLIP),
        [[X]],
    ),
}


@pytest.fixture(scope="module")
def verdicts(rabbet, tmp_path_factory):
    root = tmp_path_factory.mktemp("programs")
    for name, (proto, calls) in CASES.items():
        for index, arguments in enumerate(calls):
            write_case(root / name, proto, arguments, reference(proto, *arguments), index)
    return rabbet.verdicts([root / name for name in CASES])


@pytest.mark.parametrize("name", CASES)
def test_matches_onnxruntime(verdicts, name):
    assert verdicts[name].startswith("PASS"), verdicts[name]


@pytest.fixture
def steps_of(rabbet, save):
    def explain(proto, *arguments):
        files = [save(f"{index}.npy", value) for index, value in enumerate(arguments)]
        return json.loads(rabbet.succeeds("explain", save("model.onnx", proto), *files, "--json"))["steps"]

    return explain


def host_steps(steps):
    return [(step["operations"], step["labels"]) for step in steps if step["winner"]["provider"] == "host"]


def test_explain_covers_every_segment(steps_of):
    steps = steps_of(POSITIVE_ROWS, X)
    assert host_steps(steps) == [(["NonZero"], ["find"])]
    labels = [label for step in steps for label in step["labels"]]
    assert labels.index("before") < labels.index("find") < labels.index("after")


def test_explain_shows_work_on_the_host(steps_of):
    assert host_steps(steps_of(DETECTIONS, random(1, 5, 4), random(1, 1, 5))) == [(["NonMaxSuppression"], ["suppress"])]


def test_a_given_shape_joins_the_key_and_cuts_nothing(steps_of):
    read, fused = steps_of(GIVEN_SHAPE, X, np.array([3, 8]))
    assert host_steps([read]) == [(["read"], ["shape"])]
    assert fused["operations"] == ["exp", "negative"]


def test_a_long_loop_reuses_its_bodys_plan(steps_of):
    assert sum("shrink" in step["labels"] for step in steps_of(UNTIL_SMALL, X * 1e6)) == 1


def test_a_fixed_loop_unrolls(steps_of):
    assert not host_steps(steps_of(collected([X_PORT], count=3), X))


def test_prediction_names_the_node_that_needs_data(rabbet, save):
    message = rabbet.refuses("explain", save("model.onnx", POSITIVE_ROWS), "--target", "cpu")
    assert "runs in segments" in message and "node 'find' (NonZero)" in message


def test_a_function_that_calls_itself_is_refused(rabbet, save):
    call = node("Again", "x", domain="local")
    proto = with_functions(model([call], [X_PORT]), function("Again", "x", "y", [call]))
    assert "the function 'Again' calls itself" in rabbet.refuses("run", save("model.onnx", proto), save("x.npy", X))


def test_an_error_between_segments_names_its_node(rabbet, save):
    files = [save("model.onnx", GIVEN_SHAPE), save("x.npy", X), save("shape.npy", np.array([5, 5]))]
    assert "node 'b' (Reshape): reshape" in rabbet.refuses("run", *files)


def test_a_graph_given_to_a_function_cannot_read_around_the_call(rabbet, save):
    branch = graph([node("Identity", "t", "u")], [], [port("u")])
    choice = referring(node("If", "c"), "then_branch", "body", AttributeProto.GRAPH)
    choice = referring(choice, "else_branch", "body", AttributeProto.GRAPH)
    choose = function("Choose", "x c", "y", [node("Neg", "x", "t"), choice], attributes=["body"])
    nodes = [node("Relu", "x", "t"), node("Choose", "x c", domain="local", body=branch)]
    proto = with_functions(model(nodes, [X_PORT], weights={"c": True}), choose)
    assert "reads values around the call" in rabbet.refuses("run", save("model.onnx", proto), save("x.npy", X))


@pytest.mark.parametrize(("trips", "start", "expected"), [("most", 0, 8), ("most", -2000, -976), ("", 0, 8)])
def test_a_loop_without_a_condition_of_its_own_stops_at_its_bodys(save, outputs_of, trips, start, expected):
    """As onnxscript writes `for ... break`."""
    steps = [node("Add", "n one", "next"), node("Less", "next eight", "again")]
    inputs = [port("turn", [], np.int64), port("running", [], bool), port("n", [])]
    body = helper.make_graph(steps, "body", inputs, [port("again", [], bool), port("next", [])])
    weights = {"most": np.int64(1024), "one": np.float32(1), "eight": np.float32(8)}
    proto = model([node("Loop", f"{trips}  x", body=body)], [port("x", [])], weights=weights)
    assert outputs_of(save("m.onnx", proto), save("x.npy", np.array(start, "f")))[0] == expected
