"""The package's tensors and operations, against NumPy."""

import gc
import operator
import os
import pickle
import weakref

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import rabbet as rb
from onnx_models import model, node, port, random, reference

DEVICE = rb.Device(os.environ.get("RABBET_TEST_DEVICE", "cpu"))
BLOCK = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


def on_device(array):
    return rb.tensor(array, device=DEVICE)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


ARRAYS = {
    "strided": BLOCK[:, ::2, 1:],
    "reversed": BLOCK[::-1, :, ::-2],
    "column-major": BLOCK.T,
    "broadcast": np.broadcast_to(BLOCK[0, 0], (3, 4)),
    "read-only": read_only(BLOCK),
    "unaligned": np.frombuffer(b"\0" + BLOCK.tobytes(), np.float32, offset=1),
    "a record's field": np.array([(1.5, 2), (2.5, 3)], "f4,u1")["f0"],
    "big-endian": BLOCK.astype(">f4"),
    "no axes": np.array(2.5),
    "empty": BLOCK[:, :0],
    "bf16": BLOCK.astype(ml_dtypes.bfloat16)[:, ::2],
} | {np.dtype(code).name: (BLOCK % 3).astype(code) for code in "?bhilBHILefd"}


@pytest.mark.parametrize("array", ARRAYS.values(), ids=ARRAYS)
def test_any_array_goes_in_and_comes_back(array):
    for tensor in on_device(array), rb.clone(array):
        back = np.asarray(tensor)
        assert (back.dtype.name, back.shape, tensor.shape) == (array.dtype.name, array.shape, array.shape)
        assert tensor.tolist() == back.tolist() == array.tolist()


@pytest.mark.parametrize("data", [np.ones(2, complex), np.array(["a"]), np.zeros(2, "M8[s]"), object(), "text"])
def test_data_that_holds_no_real_numbers_is_refused(data):
    with pytest.raises(rb.Error, match="expected an array of real numbers"):
        rb.tensor(data)


def test_tensor_copies_and_from_dlpack_shares():
    array = BLOCK.copy()
    copied, shared = rb.tensor(array), rb.from_dlpack(array)
    array += 1
    assert_array_equal(copied, BLOCK)
    assert np.shares_memory(shared.numpy(), array) and np.shares_memory(np.from_dlpack(shared), array)
    assert not np.shares_memory(np.array(shared), array)
    assert not np.shares_memory(np.from_dlpack(shared, copy=True), array)


def test_shared_memory_lives_as_long_as_it_is_used():
    array = BLOCK.copy()
    alive = weakref.ref(array)
    view = np.from_dlpack(rb.from_dlpack(array)[1])
    rb.from_dlpack(array).__dlpack__()  # a capsule that nobody takes
    del array
    gc.collect()
    assert_array_equal(view, BLOCK[1])
    del view
    rb.Device("cpu").synchronize()
    assert alive() is None


def test_copy_false_is_honoured():
    x = on_device(BLOCK)
    with pytest.raises(ValueError, match="without a copy"):
        np.asarray(x, np.float64 if DEVICE.kind == "cpu" else None, copy=False)
    with pytest.raises(BufferError, match="without a copy"):
        x[::-1].__dlpack__(copy=False)


@pytest.mark.parametrize("target", [read_only(BLOCK), BLOCK.astype(">f4")])
def test_a_write_that_would_be_lost_or_forbidden_is_an_error(target):
    with pytest.raises(rb.Error, match="read-only"):
        rb.negative(BLOCK, out=target)


@pytest.mark.parametrize(
    "name",
    [
        "add",
        "sub",
        "mul",
        "truediv",
        "floordiv",
        "mod",
        "pow",
        "and_",
        "or_",
        "xor",
        "lshift",
        "rshift",
        "eq",
        "ne",
        "lt",
        "le",
        "gt",
        "ge",
    ],
)
def test_operators(name):
    function = getattr(operator, name)
    a, b = np.array([[7, 2, 5]], np.int32), np.array([[1], [2]], np.int32)
    x, y = on_device(a), on_device(b)
    for got, expected in (
        (function(x, y), function(a, b)),
        (function(x, 2), function(a, 2)),
        (function(3, y), function(3, b)),
    ):
        assert_allclose(got, expected, strict=True)


def test_other_operators():
    x = alias = on_device(BLOCK)
    x += 1
    x *= np.float64(2)
    expected = (BLOCK + 1) * 2
    assert_array_equal(alias, expected, strict=True)
    assert_array_equal(abs(-x) @ x[0, 0], expected @ expected[0, 0])
    assert isinstance(BLOCK + rb.tensor(BLOCK), rb.Tensor)
    assert (x == None, x != "text") == (False, True)  # noqa: E711
    assert (len(x), [row.shape for row in x], x.ndim, x.size) == (2, [(3, 4)] * 2, 3, 24)
    assert (float(x[0, 0, 0]), int(x[0, 0, 1]), bool(x[0, 0, 0])) == (2.0, 4, True)
    assert on_device(np.uint64(2**64 - 1)).item() == 2**64 - 1
    assert repr(x[0, 0]) == f"f32[4] on {DEVICE}: [2, 4, 6, 8]"


S = np.s_


@pytest.mark.parametrize(
    "index",
    [1, -1, (), None, S[..., 1], S[:, None, ::-1], S[1, 3:0:-2], S[5:], S[-9::-1], S[:, 2:1], S[np.int8(1), ..., -9:9]],
)
def test_indexing_and_assignment(index):
    x, expected = on_device(BLOCK), BLOCK.copy()
    assert_array_equal(x[index], BLOCK[index], strict=True)
    x[index] = expected[index] = -1
    assert_array_equal(x, expected)
    x[index] = expected[index] = np.arange(expected[index].shape[-1])
    assert_array_equal(x, expected)


@pytest.mark.parametrize("index", [2, -3, (0, 0, 0, 0), (..., ...), [0], True, 0.5, np.array([0])])
def test_bad_indices(index):
    with pytest.raises(IndexError):
        on_device(BLOCK)[index]


X = random(3, 4)
PICKS = np.array([[2, 0, 1, 1]])
OPERATIONS = [
    (lambda x: rb.clip(x, -0.5, 0.25), X.clip(-0.5, 0.25)),
    (lambda x: rb.where(x > 0, x, -1), np.where(X > 0, X, -1)),
    (lambda x: rb.leaky_relu(x, slope=0.5), np.maximum(X, X / 2)),
    (lambda x: rb.sum(x), X.sum()),
    (lambda x: rb.max(x, 1, keepdims=True), X.max(1, keepdims=True)),
    (lambda x: rb.variance(x, [0], correction=1), X.var(0, ddof=1)),
    (lambda x: rb.softmax(x, axis=0), np.exp(X) / np.exp(X).sum(0)),
    (lambda x: rb.sort(x, 0, descending=True), np.sort(X, 0)[::-1]),
    (lambda x: rb.top_k(x, 2, largest=False)[1], X.argsort()[:, :2]),
    (lambda x: rb.stack([x, -x], axis=1), np.stack([X, -X], 1)),
    (lambda x: rb.split(x, [1, 3], 1)[1], X[:, 1:]),
    (lambda x: rb.pad(x, [1, 0], [0, 2], mode="wrap"), np.pad(X, [(1, 0), (0, 2)], "wrap")),
    (lambda x: rb.pad(x, [1, 1], [1, 1], value=7), np.pad(X, 1, constant_values=7)),
    (lambda x: rb.gather(x, on_device(PICKS), 0), np.take_along_axis(X, PICKS, 0)),
    (lambda x: rb.scatter(x, on_device(PICKS), x[:1], 0, mode="add"), X + (np.arange(3)[:, None] == PICKS) * X[0]),
    (lambda x: rb.svd(x)[1], np.linalg.svd(X)[1]),
    (
        lambda x: rb.layer_norm(x, bias=x[0], epsilon=1),
        (X - X.mean(1)[:, None]) / np.sqrt(X.var(1)[:, None] + 1) + X[0],
    ),
    (lambda x: rb.arange(1, 8, 3, device=x.device), np.arange(1, 8, 3)),
    (lambda x: rb.full((2, 1), 3, np.int16, x.device), np.full((2, 1), 3, np.int16)),
]


@pytest.mark.parametrize(("operation", "expected"), OPERATIONS)
def test_keywords_reach_their_options(operation, expected):
    assert_allclose(operation(on_device(X)), expected, rtol=1e-5, atol=1e-6, strict=True)


def test_convolution_and_pooling():
    x, weight = random(1, 4, 9, 8), random(6, 2, 3, 3)
    nodes = [
        node("Conv", "x w", "a", strides=[2, 1], pads=[1] * 4, dilations=[1, 2], group=2),
        node("MaxPool", "a", kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1),
    ]
    [expected] = reference(model(nodes, [port("x", x.shape)], weights={"w": weight}), x)
    convolved = rb.conv(on_device(x), on_device(weight), stride=(2, 1), padding=1, dilation=[1, 2], groups=2)
    assert_allclose(rb.max_pool(convolved, 2, ceil_mode=True), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", [rb.DType.f16, "f16", "float16", np.float16, np.dtype("f2")])
def test_names_of_a_dtype(name):
    assert rb.zeros(1, name).dtype is rb.DType.f16


def test_errors_name_their_cause():
    for call, message in [
        (lambda: rb.zeros(1, "f8"), "no dtype 'f8'"),
        (lambda: rb.zeros(1, device="tpu"), "unknown device 'tpu'"),
        (lambda: rb.pad(X, [0, 0], [0, 0], mode="mirror"), "unknown mode 'mirror'"),
        (lambda: rb.matmul(X, X), r"matmul.*\[3,4\]"),
        (lambda: rb.add(X, 2**64), "does not fit 64 bits"),
        (lambda: rb.load_npy(os.fsdecode(b"/missing/\xff")), "missing"),
    ]:
        with pytest.raises(rb.Error, match=message):
            call()


def test_memory_limit():
    stats = DEVICE.memory()
    DEVICE.set_memory_limit(stats.reserved)
    try:
        with pytest.raises(rb.OutOfMemory, match="out of memory") as raised:
            rb.empty(1 << 40, "u8", DEVICE)
    finally:
        DEVICE.set_memory_limit(stats.limit)
    assert isinstance(pickle.loads(pickle.dumps(raised.value)), rb.Error)


def test_devices_and_streams():
    assert DEVICE in rb.Device.all() and {DEVICE: 1}[pickle.loads(pickle.dumps(DEVICE))]
    first = rb.Stream.current(DEVICE).native
    with rb.Stream(DEVICE) as side:
        assert rb.Stream.current(DEVICE).native == side.native
        start = side.record()
        x = rb.ones(1000, device=DEVICE)
        assert side.record().milliseconds_since(start) >= 0
    assert (rb.Stream.current(DEVICE).native, rb.sum(x).item(), start.done()) == (first, 1000, True)


def test_files(tmp_path, save):
    rb.save_npy(tmp_path / "x.npy", on_device(BLOCK)[:, ::2])
    assert_array_equal(np.load(tmp_path / "x.npy"), BLOCK[:, ::2])
    assert_array_equal(rb.load_npy(save("y.npy", BLOCK)), BLOCK)

    rb.save_safetensors(tmp_path / "w.safetensors", {"w": BLOCK})
    assert_array_equal(safetensors.numpy.load_file(tmp_path / "w.safetensors")["w"], BLOCK)
    mapped = rb.load_safetensors(tmp_path / "w.safetensors")["w"][1]
    assert_array_equal(mapped, BLOCK[1])
    assert not mapped.numpy().flags.writeable and not np.from_dlpack(mapped).flags.writeable

    pixels = (BLOCK.reshape(2, 4, 3) * 10).astype(np.uint8)
    path = save("picture.png", Image.fromarray(pixels))
    assert_array_equal(rb.decode_image(path.read_bytes()), pixels)
    plain = rb.preprocess_image(rb.load_image(path), height=2, width=4, crop=1, colors="bgr", mean=[0], deviation=[2])
    assert_allclose(plain, pixels[..., ::-1].transpose(2, 0, 1) / 510, atol=1e-6)


@pytest.mark.skipif(DEVICE.kind != "cuda", reason="needs a GPU")
def test_a_custom_kernel():
    source = """extern "C" __global__ void step(float* x, float* old, float by) {
                  old[threadIdx.x] = x[threadIdx.x];
                  x[threadIdx.x] += by;
                }"""
    module, x = rb.Module.from_source(source, DEVICE), on_device(BLOCK)
    [old] = module.launch("step", rb.InOut(x), rb.TensorSpec(x.shape), np.float32(2), block=x.size)
    assert (old.tolist(), x.tolist()) == (BLOCK.tolist(), (BLOCK + 2).tolist())
    with pytest.raises(rb.Error, match="NumPy scalar"):
        module.launch("step", x, x, 2.0)


@pytest.mark.parametrize("name", ["sum", "prod", "mean", "min", "max", "any", "all", "variance"])
@pytest.mark.parametrize("axis", [None, -1, (0, 1), ()])
@pytest.mark.parametrize("keepdims", [False, True])
def test_reductions_take_numpys_keywords(name, axis, keepdims):
    expected = getattr(np, name.replace("variance", "var"))(X, axis=axis, keepdims=keepdims)
    assert_allclose(getattr(rb, name)(on_device(X), axis=axis, keepdims=keepdims), expected, rtol=1e-5, strict=True)


def test_dtypes_and_devices_equal_their_names():
    x = on_device(X)
    for name in np.float32, "f32", "float32", X.dtype, rb.DType.f32:
        assert x.dtype == name and name == x.dtype and rb.DType.f64 != name
    assert x.dtype not in (None, "f8", np.floating, 11) and {rb.DType.f32: 1}[x.dtype]
    assert np.zeros(2, x.dtype).dtype == np.float32
    assert x.device == DEVICE.name and x.device == DEVICE.kind and x.device != "tpu" and {DEVICE.name: 1}[x.device]


def test_numpy_on_the_left():
    array = alias = X.copy()
    array += on_device(X)
    assert array is alias
    assert_array_equal(array, 2 * X)
    for function in operator.sub, operator.truediv, operator.lt, operator.ge, operator.eq:
        for left, x in (X[0], rb.tensor(X)), (np.float32(0.5), on_device(X)):
            assert isinstance(function(left, x), rb.Tensor)
            assert_allclose(function(left, x), function(left, X), rtol=1e-6, strict=True)
    assert_array_equal(X @ rb.tensor(np.eye(4), "f32"), X)
    assert_array_equal(np.exp(on_device(X)), np.exp(X), strict=True)
    assert np.max(on_device(X)) == X.max()


@pytest.mark.parametrize("data", [[300], -1, [[1], [256.0]], [float("nan")]])
def test_python_numbers_must_fit(data):
    with pytest.raises(rb.Error, match="do not fit u8"):
        rb.tensor(data, "u8")
    assert rb.tensor([255, 1.5], "u8").tolist() == [255, 1] and rb.tensor(np.array(300), "u8").item() == 44


def test_lists_keep_every_bit_and_must_fit_where_they_are_assigned():
    values = [2**63 + 1, 1]
    x = rb.tensor(values, "u64", DEVICE)
    assert x.tolist() == values
    x[:] = [values[::-1]]
    assert x.tolist() == values[::-1]
    assert rb.clone(values).tolist() == values
    for negative in [-1, 0], range(-1, 1):
        with pytest.raises(rb.Error, match="do not fit u64"):
            x[:] = negative
    assert rb.tensor([10**20, 1], "f64").tolist() == [1e20, 1]
    for data in "12", ["1"], [None]:
        with pytest.raises(rb.Error, match="real numbers"):
            rb.tensor(data, "i32")


@pytest.mark.parametrize("dtype", list(rb.DType))
def test_a_list_of_a_tensors_elements_is_data(dtype):
    one, zero = rb.tensor([1, 0], dtype)
    joined = rb.tensor([[one, zero], [zero, one]])
    assert joined.dtype is dtype and joined.tolist() == [[1, 0], [0, 1]]
    assert rb.tensor([zero, one], "i32").tolist() == [0, 1]


def test_an_array_with_no_axes_is_an_array_on_either_side():
    x, hundred = rb.tensor([200], "u8"), np.array(100)
    assert (hundred + x).tolist() == (x + hundred).tolist() == [300]
    with pytest.raises(rb.Error, match="captured"):
        rb.compile(lambda a: hundred * a)(x)


def test_take_and_scatter_accept_numbers():
    x, first = rb.tensor([200, 7], "u8", DEVICE), rb.tensor([0], device=DEVICE)
    assert rb.take(x, -1).item() == 7 and rb.scatter(x, first, 5, 0).tolist() == [5, 7]
    with pytest.raises(rb.Error, match="300 is out of range for u8"):
        rb.scatter(x, first, 300, 0, mode="minimum")
    with pytest.raises(rb.Error, match=f"index {2**64 - 1} is out of range"):
        rb.take(x.to("cpu"), 2**64 - 1)


def test_a_lazy_negation_is_never_lost():
    torch = pytest.importorskip("torch")
    negated = torch.tensor([1 + 2j]).conj().imag
    assert rb.tensor(negated).tolist() == [-2]
    with pytest.raises(rb.Error, match="resolve_neg"):
        rb.abs(negated)


def test_everyday_idioms():
    x = on_device(BLOCK)
    assert (f"{x[0, 0, 1]:.3f}", f"{x}") == ("1.000", str(x))
    assert 23 in x and 24 not in x
    best = rb.argmax(x[0, 0])
    assert ("abcd"[best], np.array(list("abcd"))[best], x[0, 1][best].item()) == ("d", "d", 7)
    assert_array_equal(x.T, BLOCK.T)
    assert_array_equal(rb.arange(5), np.arange(5), strict=True)
    for call in lambda: f"{x:.3f}", lambda: "abcd"[x[0, 0, 0]], lambda: "abcd"[rb.arange(1)]:
        with pytest.raises(TypeError, match="no axes"):
            call()


def test_messages_name_a_types_package():
    with pytest.raises(TypeError, match=r"must be str, not rabbet\.(_core\.)?Tensor"):
        "".replace(rb.ones(2), "")
    with pytest.raises(TypeError, match=r"must return tensors, but gave a numpy\.ndarray"):
        rb.compile(lambda x: np.ones(2))(rb.ones(2))
