"""grad, value_and_grad and vjp as functions, and the layers that only training needs."""

import collections
import dataclasses
import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rabbet as rb
from gradient_cases import DEVICE, fetched
from onnx_models import model, node, port, random


def floats(*values):
    return rb.tensor(values, "f32", DEVICE)


def listed(tree):
    return rb.map_arrays(lambda x: x.tolist(), tree)


def squares(x):
    return rb.sum(x * x)


@pytest.fixture(params=["eager", "compiled"])
def run(request):
    return lambda body, *given: (rb.compile(body, tune="off") if request.param == "compiled" else body)(*given)


@dataclasses.dataclass(frozen=True)
class Layer:
    weight: object
    gain: int = 1

    def __post_init__(self):
        object.__setattr__(self, "twice", 2 * self.gain)

    @functools.cached_property
    def thrice(self):
        return 3 * self.gain


Pair = collections.namedtuple("Pair", "used unused")


def test_gradients_are_nested_as_their_arguments(run):
    def loss(params, x, *, shift):
        layer = params["layers"][0]
        return rb.sum(layer.weight * x * layer.twice * layer.thrice + params["pair"].used * shift)

    def gradients(params, x):
        of_params, of_x = rb.grad(loss, (0, -1))(params, x, shift=5)
        return of_params["layers"][0].weight, of_params["pair"], of_x

    params = {"layers": [Layer(floats(1, 2), 2)], "pair": Pair(floats(0), floats(7, 8)), "none": None}
    assert listed(run(gradients, params, floats(3, 4))) == ([72, 96], Pair([10], [0, 0]), [24, 48])


def test_further_results_come_back_and_do_not_count(run):
    def loss(x):
        return squares(x), {"double": 2 * x, "place": rb.argmax(x)}

    extra = {"double": [2, 4], "place": 1}
    assert listed(run(rb.value_and_grad(loss, has_aux=True), floats(1, 2))) == ((5, extra), [2, 4])
    assert listed(run(rb.grad(loss, has_aux=True), floats(1, 2))) == ([2, 4], extra)


def test_an_argument_is_told_from_the_same_tensor_met_another_way(run):
    x = floats(3)
    assert run(lambda x: rb.grad(lambda a: a * x)(x), x).tolist() == [3]
    assert listed(run(rb.grad(lambda a, b: a * b * b, (0, 1)), x, x)) == ([9], [18])
    assert run(rb.grad(lambda a: a * rb.grad(lambda b: a + b)(a)), x).tolist() == [1]
    assert run(rb.grad(lambda a: a * rb.stop_gradient(a)), x).tolist() == [3]
    assert run(rb.grad(rb.grad(rb.grad(rb.compile(lambda a: a**4)))), x).tolist() == [72]


def test_a_write_to_one_result_reaches_nothing_else(run):
    def body(x):
        a, b = rb.grad(lambda a, b: rb.sum(a + b), (0, 1))(x, x)
        value, (same,) = rb.vjp(lambda a: a, [x], x)
        stopped = rb.stop_gradient(x)
        for result in (a, value, same, stopped):
            result *= 10
        return a, b, value, same, stopped

    x = floats(2)
    assert listed([run(body, x), x]) == [([10], [1], [20], [20], [20]), [2]]


def test_cotangents_are_matched_by_place_and_may_be_none(run):
    def body(x):
        return {"a": 2 * x, "b": [3 * x, 5 * x], "c": (7 * x, x > 0)}

    values, gradients = run(lambda x: rb.vjp(body, [x], {"c": None, "b": [None, 10 * x], "a": x}), floats(1))
    assert listed([values, gradients]) == [{"a": [2], "b": [[3], [5]], "c": ([7], [True])}, ([52],)]


@pytest.mark.parametrize("dtype", ["bool", "u8", "f64"])
def test_a_cotangent_may_have_any_type(dtype):
    _, (gradient,) = rb.vjp(rb.negative, [rb.ones(1, "f16", DEVICE)], rb.ones(1, dtype, DEVICE))
    assert (gradient.dtype, gradient.tolist()) == ("f16", [-1])


def test_an_eager_gradient_reads_what_it_captures_each_time():
    for scale in (np.float32([1, 2]), np.float32([3, 4]), np.float32([5]), np.float32([6])):
        assert_array_equal(rb.grad(lambda x, k=scale: rb.sum(x * k))(floats(0, 0)).tolist(), np.resize(scale, 2))


def test_a_compiled_gradient_follows_changing_lengths():
    def gradients(w, x):
        return rb.grad(lambda w, x: rb.mean(rb.square(x @ w)), (0, 1))(w, x)

    function, w = rb.compile(gradients, tune="off"), random(4, 3)
    for length in (20, 23, 21, 22, 24, 21, 1):
        x = random(length, 4)
        slope = 2 * x @ w / (3 * length)
        found = fetched(function(rb.tensor(w, device=DEVICE), rb.tensor(x, device=DEVICE)))
        assert_allclose(found[0], x.T @ slope, atol=1e-5)
        assert_allclose(found[1], slope @ w.T, atol=1e-5)


def test_sums_of_narrow_gradients_do_not_stall():
    """In bf16, 256 + 1 is 256."""
    many = rb.zeros(1024, "i64", DEVICE)
    for body in (lambda w: rb.take(w, many), lambda w: rb.broadcast_to(w, 1024), lambda w: w + rb.cast(many, "bf16")):
        assert rb.grad(lambda w, body=body: rb.sum(body(w)))(rb.ones(1, "bf16", DEVICE)).tolist() == [1024]


def test_codes_do_not_wrap_in_the_gradient_of_their_scale():
    inputs = [port("x", [2], np.uint8), port("scale", [])]
    proto = model([node("DequantizeLinear", "x scale zero")], inputs, weights={"zero": np.uint8(10)})
    dequantize = rb.load(proto, device=DEVICE)
    assert rb.grad(lambda scale: rb.sum(dequantize(np.uint8([1, 2]), scale)))(floats(2)[0]).item() == -17


def quantize(x):
    nodes = [node("QuantizeLinear", "x scale", "codes", name="to_codes"), node("DequantizeLinear", "codes scale")]
    return rb.sum(rb.load(model(nodes, [port("x")], weights={"scale": np.float32(0.5)}), device=DEVICE)(x))


def test_what_has_no_gradient_can_be_stopped():
    assert rb.grad(lambda x: rb.sum(x) * quantize(rb.stop_gradient(x)))(floats(1, 2)).tolist() == [3, 3]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x: rb.grad(quantize)(x), "quantize in to_codes has no gradient"),
        (lambda x: rb.grad(lambda x: squares(rb.cast(x, "f8e4m3")))(x), r"the f8e4m3 result of \w+ has no gradient"),
        (lambda x: rb.grad(squares)({"w": x, "steps": [x > 0]}), "argument 0.steps.0 holds"),
        (lambda x: rb.grad(squares)(2.0), "argument 0 is a float with no array"),
        (lambda x: rb.grad(squares, 1)(x), "names argument 1, but the call has 1"),
        (lambda x: rb.grad(squares, (0, -1))(x), "names an argument twice"),
        (lambda x: rb.grad(rb.sin)(x), r"must give one float, but gave f32\[2\]"),
        (lambda x: rb.grad(lambda x: (x, x))(x), "a pair under has_aux=True"),
        (lambda x: rb.grad(lambda x: x if x[0] > 0 else -x)(x), "depend on an argument"),
        (lambda x: rb.compile(rb.grad(squares), precision="f16")(x), "use bf16"),
        (lambda x: rb.vjp(rb.sin, x, x), "primals must be a tuple or a list"),
        (lambda x: rb.vjp(rb.sin, [x], x[0]), r"has shape \[2\], but its cotangent has \[\]"),
        (lambda x: rb.vjp(lambda x: (x, x), [x], [x]), "differ at '1'"),
        (lambda x: rb.vjp(lambda x: [x], [x], [x, x]), "differ at '1'"),
        (lambda x: rb.dropout(x, 1.5, 0), "dropout: the probability 1.5"),
        (lambda x: rb.dropout(x, 0.5, x), "dropout: the seed must be one integer"),
        (lambda x: rb.cross_entropy(x, [0, 1]), "cross_entropy: .* an integer label for each row"),
        (lambda x: rb.cross_entropy(x, 0, smoothing=2), "cross_entropy: the smoothing"),
        (lambda x: rb.batch_norm_training(x[None]), "fewer than two values"),
        (lambda x: rb.batch_norm_training(x[:, None], rb.zeros(1, "i32", DEVICE)), "statistics must be floats"),
    ],
)
def test_mistakes_are_named(call, cause):
    with pytest.raises((rb.Error, TypeError), match=cause):
        call(floats(1, 2))


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        ([(3, 4), (5, 2), (5, 2), ()], "q .* need one size"),
        ([(2, 3, 4), (5, 4), (3, 5, 4), ()], "the leading axes"),
        ([(3, 4), (5, 4), (5, 4), (3, 3)], "the mask"),
        ([(1, 4), (5, 4), (5, 4), (3, 5)], "the mask"),
        ([(3, 4), (1, 4), (1, 4), (5,)], "the mask"),
        ([(3, 4), (2, 5, 4), (5, 4), (3, 1, 1)], "the mask"),
    ],
)
def test_attention_names_the_shapes_that_do_not_fit(shapes, cause):
    q, k, v, mask = (rb.zeros(shape, device=DEVICE) for shape in shapes)
    with pytest.raises(rb.Error, match=f"^attention: {cause}"):
        rb.attention(q, k, v, mask=mask)


@pytest.mark.parametrize("dtype", ["f32", "f16"])
def test_a_finite_check_blames_a_gradient_and_not_a_mask(run, dtype):
    x = rb.tensor(random(3, 8), dtype, DEVICE)
    for mask in (None, rb.tensor([False, True, True], device=DEVICE)):
        both = rb.value_and_grad(lambda x, mask=mask: squares(rb.attention(x, x, x, mask=mask, causal=True)))
        with rb.finite_check():
            checked = run(both, x)
        for got, want in zip(fetched(checked), fetched(run(both, x)), strict=True):
            assert_allclose(got, want, 4e-3, 4e-3)
    with rb.finite_check(), rb.label("root"), pytest.raises(rb.Error, match="in root gave an infinity"):
        run(rb.grad(rb.sqrt), floats(0))


def test_stored_statistics_move_once_a_call(run):
    def loss(x, stored):
        return squares(rb.batch_norm_training(x, *stored, momentum=0.25))

    x, stored = random(5, 2, 3), [floats(1, 2), floats(3, 4)]
    run(rb.grad(loss), rb.tensor(x, device=DEVICE), stored)
    assert_allclose(stored[0].tolist(), 0.75 * np.array([1, 2]) + 0.25 * x.mean((0, 2)), 1e-6)
    assert_allclose(stored[1].tolist(), 0.75 * np.array([3, 4]) + 0.25 * x.var((0, 2), ddof=1), 1e-6)


def test_dropout_is_even_and_each_seed_is_independent():
    x, seed = rb.ones((200, 200), device=DEVICE), rb.tensor(5, device=DEVICE)
    seeds = [seed, seed + 1, rb.derive_seed(seed, 0), rb.derive_seed(seed, 1), rb.derive_seed(seed + 1, 0)]
    kept = np.array(fetched([rb.dropout(x, 0.25, one) for one in seeds])) != 0
    assert_array_equal(kept[0], rb.dropout(np.ones((200, 200)), 0.25, 5).numpy() != 0)
    assert_allclose(kept.mean((1, 2)), 0.75, atol=0.01)
    shifted = [np.roll(kept[0], 1, 0), np.roll(kept[0], 1, 1), kept[0].T]
    assert_allclose(np.corrcoef(np.reshape([*kept, *shifted], (8, -1))), np.eye(8), atol=0.03)


def test_a_value_that_is_computed_again_is_never_below_its_stored_minimum():
    def loss(x):
        scaled = x * 3.3
        return rb.sum(rb.sqrt(scaled - rb.stop_gradient(rb.min(scaled)) + 1e-3))

    step = rb.compile(rb.value_and_grad(loss), tune="off")
    for x in np.random.default_rng(0).normal(size=(12, 64, 128)).astype("f4"):
        value, gradient = step(rb.cast(rb.tensor(x, device=DEVICE), "bf16"))
        assert_allclose(float(value), np.sqrt(3.3 * (x - x.min()) + 1e-3).sum(), 0.02)
        assert bool(rb.all(rb.isfinite(gradient)))
