"""Files that are past a limit, or claim more than they hold, cost neither time nor memory. Each limit can be raised."""

import io
import resource
import struct
import zlib

import numpy as np
import pytest
from onnx import TensorProto, helper
from PIL import Image

from onnx_models import identity, model, node, port, random

I64 = np.int64
HUGE = 1 << 40
ONE = np.float32(1)


@pytest.fixture
def refusal(rabbet):
    """The message of a run under a cap of 1 GB. Its second is processor time, which a busy machine leaves alone."""

    def spent():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9))

    def run(*arguments):
        before = spent()
        message = rabbet.refuses("run", *arguments, "--device", "cpu", preexec_fn=cap, env={"OMP_NUM_THREADS": "1"})
        assert spent() - before < 1
        return message

    return run


def names_limit(message, field):
    return message.endswith(f"the limit ({field}); raise it in ReadLimits, or with --{field.replace('_', '-')}\n")


def npy(shape):
    file = io.BytesIO()
    np.lib.format.write_array_header_2_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
    return file.getvalue() + bytes(8)


def picture(kind, width, height, **options):
    """Eight by eight pixels, under a header that states another size."""
    file = io.BytesIO()
    Image.new("RGB", (8, 8), "red").save(file, kind, **options)
    data = bytearray(file.getvalue())
    if kind == "PNG":
        struct.pack_into(">II", data, 16, width, height)
        struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))
    else:
        struct.pack_into(">HH", data, data.index(b"\xff\xc2" if options else b"\xff\xc0") + 5, height, width)
    return bytes(data)


def weight(dims, **fields):
    return TensorProto(name="w", data_type=TensorProto.FLOAT, dims=dims, **fields)


def holding(tensor):
    return model([node("Identity", "w")], [], weights={"w": tensor})


def beside(dims):
    """Its data is the start of the model's own file."""
    tensor = weight(dims, data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="model.onnx")
    return holding(tensor)


def sparse(as_initializer):
    indices = helper.make_tensor("i", TensorProto.INT64, [1], [0])
    tensor = helper.make_sparse_tensor(weight([1], float_data=[1]), indices, [1 << 30])
    proto = model([node("Identity", "w") if as_initializer else node("Constant", "", sparse_value=tensor)], [])
    if as_initializer:
        proto.graph.sparse_initializer.append(tensor)
    return proto


def computed(op, inputs, **weights):
    return model([node(op, inputs)], [], weights=weights)


def calling(depth, calls):
    """Each function calls the next one this often, and the last adds one."""
    proto = model([node("f0", "x", domain="own")], [], weights={"x": ONE})
    for level in range(depth):
        names = ["x", *[f"v{index}" for index in range(1, calls)], "y"]
        nodes = [node(f"f{level + 1}", names[index], names[index + 1], domain="own") for index in range(calls)]
        if level == depth - 1:
            nodes = [node("Constant", "", "one", value_float=1.0), node("Add", "x one")]
        proto.functions.append(helper.make_function("own", f"f{level}", ["x"], ["y"], nodes, proto.opset_import))
    return proto


def branching(depth):
    nodes = [node("Identity", "x", "v0")]
    for level in range(depth):
        inner = helper.make_graph(nodes, "then", [], [port(f"v{level}")])
        other = helper.make_graph([node("Neg", "x", "e")], "else", [], [port("e")])
        nodes = [node("If", "yes", f"v{level + 1}", then_branch=inner, else_branch=other)]
    return model(nodes, [], [port(f"v{depth}")], {"x": ONE, "yes": True})


def counter(depth, source, result, condition):
    """Loops within each other, of `trips` turns each, around an addition of one."""
    state, following = f"state{depth}", f"next{depth}"
    inner = counter(depth - 1, state, following, condition) if depth > 1 else node("Add", f"{state} one", following)
    go, more = f"go{depth}", f"more{depth}"
    deciding = node("Less", f"{following} stop", more) if condition else node("Identity", go, more)
    inputs = [port(f"i{depth}", [], I64), port(go, [], bool), port(state, [])]
    body = helper.make_graph([inner, deciding], "body", inputs, [port(more, [], bool), port(following, [])])
    return node("Loop", f"trips yes {source}", result, body=body)


def counting(trips, depth=1, stop=None, loops=1):
    """Counts its innermost turns. Given `stop`, that number ends it too."""
    names = ["zero", *[f"v{index}" for index in range(1, loops)], "y"]
    nodes = [counter(depth, names[index], names[index + 1], stop is not None) for index in range(loops)]
    weights = {"trips": I64(trips), "yes": True, "zero": 0 * ONE, "one": ONE, "stop": np.float32(stop or 0)}
    return model(nodes, [], weights=weights)


def along_ones(length, last, **weights):
    """`last` reads `ones`, which is f32[length,1,1]."""
    return model([node("Expand", "one n", "ones"), *last], [], weights={"one": ONE, "n": [length, 1, 1]} | weights)


def scanning(length):
    body = helper.make_graph([node("Add", "sum item", "next")], "body", [port("sum"), port("item")], [port("next")])
    return along_ones(length, [node("Scan", "zero ones", body=body, num_scan_inputs=1)], zero=np.float32([[0]]))


def recurring(length):
    return along_ones(length, [node("RNN", "ones w w", hidden_size=1)], w=np.ones((1, 1, 1), np.float32))


def splitting(length):
    return along_ones(length, [node("SplitToSequence", "ones", "s"), node("ConcatFromSequence", "s", axis=0)])


def many_nodes(count):
    """Protocol buffers let a list be written as its items, end to end."""
    proto = identity([1])
    nodes = type(proto.graph)(node=[node("Relu", "x", "a")]).SerializeToString() * count
    graph = nodes + proto.graph.SerializeToString()
    length = bytes(len(graph) >> shift & 0x7F | 0x80 for shift in (0, 7, 14, 21)) + b"\0"
    proto.ClearField("graph")
    return proto.SerializeToString() + b"\x3a" + length + graph


MODELS_PAST_A_LIMIT = {
    "initializer": (lambda: holding(weight([HUGE])), "max_tensor_bytes"),
    "external": (lambda: beside([HUGE]), "max_tensor_bytes"),
    "ConstantOfShape": (lambda: computed("ConstantOfShape", "n", n=[HUGE]), "max_tensor_bytes"),
    "Expand": (lambda: computed("Expand", "x n", x=ONE, n=[HUGE]), "max_tensor_bytes"),
    "Tile": (lambda: computed("Tile", "x n", x=random(2), n=[HUGE]), "max_tensor_bytes"),
    "Range": (lambda: computed("Range", "a b a", a=ONE, b=np.float32(HUGE)), "max_tensor_bytes"),
    "Pad": (lambda: computed("Pad", "x n", x=random(2), n=[0, HUGE]), "max_tensor_bytes"),
    "OneHot": (lambda: computed("OneHot", "i n v", i=[0], n=I64(HUGE), v=random(2)), "max_tensor_bytes"),
    "weight's rank": (lambda: holding(weight([1] * 13, float_data=[1])), "max_rank"),
    "input's rank": (lambda: identity([1] * 13), "max_rank"),
    "value's rank": (lambda: computed("Reshape", "x n", x=ONE, n=[1] * 13), "max_rank"),
    "nodes": (lambda: many_nodes(1_000_000), "max_nodes"),
    "calls": (lambda: calling(30, 2), "max_nodes"),
    "RNN": (lambda: recurring(1 << 30), "max_nodes"),
    "SplitToSequence": (lambda: splitting(1 << 30), "max_nodes"),
    "functions": (lambda: calling(33, 1), "max_nesting"),
    "Loop": (lambda: counting(200_001), "max_loop_trips"),
    "endless Loop": (lambda: counting(2**63 - 1), "max_loop_trips"),
    "nested loops": (lambda: counting(500, depth=3), "max_loop_trips"),
    "Scan": (lambda: scanning(200_001), "max_loop_trips"),
}


@pytest.mark.parametrize(("make", "field"), MODELS_PAST_A_LIMIT.values(), ids=MODELS_PAST_A_LIMIT)
def test_a_model_past_a_limit(refusal, save, make, field):
    message = refusal(save("model.onnx", make()))
    assert names_limit(message, field), message


@pytest.mark.parametrize(
    ("proto", "cause"),
    [
        (holding(weight([1 << 30], raw_data=bytes(8))), "needs 4294967296 bytes, but it holds 8"),
        (holding(weight([1 << 30], float_data=[1])), "needs 4294967296 bytes, but it holds 4"),
        (beside([1 << 30]), "is cut short: f32[1073741824] needs 4294967296 bytes"),
        (sparse(as_initializer=True), "sparse initializers are not supported"),
        (sparse(as_initializer=False), "'sparse_value' is not supported"),
        (computed("ConstantOfShape", "n", n=[1 << 30]), "out of memory"),
        (computed("Resize", "x   n", x=random(2), n=[HUGE]), "cannot be resized"),
        (computed("Reshape", "x n", x=ONE, n=[1] * 33), "more than 32 axes"),
    ],
    ids=["raw", "listed", "external", "sparse", "sparse constant", "within the limit", "Resize", "33 axes"],
)
def test_a_model_that_claims_too_much(refusal, save, proto, cause):
    assert cause in refusal(save("model.onnx", proto), "--max-rank", 99)


FILES = {
    "large.npy": (npy((HUGE,)), "(max_tensor_bytes)"),
    "deep.npy": (npy((1,) * 100_000), "(max_rank)"),
    "short.npy": (npy((1 << 30,)), "is cut short"),
    "header.npy": (b"\x93NUMPY\2\0\xff\xff\xff\xff{", "is cut short"),
    "short.pb": (weight([1 << 30], raw_data=bytes(8)).SerializeToString(), "but it holds 8"),
    "large.png": (picture("PNG", 16385, 16384), "(max_image_pixels)"),
    "wide.png": (picture("PNG", 2**31 - 1, 1), "(max_image_pixels)"),
    "short.png": (picture("PNG", 16384, 16384), "is cut short"),
    "large.jpg": (picture("JPEG", 16385, 16384), "(max_image_pixels)"),
    "short.jpg": (picture("JPEG", 16384, 16384), "is cut short"),
    "progressive.jpg": (picture("JPEG", 16384, 16384, progressive=True), "is cut short"),
}


@pytest.mark.parametrize("name", FILES)
def test_an_input_that_claims_too_much(refusal, save, name):
    contents, cause = FILES[name]
    assert cause in refusal(save("model.onnx", identity()), save(name, contents))


@pytest.mark.parametrize(
    ("proto", "field", "needed", "result"),
    [
        (holding(np.full(256, ONE)), "max_tensor_bytes", 1024, 1),
        (computed("ConstantOfShape", "n", n=[256]), "max_tensor_bytes", 1024, 0),
        (holding(np.full([1] * 13, ONE)), "max_rank", 13, 1),
        (computed("Reshape", "x n", x=ONE, n=[1] * 32), "max_rank", 32, 1),
        (calling(4, 2), "max_nodes", 31, 9),
        (calling(33, 1), "max_nesting", 33, 2),
        (branching(5), "max_nesting", 5, 1),
        (counting(10), "max_loop_trips", 10, 10),
        (counting(10, loops=2), "max_loop_trips", 20, 20),
        (counting(3000), "max_loop_trips", 3000, 3000),
        (counting(2**63 - 1, stop=3000), "max_loop_trips", 3000, 3000),
        (counting(60, depth=2), "max_loop_trips", 3660, 3600),
        (scanning(10), "max_loop_trips", 10, 10),
        (scanning(3000), "max_loop_trips", 3000, 3000),
    ],
    ids=lambda value: value if isinstance(value, str | int) else "",
)
def test_a_limit_is_exact_and_can_be_raised(rabbet, save, outputs_of, proto, field, needed, result):
    path, flag = save("model.onnx", proto), "--" + field.replace("_", "-")
    assert names_limit(rabbet.refuses("run", path, flag, needed - 1), field)
    assert set(outputs_of(path, flag, needed)[0].flat) == {result}


def test_limits_on_inputs_can_be_raised(rabbet, save, outputs_of):
    same, x = save("same.onnx", identity()), random(2, *[1] * 11, 3)
    assert names_limit(rabbet.refuses("run", same, save("x.npy", x)), "max_rank")
    np.testing.assert_array_equal(outputs_of(same, save("x.npy", x), "--max-rank", 13)[0], x, strict=True)
    pixels = save("pixels.onnx", identity([1, 8, 8, 3], np.uint8))
    for image in (save("a.png", picture("PNG", 8, 8)), save("a.jpg", picture("JPEG", 8, 8))):
        assert names_limit(rabbet.refuses("run", pixels, image, "--max-image-pixels", 63), "max_image_pixels")
        np.testing.assert_allclose(outputs_of(pixels, image, "--max-image-pixels", 64)[0][0, 4, 4], [255, 0, 0], atol=2)


def test_a_loop_whose_condition_never_fails_ends(refusal, save):
    path = save("model.onnx", counting(2**63 - 1, stop=np.inf))
    assert names_limit(refusal(path), "max_loop_trips")


def test_each_call_has_the_whole_limit(save, outputs_of):
    proto = counting(2**63 - 1, stop=1)
    del proto.graph.initializer[-1]
    proto.graph.input.append(port("stop", []))
    stop = save("stop.npy", np.array(40, np.float32))
    assert outputs_of(save("model.onnx", proto), stop, stop, "--max-loop-trips", 40)[0].tolist() == [40, 40]


def test_tensors_of_32_axes(save, outputs_of):
    """Fourteen axes are longer than 1, and reversing them keeps any two from merging."""
    shape = [2, 1] * 13 + [1] * 5 + [3]
    x, ids = random(*shape), np.array([1, 0, 1])
    nodes = [
        node("Transpose", "x", "turned"),
        node("Mul", "turned some", "product"),
        node("ReduceMax", "product", "peak", axes=list(range(1, 32, 4))),
        node("Softmax", "turned", "soft", axis=0),
        node("Concat", "turned product", "joined", axis=30),
        node("Gather", "turned ids", "taken", axis=29),
        node("CumSum", "turned last", "sums"),
        node("Pad", "turned pads", "padded"),
        node("MatMul", "turned matrix", "mixed"),
    ]
    some = random(*[size if axis % 4 == 3 else 1 for axis, size in enumerate(shape[::-1])])
    weights = {"some": some, "ids": ids, "last": I64(31), "pads": [0] * 63 + [1], "matrix": random(2, 3)}
    proto = model(nodes, [port("x", shape)], [port(each.output[0]) for each in nodes], weights)
    turned = x.T
    expected = [
        turned,
        turned * some,
        (turned * some).max(tuple(range(1, 32, 4)), keepdims=True),
        np.exp(turned) / np.exp(turned).sum(0),
        np.concatenate([turned, turned * some], 30),
        turned.take(ids, 29),
        turned.cumsum(31),
        np.pad(turned, [(0, 0)] * 31 + [(0, 1)]),
        turned @ weights["matrix"],
    ]
    for got, wanted in zip(
        outputs_of(save("m.onnx", proto), save("x.npy", x), "--max-rank", 32), expected, strict=True
    ):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-6, strict=True)
