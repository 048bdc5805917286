"""Each operator on codes, against onnxruntime."""

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn, float8_e5m2, int4, uint4

import rabbet as rb
from decoder_models import microsoft
from onnx_models import node, random, reference, relative_error
from quantized_models import Given, assert_same, codes, load, one_node, results_of, run, scales

f32, i8, u8, i32 = np.float32, np.int8, np.uint8, np.int32
each_sign = pytest.mark.parametrize("dtype", [u8, i8])


def assert_agrees(ours, theirs, ties=0.0, tolerance=2e-5):
    """`ties` is the share of codes that may be a neighbour, where onnxruntime rounds in another order."""
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    if theirs.dtype.kind == "f":
        assert relative_error(ours.astype(f32), theirs.astype(f32)) < tolerance
    else:
        distance = np.abs(ours.astype(int) - theirs)
        assert distance.max() <= 1 and distance.mean() <= ties


def check(op, *operands, make=microsoft, ties=0.0, tolerance=2e-5, **attributes):
    proto, arguments = one_node(make, op, *operands, **attributes)
    for ours, theirs in zip(run(proto, arguments), reference(proto, *arguments), strict=True):
        assert_agrees(ours, theirs, ties, tolerance)


def parameters(dtype, around=0.02, seed=0):
    return scales(seed=seed, around=around), np.asarray((128 if dtype == u8 else 0) + 5 * seed - 7, dtype)


def activation(dtype, *shape, seed=0):
    return Given(codes(dtype, *shape, seed=seed)), *parameters(dtype, seed=seed)


def weights(*shape, seed=0):
    """Of 7 bits, since onnxruntime's sums of pairs saturate on a CPU without VNNI."""
    return codes(i8, *shape, seed=seed, bits=7)


@each_sign
def test_elementwise_operators(dtype):
    a, result = activation(dtype, 4, 30, 8), parameters(dtype, 0.03, seed=2)
    for op in ("QLinearAdd", "QLinearMul"):
        check(op, *a, *activation(dtype, 30, 1, seed=1), *result, ties=0.003)
        check(op, *a, *activation(dtype, seed=1), result[0], ties=0.003)
    check("QLinearSigmoid", *a, *parameters(dtype, 0.006))
    check("QLinearLeakyRelu", *a, *result, alpha=0.3)
    check("QLinearWhere", Given(random(30, 8) > 0), *a, *activation(dtype, 8, seed=1), *result)
    check("QLinearConcat", *result, *a, *activation(dtype, 4, 2, 8, seed=1), a[0], *result, axis=-2)


@each_sign
@pytest.mark.parametrize(
    "attributes", [{"opset": 13}, {"opset": 13, "axis": 1}, {"opset": 11, "axis": 1}, {"opset": 11}]
)
def test_softmax(dtype, attributes):
    def make(*arguments):
        return microsoft(*arguments, **attributes)

    result = f32(1 / 256), dtype(np.iinfo(dtype).min)
    check("QLinearSoftmax", *activation(dtype, 20, 3, 5), *result, make=make, ties=0.01)


@each_sign
@pytest.mark.parametrize("last", [0, 1])
def test_pools(dtype, last):
    x, result = activation(dtype, 2, 9, 8, 7), parameters(dtype, 0.01, seed=1)
    window = {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 0, 1, 1]}
    check("QLinearGlobalAveragePool", *x, *result, channels_last=last)
    for counts in (0, 1):
        check("QLinearAveragePool", *x, *result, channels_last=last, count_include_pad=counts, ties=0.003, **window)
    check("NhwcMaxPool", x[0], **window)


@each_sign
@pytest.mark.parametrize("filters", [(), (6,)])
def test_convolutions(dtype, filters):
    x, w = activation(dtype, 2, 4, 9, 4), weights(6, 2, 3, 3)
    rest = w, scales(*filters), np.zeros(filters, i8), *parameters(dtype, 0.1, seed=1), codes(i32, 6, bits=12)
    window = {"group": 2, "pads": [1, 2, 0, 1], "strides": [2, 1]}
    check("QLinearConv", *x, *rest, make=node, **window)
    for last in (0, 1):
        check("QLinearConv", *x, *rest, channels_last=last, **window)
    check("ConvInteger", Given(codes(u8, 2, 4, 9, 4)), codes(u8, 6, 2, 3, 3), u8(99), u8(130), make=node, **window)


@pytest.mark.parametrize("columns", [(), (7,)])
def test_matrix_products(columns):
    (a, a_scale, a_zero), bias = activation(u8, 2, 5, 24), random(7)
    b, b_scale, b_zero = weights(24, 7), scales(*columns), codes(i8, *columns, bits=3)
    check("MatMulInteger", a, b, a_zero, b_zero, make=node)
    check("QLinearMatMul", a, a_scale, a_zero, b, b_scale, b_zero, *parameters(u8, 0.1), make=node)
    check("MatMulIntegerToFloat", a, b, a_scale, b_scale, a_zero, b_zero, bias)
    check("MatMulIntegerToFloat", a, Given(weights(2, 24, 7)), a_scale, b_scale)
    check("DynamicQuantizeMatMul", Given(random(2, 5, 24)), b, b_scale, b_zero, bias)
    check("DynamicQuantizeMatMul", Given(random(24)), b, b_scale)


def test_parameters_for_each_row():
    a, b, a_zero, b_zero = codes(u8, 2, 5, 5), codes(i8, 2, 5, 5), codes(u8, 2, 5, 1), codes(i8, 2, 1, 5)
    (y,) = run(*one_node(node, "MatMulInteger", Given(a), b, a_zero, b_zero))
    assert_same(y, (a.astype(i32) - a_zero) @ (b.astype(i32) - b_zero))
    (y,) = run(*one_node(node, "MatMulInteger", Given(a[0]), b[0], a_zero[0, :, 0], b_zero[0, 0]))
    assert_same(y, (a[0].astype(i32) - a_zero[0]) @ (b[0].astype(i32) - b_zero[0]))


def test_a_product_of_8_bit_floats():
    a, b = (random(5, 8) * 2).round().astype(float8_e4m3fn), (random(8, 3) * 2).round().astype(float8_e5m2)
    operands = Given(a), f32(0.5), a.dtype.type(0), b, f32(0.25), b.dtype.type(0), f32(2), a.dtype.type(0)
    assert_same(
        run(*one_node(node, "QLinearMatMul", *operands))[0], (a.astype(f32) @ b.astype(f32) / 16).astype(a.dtype)
    )


@each_sign
@pytest.mark.parametrize("turned", [0, 1])
def test_gemm(dtype, turned):
    a = activation(dtype, *((24, 5) if turned else (5, 24)))
    b = weights(*((7, 24) if turned else (24, 7))), scales(7), codes(i8, 7, bits=3)
    attributes = {"transA": turned, "transB": turned, "alpha": 0.7}
    check("QGemm", *a, *b, **attributes)
    check("QGemm", *a, *b, codes(i32, 5, 1, bits=12), **attributes)
    check("QGemm", *a, *b, codes(i32, 7, bits=12), *parameters(dtype, 0.1), **attributes)


@pytest.mark.parametrize("columns", [(), (48,)])
def test_attention(columns):
    x, scale, zero = activation(u8, 2, 5, 16)
    operands = x, weights(16, 48), random(48), scale, scales(*columns, around=0.005)
    zeros = zero, codes(i8, *columns, bits=3)
    check("QAttention", *operands, Given(i32([5, 3])), *zeros, num_heads=2)
    past = Given(random(2, 2, 2, 3, 8))
    check("QAttention", *operands, None, *zeros, past, outputs="y present", num_heads=2, unidirectional=1)


@pytest.mark.parametrize("has_segments", [False, True])
def test_embeddings(has_segments):
    ids, mask = Given(i32([[3, 19, 0], [7, 7, 1]])), Given(i32([[1, 1, 1], [1, 0, 0]]))
    tables = [codes(u8, *shape, seed=i) for i, shape in enumerate([(20, 8), (4, 8), (2, 8), (8,), (8,)])]
    steps, zeros = map(list, zip(*(parameters(u8, seed=i) for i in range(5)), strict=True))
    if not has_segments:
        tables[2] = steps[2] = zeros[2] = None
    segments = Given(i32([[0, 0, 1], [1, 0, 1]])) if has_segments else None
    check("QEmbedLayerNormalization", ids, segments, *tables, mask, *steps, *zeros, outputs="y lengths")


@pytest.mark.parametrize("shape", [(2,), (2, 24)])
def test_lstm(shape):
    """The first step is from a state of zeros, so only the later ones miss onnxruntime's rounding of the state."""
    w, r, zero = weights(2, 10, 24), weights(2, 6, 24), np.zeros(shape, i8)
    rest = random(2, 48), None, None, None, random(2, 18), scales(*shape, around=0.01), zero, scales(*shape) / 2, zero
    for steps, tolerance in (1, 2e-5), (7, 1e-2):
        attributes = {"outputs": "y h c", "hidden_size": 6, "direction": "bidirectional"}
        check("DynamicQuantizeLSTM", Given(random(steps, 3, 10)), w, r, *rest, tolerance=tolerance, **attributes)


def packed(k, n, bits, block):
    blocks = -(-k // block)
    attributes = {"K": k, "N": n, "bits": bits, "block_size": block}
    return codes(u8, n, blocks, block * bits // 8), scales(n, blocks), codes(u8, n, -(-blocks * bits // 8)), attributes


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(("k", "block"), [(64, 16), (80, 32), (20, 128)])
def test_matmul_nbits(bits, k, block):
    b, steps, zeros, attributes = packed(k, 5, bits, block)
    check("MatMulNBits", Given(random(k)), b, steps, **attributes)
    check("MatMulNBits", Given(random(2, 3, k)), b, steps.ravel(), zeros.ravel(), None, random(5), **attributes)
    x = Given(random(3, k).astype(np.float16))
    check("MatMulNBits", x, b, steps.astype(np.float16), zeros, tolerance=2e-3, **attributes)


def test_matmul_nbits_with_float_zeros_or_groups():
    (b, steps, zeros, attributes), x = packed(64, 5, 4, 16), Given(random(3, 64))
    groups = np.random.default_rng(0).permutation(64).astype(i32) // 16
    check("MatMulNBits", x, b, steps, random(5, 4) + 8, **attributes)
    check("MatMulNBits", x, b, steps, None, groups, **attributes)
    # With groups, onnxruntime passes over zero points that are packed, so it gets them as floats.
    floats = np.stack([zeros & 15, zeros >> 4], -1).reshape(5, 4).astype(f32)
    ours, theirs = (one_node(microsoft, "MatMulNBits", x, b, steps, z, groups, **attributes) for z in (zeros, floats))
    assert_agrees(run(*ours)[0], reference(theirs[0], x.array)[0])


ROWS = Given([[3, 0, -1], [17, 17, -20]])


@pytest.mark.parametrize("dtype", [int4, uint4])
@pytest.mark.parametrize(("gathered", "blocked"), [(0, 2), (1, 0), (1, 1), (2, -1), (0, 1)])
def test_gathers_of_4_bit_blocks(dtype, gathered, blocked):
    shape = [20, 21, 40]
    table = codes(dtype, *shape)
    shape[blocked] = -(-shape[blocked] // 16)
    attributes = {"gather_axis": gathered, "quantize_axis": blocked, "block_size": 16}
    for zeros in (None, codes(dtype, *shape)):
        check("GatherBlockQuantized", table, ROWS, scales(*shape), zeros, **attributes)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_gathers_of_bytes(bits):
    table, attributes = codes(u8, 20, 6 * bits), {"bits": bits, "block_size": 16}
    check("GatherBlockQuantized", table, ROWS, scales(20, 3), **attributes)
    check("GatherBlockQuantized", table, Given(i32(4)), scales(20, 3).astype(np.float16), tolerance=1e-3, **attributes)
    check("GatherBlockQuantized", table, ROWS, scales(20, 3), codes(u8, 20, -(-3 * bits // 8)), **attributes)


@pytest.mark.parametrize("table", [codes(int4, 300, 64), codes(u8, 300, 32)])
def test_a_gathered_table_is_never_unpacked_whole(table):
    proto, arguments = one_node(microsoft, "GatherBlockQuantized", table, ROWS, scales(300, 2), block_size=32)
    assert load(proto).explain(*arguments).constant_bytes < 300 * 64 * 0.75


def with_length(n):
    """Operators whose first input has a length of n."""
    b, steps, zeros, sizes = packed(48, 5, 4, 16)
    x, result = activation(u8, 2, n, 16), parameters(u8, 0.1, seed=1)
    w, ids = (weights(16, 48), scales(48), np.zeros(48, i8)), Given(np.arange(n)[None] % 20)
    state = weights(1, 16, 16), weights(1, 4, 16), *[None] * 5, *[scales(1, around=0.005), i8([0])] * 2
    return {
        "blocks": one_node(node, "DequantizeLinear", x[0], Given(scales(2, n, 2)), axis=2, block_size=8),
        "rows": one_node(node, "QuantizeLinear", Given(random(2, n)), Given(scales(n)), Given(codes(u8, n))),
        "dynamic": one_node(microsoft, "DynamicQuantizeMatMul", Given(random(2, n, 16)), *w),
        "matmul": one_node(node, "QLinearMatMul", *x, *w, *result),
        "conv": one_node(node, "QLinearConv", *activation(u8, 1, 2, n), weights(3, 2, 3), x[1], i8(0), *result),
        "gemm": one_node(microsoft, "QGemm", *activation(u8, n, 16), *w, codes(i32, 48, bits=9)),
        "add": one_node(microsoft, "QLinearAdd", *x, *activation(u8, n, 1), *result),
        "concat": one_node(microsoft, "QLinearConcat", *result, *x, *x, axis=2),
        "pool": one_node(microsoft, "QLinearGlobalAveragePool", *x, *result, channels_last=1),
        "attention": one_node(microsoft, "QAttention", x[0], w[0], random(48), x[1], w[1] / 4, None, x[2], num_heads=2),
        "lstm": one_node(microsoft, "DynamicQuantizeLSTM", Given(random(n, 1, 16)), *state, hidden_size=4),
        "nbits": one_node(microsoft, "MatMulNBits", Given(random(1, n, 48)), b, steps, zeros, **sizes),
        "int4": one_node(microsoft, "GatherBlockQuantized", codes(int4, 20, 24), ids, scales(20, 2), block_size=16),
        "bytes": one_node(microsoft, "GatherBlockQuantized", codes(u8, 20, 16), ids, scales(20, 2), block_size=16),
    }


@pytest.mark.parametrize("name", with_length(1))
def test_no_length_is_pinned(name):
    proto, _ = with_length(1)[name]
    loaded = load(proto)
    for n in range(40, 46):
        _, arguments = with_length(n)[name]
        ours, theirs = results_of(loaded, arguments)[0], reference(proto, *arguments)[0]
        assert_agrees(ours, theirs, 0.003, 1e-2 if name == "lstm" else 2e-5)
    reasons = [axis.pinned_by for axis in loaded.explain(*arguments).free_axes]
    assert reasons and all(not reason or "cost" in reason for reason in reasons), reasons


A, B, RESULT = activation(u8, 3, 8), (weights(8, 4), f32(1), i8(0)), parameters(u8)
X, (PACKED, STEPS, ZEROS, SIZES) = Given(random(3, 32)), packed(32, 5, 4, 16)
MISTAKES = [
    ("QGemm", [X, *A[1:], *B], {}, "its A must hold i8 or u8"),
    ("QGemm", [*A[:2], i8(0), *B], {}, "its A: its zero point is i8, but its codes are u8"),
    (
        "QGemm",
        [*A, B[0], scales(8), i8(0)],
        {},
        r"scale \[8\] should hold one number, or one for each column of \[8,4\]",
    ),
    ("QGemm", [*A, B[0], scales(8, 1), i8(0)], {}, "one for each column"),
    ("QGemm", [*A, *B, random(4)], {}, "bias must hold i32"),
    ("QGemm", [*A, *B, codes(i32, 2, 1, 4)], {}, "does not broadcast"),
    ("QGemm", [*A, *B, None, f32(1)], {}, "come only together"),
    ("QGemm", [*A, *B, None, f32(1), f32(0)], {}, "zero point must be i8 or u8"),
    ("QLinearSigmoid", [A[0], scales(8), A[2], *RESULT], {}, r"scale \[8\] should be one number"),
    ("QLinearLeakyRelu", [*A, *RESULT], {"beta": 1.0}, "the attribute 'beta' is not supported"),
    ("QLinearConcat", [*RESULT, *A, A[0]], {"axis": 0}, "three inputs for each part"),
    ("QLinearGlobalAveragePool", [*A, *RESULT], {}, "has no spatial axis"),
    ("MatMulNBits", [X, PACKED, STEPS], SIZES | {"bits": 3}, "bits=3 is not supported"),
    ("MatMulNBits", [X, PACKED, STEPS], SIZES | {"weight_prepacked": 1}, "weight_prepacked=1 is not supported"),
    ("MatMulNBits", [X, PACKED, STEPS], SIZES | {"K": 30}, "should have K=30 columns"),
    ("MatMulNBits", [X, PACKED, STEPS], SIZES | {"N": 4}, r"B \[5,2,8\] should hold 4 rows of 16"),
    ("MatMulNBits", [X, PACKED, STEPS], SIZES | {"N": 1 << 62}, "no tensor has the sizes"),
    ("MatMulNBits", [X, PACKED, STEPS], SIZES | {"block_size": 0}, "block_size is 0"),
    ("MatMulNBits", [X, PACKED, STEPS[:, :1]], SIZES, "scales .* should hold 5 rows of 2"),
    ("MatMulNBits", [X, PACKED, STEPS, codes(u8, 5, 2)], SIZES, "zero_points .* should hold 5 rows of 1"),
    ("MatMulNBits", [X, PACKED, STEPS, None, np.zeros(8, i32)], SIZES, "g_idx should be a list of 32 integers"),
    ("MatMulNBits", [X, PACKED, STEPS, None, np.full(32, 2, i32)], SIZES, "out of range"),
    ("MatMulNBits", [X, PACKED, STEPS, None, None, random(3, 5)], SIZES, r"bias \[3,5\] should be \[5\]"),
    ("GatherBlockQuantized", [codes(i8, 20, 16), ROWS, scales(20, 1)], {"bits": 8}, "data must be u8"),
    ("GatherBlockQuantized", [codes(u8, 20, 16), ROWS, scales(20, 2)], {}, r"scales \[20,2\] should be \[20,1\]"),
    ("GatherBlockQuantized", [codes(u8, 20, 16), ROWS, scales(1, 16)], {"quantize_axis": 0}, "on the last axis"),
    ("GatherBlockQuantized", [codes(int4, 4, 16), ROWS, scales(4, 1)], {}, "out of range"),
]


@pytest.mark.parametrize(("op", "operands", "attributes", "message"), MISTAKES)
def test_a_mistake_is_named(op, operands, attributes, message):
    with pytest.raises(rb.Error, match=message):
        run(*one_node(microsoft, op, *operands, **attributes))
