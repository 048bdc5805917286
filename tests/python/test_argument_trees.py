"""A compiled function's nested arguments and results, and its writes to them."""

import dataclasses
import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import rabbet as rb
from gradient_cases import DEVICE
from onnx_models import random
from test_gradient_functions import floats, listed

compiled = functools.partial(rb.compile, tune="off")


@dataclasses.dataclass
class State:
    values: object
    count: int = 0


def test_trees_go_in_and_come_out():
    traces = []

    @compiled
    def function(tree):
        traces.append(tree["b"][1].count)
        return {"sum": tree["a"] + tree["b"][0], "rest": [(tree["b"][1].values * traces[-1],), None]}

    for first, count in ((1, 2), (5, 2), (5, 3)):
        result = function({"a": floats(first), "b": (floats(10), State(floats(100), count))})
        assert listed(result) == {"sum": [first + 10], "rest": [([100 * count],), None]}
    assert traces == [2, 3]


def test_arrays_are_named_and_matched_by_their_places():
    one, two = np.array(1), np.array(2)
    tree = {"a.b": one, "a": {"b": two}, "c": [None, State(one)]}
    assert [name for name, _ in rb.named_arrays(tree, "top")] == ["top.a.b", "top.a.b", "top.c.1.values"]
    other = {"c": [3, State(two)], "a": {"b": np.array(20)}, "a.b": np.array(10)}
    assert rb.map_arrays(np.add, tree, other) == {"a.b": 11, "a": {"b": 22}, "c": [None, State(3)]}
    with pytest.raises(ValueError, match=r"only one of them has an array at 'c\.1\.values'"):
        rb.map_arrays(np.add, tree, other | {"c": []})


def replaces(state):
    state.values["w"] = state.values["w"] + 1


def adds(state):
    state.values["new"] = state.values["w"] + 1


def counts(state):
    state.count += 1


@pytest.mark.parametrize(("body", "place"), [(replaces, "0.values.w"), (adds, "0.values.new"), (counts, "0.count")])
def test_a_change_that_the_caller_would_not_see_is_refused(body, place):
    def loss(state):
        body(state)
        return rb.sum(state.values["w"])

    for function in (compiled(body), rb.grad(loss)):
        with pytest.raises(rb.Error, match=f"set argument {place}, which its caller would not see"):
            function(State({"w": floats(1)}))


def test_a_changed_tree_may_be_returned():
    def step(params):
        params["w"] = params["w"] + 1
        params["b"] -= 1
        return params

    params = {"w": floats(1), "b": floats(5)}
    assert listed([compiled(step)(params), params]) == [{"w": [2], "b": [4]}, {"w": [1], "b": [4]}]


def swap(a, b):
    old = rb.clone(a)
    a[...] = b
    b[...] = old


def transposes(a, b):
    a[...] = a.T
    b[...] = rb.flip(b, 1) + a


def multiplies(a, b):
    a[...] = a @ a
    b -= b @ a


def reads_the_old_value_late(a, b):
    old = rb.clone(a)
    a += 1
    b[...] = rb.cumsum(rb.cumsum(b)) + old
    return old, a


def centres(a, b):
    a -= rb.mean(a, 0)
    b[...] = rb.clone(b[0])


def descends(a, b):
    da, db = rb.grad(lambda a, b: rb.sum(rb.tanh(a @ b @ a.T)), (0, 1))(a, b)
    a -= da / 8
    b -= db / 8


LAYOUTS = {
    "dense": lambda x: (x[0], x[1]),
    "transposed": lambda x: (x[0].T, rb.flip(x[1], 0)),
    "stepped": lambda x: (x[0, :3, 1::2], x[1, 1::2, :3]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("body", [swap, transposes, multiplies, reads_the_old_value_late, centres, descends])
def test_writes_are_those_of_the_eager_function(body, layout):
    ours, eager = (rb.tensor(random(2, 6, 6) / 3, device=DEVICE) for _ in range(2))
    function = compiled(body)
    for _ in range(3):
        results = function(*LAYOUTS[layout](ours)), body(*LAYOUTS[layout](eager))
        for got, want in zip(*(listed(found or ()) for found in results), strict=True):
            assert_allclose(got, want, 1e-4, 1e-5)
        assert_allclose(ours.tolist(), eager.tolist(), 1e-4, 1e-5)


def accumulate(total, x):
    total += rb.flip(x, 0)


def test_an_argument_that_is_read_first_may_overlap_a_written_one():
    x = floats(1, 2, 4, 8)
    compiled(accumulate)(x[1:], x[:3])
    assert x.tolist() == [1, 6, 6, 9]
    rb.grad(lambda w, total, x: accumulate(total, x) or w)(floats(0), x, x)
    assert x.tolist() == [10, 12, 12, 10]


def test_writes_that_could_not_be_kept_apart_are_refused():
    x = floats(1, 2, 3)
    for arguments, cause in (
        ((x, x), "shares memory"),
        ((x[:2], x[1:]), "shares memory"),
        ((rb.broadcast_to(x[0], 3), floats(4, 5, 6)), "share memory"),
    ):
        with pytest.raises(rb.Error, match=cause):
            compiled(swap)(*arguments)
    with pytest.raises(rb.Error, match="overlaps one that the function writes to"):
        compiled(accumulate).bind([x, x], [])
    assert x.tolist() == [1, 2, 3]


def test_numpy_arrays_are_written_wherever_the_function_runs():
    a, b = np.float32([1, 2]), np.float32([3, 4])
    function = compiled(swap, device=DEVICE)
    function(a, b)
    assert listed([a, b]) == [[3, 4], [1, 2]]
    b.flags.writeable = False
    with pytest.raises(rb.Error, match="read-only"):
        function(a, b)
    assert listed([a, b]) == [[3, 4], [1, 2]]


def test_only_a_call_writes():
    function, state = rb.compile(lambda s: swap(*s.values)), State([floats(1, 2), floats(3, 4)])
    for look in (function.warm_up, function.explain, function.profile):
        look(state)
    binding = function.bind([state], [])
    assert listed(state.values) == [[1, 2], [3, 4]]
    for expected in ([[3, 4], [1, 2]], [[1, 2], [3, 4]]) * 2:
        binding()
        assert listed(state.values) == expected


def test_a_binding_with_no_outputs_keeps_its_own_numbers():
    function, x = compiled(lambda x, step: accumulate(x, x * step)), floats(1, 1)
    for binding in [function.bind([x, step], []) for step in (2.0, 4.0, 6.0)]:
        binding()
    assert x.tolist() == [3 * 5 * 7] * 2
    with pytest.raises(rb.Error, match="there are no outputs"):
        compiled(reads_the_old_value_late).bind([x, floats(3, 4)], [])


def test_a_call_that_fails_on_the_cpu_changes_nothing():
    @compiled
    def step(count, w, x, labels):
        count += 1
        loss, gradient = rb.value_and_grad(lambda w: rb.cross_entropy(x @ w, labels))(w)
        w -= gradient
        return loss

    count, w = np.array(0), random(4, 3)
    with pytest.raises(rb.Error, match="index 3 is out of range"):
        step(count, w, random(2, 4), np.array([0, 3]))
    assert count == 0 and (w == random(4, 3)).all()
