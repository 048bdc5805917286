"""Attributes, opsets and shapes that ONNX's node tests leave out. onnxruntime or NumPy gives the answers."""

import numpy as np
import pytest

from onnx_models import model, node, port, random, reference, write_case

IMAGE = random(2, 4, 7, 10)
BYTES = (IMAGE * 40 + 128).clip(0, 255).astype(np.uint8)
SEQUENCES = random(5, 3, 4)
ZEROS = np.zeros((1, 1, 2, 1), np.float32)
REGIONS = np.float32([[0, 0, 19, 13], [3.5, 2, 6, 12], [-4, -6, 30, 9], [5, 5, 5, 5]])


def case(opset, op, x, *weights, result=None, outputs="y", **attributes):
    """One node, whose first input is the model's. A weight of None is left out."""
    names = ["" if weight is None else f"w{index}" for index, weight in enumerate(weights)]
    only = node(op, " ".join(["x", *names]), outputs, **attributes)
    given = {name: weight for name, weight in zip(names, weights, strict=True) if name}
    ports = [port(name, None, result or x.dtype) for name in outputs.split() if name != "unused"]
    return model([only], [port("x", x.shape, x.dtype)], ports, given, opset), x


def recurrence(op, gates, *more, outputs="y h", **attributes):
    weights = [random(2, gates * 6, 4), random(2, gates * 6, 6) / 2, random(2, gates * 12)]
    rest = [np.int32([5, 2, 4]), random(2, 3, 6), *more]
    attributes |= {"hidden_size": 6, "direction": "bidirectional"}
    return case(14, op, SEQUENCES, *weights, *rest, outputs=outputs, **attributes)


def resize(sizes, x=IMAGE, coordinates="half_pixel", **attributes):
    return case(19, "Resize", x, None, None, [2, 4, *sizes], coordinate_transformation_mode=coordinates, **attributes)


def roi_align(opset, **attributes):
    sizes = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5}
    return case(opset, "RoiAlign", IMAGE, REGIONS, [1, 0, 1, 0], **sizes, **attributes)


def einsum(equation, *shapes):
    operands = [random(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    return *case(12, "Einsum", *operands, equation=equation), np.einsum(equation, *operands)


def ngrams(x, **attributes):
    attributes |= {"mode": "TF", "min_gram_length": 2, "max_gram_length": 2, "ngram_counts": [0, 0]}
    return case(9, "TfIdfVectorizer", x, result=np.float32, pool_int64s=[1, 2], ngram_indexes=[0], **attributes)


def batch_norm_per_value():
    scale, bias, mean, spread = (random(4, 7, 10, seed=seed) ** 2 + 0.5 for seed in range(4))
    expected = (IMAGE - mean) / np.sqrt(spread + np.float32(1e-5)) * scale + bias
    return *case(7, "BatchNormalization", IMAGE, scale, bias, mean, spread, spatial=0), expected


def suppression_of_no_boxes():
    boxes, scores = np.zeros((2**26, 0, 4), np.float32), np.zeros((2**26, 2**26, 0), np.float32)
    return *case(11, "NonMaxSuppression", boxes, scores, [1], result=np.int64), np.zeros((0, 3), np.int64)


def resize_of_no_images():
    x = np.zeros((0, 2**40), np.float32)
    return *case(19, "Resize", x, None, None, [1], axes=[1], mode="linear", antialias=1), np.zeros((0, 1), np.float32)


CASES = {
    "suppression_of_no_boxes": suppression_of_no_boxes(),
    "resize_of_no_images": resize_of_no_images(),
    "slice_backward_to_nothing": case(17, "Slice", random(10), [0], [5], [0], [-1]),
    "slice_backward_of_nothing": case(17, "Slice", random(0, 3), [-1], [-(2**63)], [0], [-1]),
    "slice_with_the_largest_step": case(17, "Slice", random(5), [1], [2**63 - 1], [0], [2**63 - 1]),
    "squeeze_with_axes_left_out": (*case(17, "Squeeze", IMAGE[:1, :, :1], None), IMAGE[0, :, 0]),
    "clip_with_crossed_bounds": case(17, "Clip", random(1, 3, 1, 1), np.float32(2), np.float32(1)),
    "hardmax_tie_on_a_negative_axis": case(17, "Hardmax", np.float32([[3, 3], [3, 2]]), axis=-2),
    "split_into_empty_parts": case(17, "Split", random(4), [0, 4, 0], outputs="a b c"),
    "pad_wraps_more_than_once": (
        *case(19, "Pad", random(3), [4, 5], mode="wrap"),
        np.pad(random(3), (4, 5), "wrap"),
    ),
    "gemm_of_nothing_scales_its_bias": (
        *case(17, "Gemm", random(2, 0), random(0, 4), random(2, 4), beta=2.0),
        2 * random(2, 4),
    ),
    "lstm_uneven_lengths": recurrence("LSTM", 4, random(2, 3, 6, seed=1), random(2, 18), outputs="y h c"),
    "lstm_clipped_and_coupled": recurrence("LSTM", 4, clip=0.7, input_forget=1),
    "gru_uneven_lengths": recurrence("GRU", 3),
    "gru_resets_last": recurrence("GRU", 3, linear_before_reset=1),
    "gru_activations": recurrence(
        "GRU",
        3,
        activations=["HardSigmoid", "Softsign", "Sigmoid", "LeakyRelu"],
        activation_alpha=[0.3, 0.1],
        activation_beta=[0.4],
    ),
    "rnn_activations": recurrence("RNN", 1, activations=["Relu", "Tanh"]),
    "upsample_7": case(7, "Upsample", IMAGE, scales=[1.0, 1.0, 2.0, 1.5]),
    "upsample_9_linear": case(9, "Upsample", IMAGE, np.float32([1, 1, 2, 3]), mode="linear"),
    "resize_10_shrinks": case(10, "Resize", IMAGE, np.float32([1, 1, 0.6, 0.7])),
    "resize_11_empty_inputs": case(11, "Resize", IMAGE, np.float32([]), np.float32([]), [2, 4, 9, 5], mode="linear"),
    "resize_as_pytorch_nearest": resize([21, 15], coordinates="asymmetric", nearest_mode="floor"),
    "resize_by_an_inexact_scale": case(
        13,
        "Resize",
        IMAGE,
        None,
        np.float32([1, 1, 1.2, 0.6]),
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
    ),
    "resize_nearest_bytes": resize([10, 13], BYTES),
    "resize_to_one_cell": resize([1, 4], coordinates="pytorch_half_pixel", mode="linear"),
    "resize_antialiased": resize([3, 13], mode="cubic", antialias=1, exclude_outside=1),
    "roi_align_10_adaptive": roi_align(10),
    "roi_align_16_adaptive": roi_align(16),
    "roi_align_adaptive_max": roi_align(10, mode="max"),
    "max_roi_pool": case(
        13,
        "MaxRoiPool",
        IMAGE,
        np.float32([[1, 0, 1, 19, 13], [0, -5, 3, 7, 30], [1, 40, 2, 50, 6]]),
        pooled_shape=[2, 3],
        spatial_scale=0.5,
    ),
    "tf_idf_weighted": case(
        13,
        "TfIdfVectorizer",
        np.int32([[1, 2, 1, 3, 2], [3, 3, 1, 2, 2]]),
        result=np.float32,
        mode="TFIDF",
        min_gram_length=1,
        max_gram_length=2,
        max_skip_count=1,
        pool_int64s=[1, 3, 1, 2, 3, 2],
        ngram_counts=[0, 2],
        ngram_indexes=[2, 0, 3, 1],
        weights=[0.5, 2.0, 3.0, 7.0],
    ),
    "grid_sample_16_far_outside": case(16, "GridSample", IMAGE, random(2, 5, 3, 2) * 3, padding_mode="reflection"),
    "grid_sample_cubic_reflected": case(
        20, "GridSample", IMAGE, random(2, 5, 3, 2), mode="cubic", padding_mode="reflection", align_corners=1
    ),
    "max_pool_indices": case(
        12,
        "MaxPool",
        IMAGE,
        outputs="unused y",
        result=np.int64,
        kernel_shape=[3, 2],
        strides=[2, 3],
        pads=[1, 0, 1, 1],
        dilations=[1, 2],
        ceil_mode=1,
    ),
    "lp_pool_overhangs": case(18, "LpPool", IMAGE, kernel_shape=[2, 3], strides=[2, 3], ceil_mode=1, p=3),
    "global_lp_pool": case(13, "GlobalLpPool", IMAGE, p=3),
    "lp_norm_of_negatives": case(13, "LpNormalization", IMAGE, p=1, axis=1),
    "hardmax_11_joins_the_later_axes": case(11, "Hardmax", IMAGE),
    "gather_nd_negative": case(13, "GatherND", IMAGE, [[[-1, 2], [0, -7]], [[3, 6], [1, 1]]], batch_dims=1),
    "scatter_nd_negative": case(16, "ScatterND", IMAGE, [[-1, 2, -3], [1, 2, 4]], random(2, 10), reduction="add"),
    "scatter_covers_the_front": case(13, "ScatterElements", IMAGE, [[[[3, -1]], [[0, 5]]]], random(1, 2, 1, 2), axis=3),
    "conv_integer_grouped": case(
        13, "ConvInteger", BYTES, BYTES[:, :2, :3, :3], np.uint8(120), np.uint8(7), result=np.int32, group=2
    ),
    "dft_padded_onesided": case(17, "DFT", random(2, 7, 3, 1), np.int64(10), onesided=1),
    "dft_cropped_inverse": case(17, "DFT", random(2, 3, 7, 2), np.int64(5), axis=2, inverse=1),
    "det_pivots": case(13, "Det", random(3, 6, 6)),
    "det_singular": case(13, "Det", np.float32([[0, 1, 2], [0, 3, 4], [0, 5, 7]])),
    "einsum_three_operands": einsum("ab,bcd,da->c", (2, 3), (3, 4, 5), (5, 2)),
    "einsum_broadcast_ellipsis": einsum("...ij,...jk", (2, 1, 3, 4), (5, 4, 2)),
    "einsum_diagonal_and_outer": einsum("iji,k->kj", (3, 2, 3), (4,)),
    "einsum_capitals_come_first": einsum("aB", (2, 3)),
    "l2_of_integers_does_not_wrap": (*case(13, "ReduceL2", np.int32([50000, 60000])), np.int32([78102])),
    "pow_f16_keeps_an_odd_exponent": (*case(15, "Pow", np.float16([-1]), [2049]), np.float16([-1])),
    "attention_23_broadcasts_its_mask": (
        *case(23, "Attention", ZEROS[:, :, :1], ZEROS, np.float32([[[[2], [6]]]]), [[True]]),
        np.float32([[[[4]]]]),
    ),
    "attention_with_a_scalar_mask": (
        *case(24, "Attention", ZEROS[:, :, :1], ZEROS, np.float32([[[[2], [6]]]]), True),
        np.float32([[[[4]]]]),
    ),
    "batch_norm_7_per_value": batch_norm_per_value(),
    "layer_norm_f16_does_not_overflow": (
        *case(17, "LayerNormalization", np.float16([400, -400] * 32), np.ones(64, np.float16)),
        np.float16([1, -1] * 32),
    ),
}


@pytest.fixture(scope="module")
def verdicts(rabbet, tmp_path_factory):
    root = tmp_path_factory.mktemp("operators")
    return rabbet.verdicts(
        [write_case(root / name, m, [x], known or reference(m, x)) for name, (m, x, *known) in CASES.items()]
    )


@pytest.mark.parametrize("name", CASES)
def test_matches(verdicts, name):
    assert verdicts[name].startswith("PASS"), verdicts[name]


@pytest.mark.parametrize(
    ("refused", "message"),
    [
        (case(13, "GatherND", IMAGE, [[0, 4]]), "out of range"),
        (case(13, "ScatterND", IMAGE, [[0, 1]], random(1, 7)), "its updates [1,7] should be [1,7,10]"),
        (case(13, "Resize", IMAGE, None, np.float32([1, 2])), "2 scales for 4 axes"),
        (case(13, "Resize", IMAGE, None, np.float32([1, 1, 1, np.nan])), "cannot be resized"),
        (case(13, "Resize", IMAGE), "it needs scales or sizes"),
        (case(13, "DepthToSpace", IMAGE, blocksize=0), "its blocksize is 0, but must be positive"),
        (case(12, "Einsum", IMAGE, equation="ab->a"), "the term 'ab' does not fit [2,4,7,10]"),
        (case(12, "Einsum", IMAGE, equation="abcd->e"), "has an impossible result"),
        (case(16, "GridSample", IMAGE, random(2, 3, 3, 3)), "its grid [2,3,3,3] does not fit"),
        (case(23, "Attention", IMAGE, random(2, 3, 7, 10), random(2, 3, 7, 10)), "4 heads cannot share 3 evenly"),
        (case(14, "CumSum", IMAGE, np.float32(np.nan)), "input 1 should be an integer, but is f32[]"),
        (case(11, "TopK", IMAGE, np.float32([1e30])), "input 1 should be an integer, but is f32[1]"),
        (case(20, "DFT", random(1, 4, 2), 2**40), "its signal: f32[2199023255552] takes more than"),
        (roi_align(16, sampling_ratio=2**18), "its samples: f32[6597069766656] takes more than"),
        (case(13, "LRN", IMAGE, size=2**40), "its window: u8[1099511627776] takes more than"),
        (case(12, "MaxPool", IMAGE, kernel_shape=[2**20] * 2, pads=[2**19] * 4), "its window: u8[1099511627776]"),
        (resize([2**26, 2**26], mode="cubic"), "its result: f32[36028797018963968] takes more than"),
        (case(11, "Det", np.zeros((0, 2**21, 2**21), np.float32)), "(max_nodes)"),
        (case(11, "Unique", np.zeros((2**40, 0), np.float32), axis=0), "its inverse indices: i64[1099511627776]"),
        (ngrams(np.zeros((0, 2**40), np.int64), max_skip_count=2**40), "(max_nodes)"),
        (case(12, "Einsum", *[random(2**10)] * 8, equation="a,b,c,d,a,b,c,d->"), "its product: f32[1099511627776]"),
        (recurrence("RNN", 1, activations=["Relu", "Wave"]), "the activation 'Wave' is not supported"),
        (recurrence("LSTM", 4, None, random(2, 24)), "its P [2,24] should be [2,18]"),
        (recurrence("LSTM", 3), "its W [2,18,4] should be [2,24,4]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refuses_by_name(rabbet, save, refused, message):
    proto, x = refused
    assert message in rabbet.refuses("run", save("model.onnx", proto), save("x.npy", x))
