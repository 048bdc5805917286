"""The operators that onnxruntime's optimiser writes, against onnxruntime, or NumPy where its CPU has no kernel."""

import math
import os

import numpy as np
import pytest

import rabbet as rb
from decoder_models import microsoft, with_microsoft
from onnx_models import model, node, port, random, reference, relative_error

erf = np.vectorize(math.erf)


def integers(*values):
    return np.array(values, np.int32)


def flags(*shape):
    """Each row keeps its first key."""
    return ((random(*shape) > -0.5) | (np.arange(shape[-1]) == 0)).astype(np.int32)


@pytest.fixture
def check(save):
    """An input that is None is left out. Shapes stand for random floats."""

    def run(op, *given, outputs="y", expected=None, make=microsoft, opset=17, **attributes):
        arrays = {
            f"in{i}": random(*x, seed=i) if isinstance(x, tuple) else x for i, x in enumerate(given) if x is not None
        }
        names = " ".join(f"in{i}" * (x is not None) for i, x in enumerate(given))
        ports = [port(name, x.shape, x.dtype) for name, x in arrays.items()]
        results = [port(name, None, np.int32 if name == "lengths" else np.float32) for name in outputs.split()]
        proto = with_microsoft(model([make(op, names, outputs, **attributes)], ports, results, opset=opset))
        loaded = rb.load(save("model.onnx", proto), device=os.environ.get("RABBET_TEST_DEVICE", "cpu"), tune="off")
        got = loaded(*arrays.values())
        wanted = expected(*arrays.values()) if expected else reference(proto, *arrays.values())
        for ours, theirs in zip(got if isinstance(got, tuple) else [got], wanted, strict=True):
            assert (
                relative_error(np.asarray(ours.to("cpu")), theirs.astype(str(np.asarray(ours.to("cpu")).dtype))) < 2e-5
            )

    return run


def test_the_gelu_family(check):
    for op in ("Gelu", "FastGelu", "QuickGelu"):
        check(op, (2, 3, 8))
    for op in ("BiasGelu", "FastGelu"):
        check(op, (2, 3, 8), (8,))
    check("QuickGelu", (5,), alpha=1.0)

    def gated(x, bias):
        left, right = np.split(x + bias, 2, -1)
        return [left * right * (1 + erf(right / 2**0.5)) / 2]

    def dense(x, weights, bias):
        y = x @ weights + bias
        return [y * (1 + np.tanh((2 / np.pi) ** 0.5 * (y + 0.044715 * y**3))) / 2]

    check("BiasSplitGelu", (2, 3, 8), (8,), expected=gated)
    check("GemmFastGelu", (2, 3, 8), (8, 5), (5,), expected=dense)
    check("BiasAdd", (2, 3, 8), (8,), (2, 3, 8), expected=lambda x, bias, skip: [x + bias + skip])


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("Relu", []),
        ("Tanh", []),
        ("Sigmoid", []),
        ("LeakyRelu", [0.3]),
        ("Clip", [-1.0, 2.0]),
        ("HardSigmoid", [0.1, 0.4]),
    ],
)
def test_a_convolution_with_its_activation(check, name, parameters):
    options = {"activation": name, "pads": [1, 0, 1, 2], "group": 2} | (
        {"activation_params": parameters} if parameters else {}
    )
    check("FusedConv", (2, 4, 5, 6), (6, 2, 3, 3), (6,), **options)
    check("FusedConv", (2, 4, 5, 6), (6, 2, 3, 3), None, (2, 6, 5, 6), **options)


def test_a_convolution_with_channels_last(check):
    def convolved(x, filters, bias):
        windows = np.lib.stride_tricks.sliding_window_view(x, (2, 3), axis=(1, 2))[:, ::2]
        return [np.einsum("nhwcyx,fyxc->nhwf", windows, filters) + bias]

    check("NhwcConv", (2, 7, 6, 4), (5, 2, 3, 4), (5,), strides=[2, 1], expected=convolved)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [(name, {}) for name in ("Relu", "Softplus", "Softsign", "Tanh")]
    + [(name, {"alpha": 0.3}) for name in ("Elu", "LeakyRelu", "ThresholdedRelu")]
    + [("HardSigmoid", {"alpha": 0.1, "beta": 0.4}), ("Selu", {"alpha": 1.5, "gamma": 2.0})],
)
def test_a_gemm_with_its_activation(check, name, parameters):
    own = {f"activation_{key}": value for key, value in parameters.items()}
    check("FusedGemm", (3, 4), (5, 4), (5,), transB=1, alpha=0.5, beta=2.0, activation=name, **own)


def test_a_product_of_transposed_operands(check):
    check("FusedMatMul", (2, 4, 3), (2, 5, 4), transA=1, transB=1, alpha=0.5)
    check("TransposeMatMul", (3, 4), (5, 4), transB=1)
    check("FusedMatMul", (3, 2, 6, 4), (5, 2, 6, 4), transBatchA=1, transBatchB=1, transB=1)


@pytest.mark.parametrize("skip", [(2, 3, 8), (1, 3, 8), (3, 8)])
def test_norms_with_a_skip(check, skip):
    check("SkipLayerNormalization", (2, 3, 8), skip, (8,), (8,), (8,), outputs="y   sum")
    check("SkipLayerNormalization", (2, 3, 8), skip, (8,), epsilon=0.5)
    check("SkipSimplifiedLayerNormalization", (2, 3, 8), skip, (8,), (8,), outputs="y   sum")


def test_an_embedding_with_its_norm(check):
    ids, kinds, mask = integers([3, 1, 4], [1, 5, 0]), integers([0, 1, 1], [0, 0, 1]), integers([1, 1, 0], [1, 1, 1])
    tables = (6, 8), (7, 8)
    check("EmbedLayerNormalization", ids, kinds, *tables, (2, 8), (8,), (8,), mask, outputs="y lengths sum")
    check(
        "EmbedLayerNormalization", ids, None, *tables, None, (8,), (8,), mask, integers([4, 5, 6]), outputs="y lengths"
    )


@pytest.mark.parametrize("skip", [(2, 3, 4, 6), (2, 1, 1, 6), (2, 6)])
def test_group_norms(check, skip):
    def normalized(x, gain, bias):
        groups = x.reshape(2, -1, 2, 3)
        groups = (groups - groups.mean((1, 3), keepdims=True)) / np.sqrt(groups.var((1, 3), keepdims=True) + 1e-5)
        return groups.reshape(x.shape) * gain + bias

    def with_skip(x, gain, beta, other, bias):
        total = x + other.reshape(2, *(other.shape[1:-1] or (1, 1)), 6) + bias
        y = normalized(total, gain, beta)
        return [y / (1 + np.exp(-y)), total]

    def planar(x, *rest):
        return [normalized(x.transpose(0, 2, 3, 1), *rest).transpose(0, 3, 1, 2)]

    check(
        "SkipGroupNorm",
        (2, 3, 4, 6),
        (6,),
        (6,),
        skip,
        (6,),
        outputs="y sum",
        groups=2,
        activation=1,
        expected=with_skip,
    )
    check("GroupNorm", (2, 6, 3, 4), (6,), (6,), groups=2, activation=0, channels_last=0, expected=planar)


MASKS = {"none": None, "lengths": integers(7, 4), "keys": flags(2, 7), "pairs": flags(2, 3, 7)}


@pytest.mark.parametrize("mask", [*MASKS.values(), integers(7, 5, 2, 1)], ids=[*MASKS, "ends and starts"])
@pytest.mark.parametrize("options", [{}, {"unidirectional": 1, "scale": 0.2, "mask_filter_value": -3.0}], ids=str)
def test_attention_with_its_projection(check, mask, options):
    past = (2, 2, 2, 4, 4)
    check("Attention", (2, 3, 8), (8, 24), (24,), mask, past, outputs="y present", num_heads=2, **options)
    if mask is None or mask.ndim < 3:
        bias = (1, 2, 7, 7)
        check(
            "Attention",
            (2, 7, 8),
            (8, 20),
            (20,),
            mask,
            None,
            bias,
            num_heads=2,
            qkv_hidden_sizes=[4, 4, 12],
            **options,
        )


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_multi_head_attention(check, mask):
    check("MultiHeadAttention", (2, 3, 8), (2, 7, 8), (2, 7, 12), (28,), mask, (2, 1, 3, 7), num_heads=2)
    check("MultiHeadAttention", (2, 3, 8), (2, 2, 7, 4), (2, 2, 7, 4), (24,), mask, num_heads=2)
    new, past = [(2, 3, 8)] * 3, [(2, 2, 4, 4)] * 2
    check("MultiHeadAttention", *new, (24,), mask, None, *past, outputs="y keys values", num_heads=2, unidirectional=1)


def test_multi_head_attention_packs_head_by_head(check):
    def attended(q, k, v):
        weights = np.exp(np.einsum("bshd,bthd->bhst", q, k) / 2)
        return [np.einsum("bhst,bthd->bshd", weights / weights.sum(3, keepdims=True), v).reshape(2, 3, 8)]

    check("MultiHeadAttention", (2, 3, 2, 3, 4), num_heads=2, expected=lambda x: attended(*np.moveaxis(x, 3, 0)))
    check(
        "MultiHeadAttention",
        (2, 3, 8),
        (2, 5, 2, 2, 4),
        num_heads=2,
        expected=lambda q, x: attended(q.reshape(2, 3, 2, 4), *np.moveaxis(x, 3, 0)),
    )


def test_old_spellings(check):
    check("LayerNormalization", (2, 3, 8), (8,), (8,), make=node, opset=11)
    check("ImageScaler", (2, 3, 2, 2), make=node, opset=7, scale=0.5, bias=[1.0, 2.0, 3.0])
    for mode in ("linear", "cubic", "nearest"):
        scales = np.array([1, 1, 1.5, 0.6], np.float32)
        check(
            "Resize", (1, 2, 3, 7), None, scales, make=node, mode=mode, coordinate_transformation_mode="align_corners"
        )


def test_unpooling_counts_its_indices_in_the_stated_shape(check):
    def placed(x, indices, shape):
        y = np.zeros(shape)
        y.flat[indices.ravel()] = x.ravel()
        return [y]

    indices, shape = np.array([[[[6, 2]], [[15, 23]]]]), np.array([1, 2, 3, 5])
    check("MaxUnpool", (1, 2, 1, 2), indices, shape, make=node, kernel_shape=[2, 2], strides=[2, 2], expected=placed)


def test_what_is_not_implemented_is_refused_by_name(check):
    with pytest.raises(rb.Error, match="do_rotary"):
        check("Attention", (2, 3, 8), (8, 24), (24,), num_heads=2, do_rotary=1)
    with pytest.raises(rb.Error, match="Mish"):
        check("FusedGemm", (3, 4), (4, 5), activation="Mish")
    with pytest.raises(rb.Error, match="activation_params"):
        check("FusedConv", (1, 1, 2, 2), (1, 1, 1, 1), activation="Clip")


@pytest.mark.parametrize("fill", [-1e4, -3.4e38])
def test_a_row_that_f16_attention_masks_whole_stays_finite(save, fill):
    x, mask = random(2, 3, 16).astype(np.float16), np.int32([[0, 1, 1], [0, 0, 0]])
    layer = microsoft("MultiHeadAttention", "x x x  mask", num_heads=2, mask_filter_value=fill)
    ports = [port("x", x.shape, np.float16), port("mask", mask.shape, np.int32)]
    proto = with_microsoft(model([layer], ports, [port("y", None, np.float16)]))
    loaded = rb.load(save("model.onnx", proto), device=os.environ.get("RABBET_TEST_DEVICE", "cpu"), tune="off")
    assert relative_error(np.asarray(loaded(x, mask).to("cpu")), reference(proto, x, mask)[0]) < 5e-3


def test_a_skip_norm_gives_its_statistics(check):
    def expected(x, skip, gain):
        mean = (x + skip).mean(-1, keepdims=True)
        scale = ((x + skip).var(-1, keepdims=True) + 1e-12) ** -0.5
        return [(x + skip - mean) * scale * gain, mean, scale]

    check("SkipLayerNormalization", (2, 3, 8), (2, 3, 8), (8,), outputs="y mean scale", expected=expected)


@pytest.mark.parametrize("activation", ["ScaledTanh", "ParametricSoftplus"])
def test_a_fused_gemm_takes_the_old_activations(check, activation):
    check("FusedGemm", (3, 4), (4, 5), activation=activation, activation_alpha=0.7, activation_beta=1.3)
