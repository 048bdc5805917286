"""The package's compiled functions, models and workers."""

import concurrent.futures
import gc
import io
import os
import pickle
import signal
import threading
import time
import weakref

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rabbet as rb
from onnx_models import TOLERANCES, model, node, port, random, reference, relative_error, residual_classifier

DEVICE = rb.Device(os.environ.get("RABBET_TEST_DEVICE", "cpu"))
X = random(6, 4)
compiled = rb.compile(device=DEVICE, tune="off")


@pytest.fixture(autouse=True)
def no_disk_cache(monkeypatch):
    monkeypatch.setenv("RABBET_CACHE_DIR", "")


@pytest.fixture
def two_by_two(save):
    inputs = [port("self", ["rows", None, 2]), port("ids", dtype=np.int64)]
    outputs = [port("y"), port("z", dtype=np.int64)]
    proto = model([node("Neg", "self"), node("Abs", "ids", "z")], inputs, outputs)
    return rb.load(save("pair.onnx", proto), device=DEVICE, tune="off")


@pytest.mark.parametrize("precision", TOLERANCES)
def test_a_model_matches_onnxruntime(save, precision):
    proto, x = residual_classifier(), random(2, 16, 16, 3).transpose(0, 3, 1, 2)
    classifier = rb.load(save("model.onnx", proto), device=DEVICE.name, precision=precision, tune="off")
    y = classifier(x)
    assert y.device == classifier.device == DEVICE
    assert relative_error(np.asarray(y), reference(proto, x)[0]) < TOLERANCES[precision]
    assert "stem" in classifier.explain(x=x).steps[0].labels + classifier.explain(x).steps[1].labels


def test_ports_names_and_conversions(two_by_two):
    described = [(given.name, given.dtype.name, given.shape) for given in two_by_two.inputs]
    assert described == [("self", "f32", ("rows", None, 2)), ("ids", "i64", None)]
    x, ids = np.full((1, 1, 2), 0.1), np.array([-3], np.int32)
    for y, z in two_by_two(x, ids), two_by_two(ids=[-3.0], self=x), two_by_two(x, ids=ids):
        assert_array_equal(y, -x.astype(np.float32), strict=True)
        assert_array_equal(z, np.array([3]), strict=True)


def test_a_model_inside_a_function_converts_only_what_cannot_be_lost(two_by_two):
    outer, x = compiled(lambda x, ids: two_by_two(x, ids)), np.ones((1, 1, 2), np.float32)
    assert outer(x, np.array([-3], np.int32))[1].tolist() == [3]
    with pytest.raises(rb.Error, match=r"input 'ids'.*cast them first"):
        outer(x, np.array([1.5]))


def test_a_whole_slice_may_be_written():
    @compiled
    def overwrite(x):
        x[:] = [1, 2]

    x = rb.zeros(2, device=DEVICE)
    overwrite(x)
    assert x.tolist() == [1, 2]


def test_wrong_inputs_are_named(two_by_two):
    x = np.ones((1, 1, 2), np.float32)
    for arguments, named, message in [
        ((x,), {}, "input 'ids' is missing: the model takes self, ids"),
        ((x,), {"id": 1}, "input 'id' is unknown"),
        ((x, 1), {"self": x}, "input 'self' was given twice"),
        ((x, 1, 1), {}, "3 inputs were given"),
        ((x, 0.5), {}, "input 'ids' is i64.*cannot hold these f64 values"),
        ((x.astype(float) * 1e300, 1), {}, "input 'self' is f32"),
        ((x[0], 1), {}, "self"),
    ]:
        with pytest.raises(rb.Error, match=message):
            two_by_two(*arguments, **named)


def test_wrong_options_are_named():
    with pytest.raises(rb.Error, match="unknown precision 'f8'"):
        rb.compile(rb.exp, precision="f8")
    with pytest.raises(TypeError, match="unknown option 'precison'"):
        rb.load("model.onnx", precison="f16")


def test_a_function_is_traced_once_a_shape():
    shapes = []

    @compiled
    def both(x, y):
        """Sum and difference."""
        shapes.append(x.shape)
        return x + y, x - y

    for total, difference in both(X, 2 * X), both(y=2 * X, x=X):
        assert_allclose(total, 3 * X, rtol=1e-6)
        assert_array_equal(difference, -X)
    both.warm_up(X[:2], X[:2])
    assert (shapes, both.__name__, both.__doc__) == ([(6, 4), (2, 4)], "both", "Sum and difference.")
    assert_array_equal(compiled(lambda x: (both(x, x)[1],))(X)[0], 0 * X)


def test_a_lone_result_is_wrapped_for_every_shape_or_none():
    function = rb.compile(lambda x: x if x.ndim == 1 else (x,))
    function(rb.ones(2))
    with pytest.raises(TypeError, match="every shape"):
        function(rb.ones((1, 2)))
    assert isinstance(function(rb.ones(2)), rb.Tensor)


def test_a_function_may_write_to_an_argument():
    @compiled
    def increment(x):
        x += 1

    array = X.copy()
    assert increment(array) is None
    assert_array_equal(array, X + 1)


def test_an_exception_in_the_body_comes_back_as_itself():
    error = KeyError("mine")

    @compiled
    def broken(x):
        raise error

    with rb.DeviceGroup([DEVICE]) as group:
        batch = group.submit(broken, X)
        through_a_group = [lambda x: group.run(broken, x), lambda x: batch.result(), lambda x: batch.result()]
        for call in broken, compiled(lambda x: broken(x)), *through_a_group:
            with pytest.raises(KeyError) as raised:
                call(X)
            assert raised.value is error
    with pytest.raises(TypeError, match="must return tensors"):
        compiled(lambda x: X)(X)


def test_captures_never_go_stale_in_silence():
    array = X.copy()
    with pytest.raises(rb.Error, match=r"captured a numpy\.ndarray"):
        compiled(lambda x: x + array)(X)

    frozen = compiled(lambda x: x + rb.tensor(array))
    frozen(X)
    array += 1
    assert_array_equal(frozen(X), 2 * X)

    weight = rb.tensor(X, device=DEVICE)
    scaled = compiled(lambda x: x * weight)
    scaled(X)
    weight.numpy()
    assert_array_equal(scaled(X), X * X)
    weight += 1
    with pytest.raises(rb.Error, match="written after it was compiled"):
        scaled(X)


def test_an_operation_is_compiled_as_it_is():
    expected = np.exp(X) / np.exp(X).sum(0)
    np.testing.assert_allclose(compiled(rb.softmax)(X, axis=0), expected, rtol=1e-5)


def test_predict_takes_arrays():
    for array in (X, rb.tensor(X)):
        assert compiled(rb.relu).predict(array, target="cpu").steps[0].outputs[0].shape == X.shape


def test_bind_refuses_what_it_would_have_to_copy():
    misaligned = np.frombuffer(bytearray(17), np.float32, offset=1)
    for array in (misaligned, np.zeros(4, ">f4"), np.zeros(4, ml_dtypes.bfloat16)):
        with pytest.raises(rb.Error, match="cannot be read in place"):
            compiled(rb.relu).bind([array], [rb.empty([4], device=DEVICE)])


def test_explain_predict_pin_and_bind():
    @compiled
    def block(x):
        with rb.label("mine"):
            return rb.relu(x + 1)

    [step] = block.explain(X).steps
    assert (step.operations, step.labels, step.outputs[0].shape) == (["add", "relu"], ["mine"], X.shape)
    assert block.predict(rb.TensorSpec([8], "f16"), target="cpu").predicted
    assert block.profile(X).steps[0].microseconds > 0 and step.work.bytes >= 2 * X.nbytes
    block.pin(step.winner)
    assert block.explain(X).steps[0].decision == "pinned"

    x, y = rb.zeros(X.shape, device=DEVICE), rb.empty(X.shape, device=DEVICE)
    bound = block.bind([x], [y])
    x[...] = X
    bound()
    assert_array_equal(y, np.maximum(X + 1, 0))


def test_the_finite_check_ends_with_its_block():
    x = rb.tensor(X, device=DEVICE)
    with pytest.raises(rb.Error, match="sqrt in root gave NaN"), rb.finite_check(), rb.label("root"):
        rb.sqrt(x)
    assert rb.has_nan(rb.sqrt(x))


def test_threads_share_a_function_while_it_is_traced():
    @compiled
    def slow(x):
        time.sleep(0.05)
        return x * 2

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for scale, y in enumerate(pool.map(lambda scale: slow(X * scale), range(12), timeout=60)):
            assert_array_equal(y, X * scale * 2)


def test_other_threads_run_during_work():
    x = np.ones((200, 200), np.float32)
    work = rb.compile(lambda a: a @ a, device="cpu", tune="off", providers=["reference"])
    work.warm_up(x)
    thread, turns = threading.Thread(target=work, args=[x]), 0
    thread.start()
    while thread.is_alive():
        turns += 1
        time.sleep(0.001)
    assert turns > 10


@pytest.fixture
def interruptible():
    """A shell starts its background jobs with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_ends_the_tuning(interruptible):
    function = rb.compile(
        lambda x: x @ rb.transpose(x),
        device=DEVICE,
        tune="full",
        on_progress=lambda *_: signal.raise_signal(signal.SIGINT),
    )
    with pytest.raises(KeyboardInterrupt):
        function(X)


def test_a_cycle_through_a_closure_is_collected():
    class Layer:
        def __init__(self):
            self.forward = compiled(lambda x: x * self.scale)
            self.scale = 2

    layer = Layer()
    layer.forward(X)
    alive = weakref.ref(layer)
    del layer
    gc.collect()
    assert alive() is None


def test_a_worker():
    with rb.Worker(DEVICE) as worker:
        traced = worker.submit(lambda device: compiled(lambda x: -x)(rb.tensor(X, device=device)))
        failed = worker.submit(lambda device: 1 / 0)
    assert traced.done() and isinstance(failed.exception(), ZeroDivisionError)
    assert_array_equal(traced.result(), -X)
    with pytest.raises(rb.Error, match="closed"):
        worker.submit(print)


def test_a_group():
    negate = compiled(lambda x: -x)
    with rb.DeviceGroup([DEVICE, DEVICE.name]) as group:
        assert_array_equal(group.run(negate, X), -X)
        assert_array_equal(group.submit(negate, x=X[:1]).result(timeout=60), -X[:1])
        streamed = group.stream(negate, (X * scale for scale in range(20)))
        assert_array_equal(list(streamed), [-X * scale for scale in range(20)])


@pytest.mark.parametrize(
    "option",
    [
        {"precision": np.float16},
        {"tune": False},
        {"providers": "onednn"},
        {"keep_f32": None},
        {"workspace_limit": 1e9},
        {"workspace_limit": -1},
        {"libraries": "no"},
        {"on_progress": 3},
    ],
)
def test_an_option_of_the_wrong_type_is_named(option):
    with pytest.raises(TypeError, match=f"^{next(iter(option))} must be"):
        rb.compile(rb.relu, **option)


def test_common_slips_are_named():
    with pytest.raises(TypeError, match=r"its bytes or an onnx.ModelProto, but got a .*BytesIO"):
        rb.load(io.BytesIO())
    with pytest.raises(TypeError, match="make one in each process"):
        pickle.dumps(compiled(rb.relu))
    with pytest.raises(TypeError, match="devices must be a list"):
        rb.DeviceGroup("cpu")
    with rb.DeviceGroup([DEVICE]) as group:
        for call in group.run, group.submit:
            with pytest.raises(TypeError, match="what `load` or `compile` returns"):
                call(lambda x: x, X)


@pytest.mark.parametrize("dtype", list(rb.DType))
def test_a_tensor_survives_pickling(dtype):
    tensor = rb.tensor([[1, 0, 0], [0, 1, 1]], dtype, DEVICE)
    for view, values in (tensor[::-1, 1:], [[1, 1], [0, 0]]), (tensor[0, 0], 1), (tensor[:0], []):
        back = pickle.loads(pickle.dumps(view))
        assert (back.tolist(), back.shape, back.dtype, back.device) == (values, view.shape, dtype, DEVICE)


def test_other_arguments_reach_the_body_as_they_are():
    seen = []

    def scaled(x, factor, axis=None, *, shift=0):
        seen.append(factor)
        return rb.sum(x * factor, axis) + shift

    function, x = compiled(scaled), rb.tensor(X, "i32", DEVICE)
    for factor in 1, 1.0, 0.5, 0.0, -0.0, np.float32(2):
        for y in x, rb.cast(x, "f32"):
            assert_array_equal(function(y, factor, [0]), np.asarray(scaled(y, factor, [0])), strict=True)
    assert len(seen) == 24
    function(x, factor=0.5, axis=[0])
    assert len(seen) == 24
    assert_allclose(function(X, 0.5, shift=X), X.sum() / 2 + X, atol=1e-5, strict=True)
    with rb.DeviceGroup([DEVICE, DEVICE]) as group:
        for y in group.run(function, X, 2, 1), group.submit(function, X, 2, 1).result():
            assert_allclose(y, 2 * X.sum(1), atol=1e-5, strict=True)
    function.pin(function.explain(X, 2).steps[0].winner)
    assert function.explain(X, 2).steps[0].decision == "pinned"
    for wrong, message in (set(), "got a set"), ([X, len], "got a builtin_function"):
        with pytest.raises(TypeError, match=message):
            function(X, wrong)


def test_a_compiled_method():
    class Layer:
        def __init__(self, scale):
            self.scale, self.traces = scale, 0

        @compiled
        def forward(self, x, shift=0):
            self.traces += 1
            return (x * self.scale + shift,)

    layer = Layer(2)
    for (y,) in layer.forward(X), layer.forward(x=X):
        assert_array_equal(y, 2 * X)
    assert_array_equal(Layer(4).forward(X, shift=1)[0], 4 * X + 1)
    assert layer.traces == 1
    alive = weakref.ref(layer)
    del layer
    assert alive() is None


def test_records_print_their_fields_and_are_exported():
    [step] = compiled(rb.relu).explain(X).steps
    for record in rb.backends()[0], DEVICE.properties, DEVICE.memory(), step, step.winner, step.work:
        name = type(record).__name__
        assert getattr(rb, name) is type(record) and repr(record).startswith(f"{name}(") and "=" in repr(record)
    assert "operations=['relu']" in repr(step) and f"provider={step.winner.provider!r}" in repr(step)
