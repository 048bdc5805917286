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
