"""Functions and models whose shapes change from call to call. RABBET_TEST_DEVICE chooses the device."""

import os

import numpy as np
import pytest

import rabbet as rb
from onnx_models import model, node, port, random, reference, relative_error

DEVICE = os.environ.get("RABBET_TEST_DEVICE", "cpu")


def compiled(body):
    return rb.compile(body, device=DEVICE, tune="off")


def capacities(function, *arguments):
    return [axis.capacity for axis in function.explain(*arguments).free_axes if not axis.pinned_by]


def integers(name, value):
    return node("Constant", "", name, value_ints=[value])


@pytest.mark.parametrize(("op", "number"), [("Sub", 37), ("Mod", 7)])
def test_a_model_that_is_special_at_some_lengths_stays_right(save, op, number):
    """It drops its first row where the length less 37, or modulo 7, is 0."""
    nodes = [integers("number", number), integers("zero", 0), node("Shape", "x", "length", end=1)]
    nodes += [node(op, "length number", "rest"), node("Equal", "rest zero", "is_special")]
    nodes += [node("Cast", "is_special", "start", to=7), node("Slice", "x start length zero", "rows")]
    proto = model([*nodes, node("Softmax", "rows", axis=0)], [port("x", ["length", 3])])
    loaded = rb.load(save("model.onnx", proto), device=DEVICE, tune="off")
    for length in range(30, 50):
        x = random(length, 3)
        assert relative_error(np.asarray(loaded(x).to("cpu")), reference(proto, x)[0]) < 1e-6
    assert capacities(loaded, random(45, 3)) == [48]


def test_an_empty_axis_beside_a_free_one():
    total = compiled(lambda x: rb.sum(rb.layer_norm(x), 0) + 1)
    for shape in [(2, 9), (18, 14)]:
        total(random(*shape))
    assert [total(random(0, width)).tolist() for width in (19, 20)] == [[1] * 19, [1] * 20]


def add_in_place(a, b):
    total = a * 1
    total += b
    return total


@pytest.mark.parametrize("attempt", [rb.add, add_in_place, lambda a, b: rb.rms_norm(a, scale=b, epsilon=0) * 2])
def test_a_shape_error_that_the_body_catches_holds_for_those_sizes_alone(attempt):
    def body(a, b):
        try:
            return attempt(a, b)
        except rb.Error:
            return a + 100

    either = compiled(body)
    sizes = [(9, 10), (10, 11), (11, 13), (12, 12), (11, 12)]
    assert [either(rb.ones(a), rb.ones(b)).tolist()[0] for a, b in sizes] == [101, 101, 101, 2, 101]


def test_a_slice_of_a_whole_axis_can_be_written():
    def body(x):
        y = x * 2
        y[:12] += 1
        y[-40:, :3] *= 3
        return y

    written = compiled(body)
    for length in (9, 10, 11, 12):
        assert written(rb.ones((length, 3))).tolist() == [[9] * 3] * length


def test_only_attention_gets_a_cache_with_much_room_to_spare():
    filters = rb.ones((2, 1, 3), device=DEVICE)

    def body(history, new):
        frames = rb.concat([history, new], 0)
        return frames, rb.softmax(rb.conv(frames, filters))

    grow = compiled(body)
    for length in (9, 10, 11):
        grow(random(length, 1, 8), random(1, 1, 8))
    assert capacities(grow, random(11, 1, 8), random(1, 1, 8)) == [12]


def test_the_cpu_plans_large_convolutions_exactly():
    filters = rb.ones((32, 32, 3, 3))
    layer = rb.compile(lambda x: rb.conv(x, filters), device="cpu", tune="off")
    for size in (9, 10):
        layer(random(1, 32, size, size))
    assert [capacities(layer, random(1, 32, size, size)) for size in (11, 99)] == [[12], []]


def follows(proto, save, shapes, *others):
    """Checks each shape against onnxruntime, and gives the last one's explanation."""
    loaded = rb.load(save("model.onnx", proto), device=DEVICE, tune="off")
    for shape in shapes:
        x = random(*shape)
        assert relative_error(np.asarray(loaded(x, *others).to("cpu")), reference(proto, x, *others)[0]) < 1e-6
    plan = loaded.explain(x, *others)
    assert [axis.pinned_by for axis in plan.free_axes if "reads" in axis.pinned_by] == []
    return [axis.capacity for axis in plan.free_axes if not axis.pinned_by]


def test_relative_positions_are_skewed_at_any_length(save):
    """As in Transformer-XL and VITS: a pad by the length, and a reshape that moves each row on by one."""
    nodes = [integers("zero", 0), integers("one", 1), integers("rest", -1), node("Shape", "x", "n", end=1)]
    nodes += [node("Reshape", "x rest", "flat"), node("Concat", "zero n", "pads", axis=0)]
    nodes += [node("Pad", "flat pads", "longer"), node("Add", "n one", "more")]
    nodes += [node("Concat", "n more", "shape", axis=0), node("Reshape", "longer shape", "skewed")]
    proto = model([*nodes, node("Softmax", "skewed")], [port("x", ["n", "n"])])
    assert follows(proto, save, [(n, n) for n in (5, 9, 19, 17, 18)]) == [20]


@pytest.mark.parametrize(
    "attributes",
    [{}, {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}],
)
@pytest.mark.parametrize("by_sizes", [False, True])
def test_a_nearest_resize_by_a_whole_factor_keeps_its_axes_free(save, attributes, by_sizes):
    nodes = [node("Shape", "x", "shape"), node("Mul", "shape factors", "sizes")]
    nodes += [node("Resize", "x   sizes" if by_sizes else "x  scales", "large", **attributes), node("Softmax", "large")]
    weights = {"factors": np.int64([1, 1, 2, 3]), "scales": np.float32([1, 1, 2, 3])}
    proto = model(nodes, [port("x", [1, 2, "height", "width"])], weights=weights)
    assert follows(proto, save, [(1, 2, 4, 5), (1, 2, 9, 11), (1, 2, 19, 13), (1, 2, 17, 14)]) == [20, 14]


def test_a_size_stays_free_from_one_segment_to_the_next(save):
    """It doubles the positive elements through their indices, and then needs the shape from before the cut."""
    nodes = [node("Shape", "x", "shape"), node("Greater", "x zero", "chosen"), node("NonZero", "chosen", "found")]
    nodes += [node("Transpose", "found", "at"), node("GatherND", "x at", "old"), node("Add", "old old", "new")]
    nodes += [node("ScatterND", "x at new", "all"), node("Expand", "half shape", "halves"), node("Mul", "all halves")]
    proto = model(nodes, [port("x", [2, "length"])], weights={"zero": np.float32(0), "half": np.float32(0.5)})
    assert follows(proto, save, [(2, length) for length in (30, 41, 52, 70, 67, 73)]).count(80) >= 2


def test_a_size_that_is_spelled_in_two_ways_may_divide(save):
    """The convolution gives (n - 10) / 5 + 1, and the model says n / 5 - 1."""
    nodes = [integers(name, value) for name, value in {"one": 1, "five": 5, "rest": -1}.items()]
    nodes += [node("Conv", "x w", "frames", strides=[5]), node("Transpose", "frames", "rows", perm=[0, 2, 1])]
    nodes += [node("Shape", "x", "n", start=2), node("Div", "n five", "fifth"), node("Sub", "fifth one", "count")]
    nodes += [node("Concat", "count rest", "shape", axis=0), node("Reshape", "rows shape")]
    proto = model(nodes, [port("x", [1, 1, "n"])], weights={"w": random(4, 1, 10)})
    assert follows(proto, save, [(1, 1, n) for n in (40, 90, 150, 141)]) == [160]
