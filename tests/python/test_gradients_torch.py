"""The values and gradients of gradient_cases.py against PyTorch's, at ties and corners too."""

import math

import numpy as np
import pytest

import rabbet as rb
from gradient_cases import CASES, OPERATIONS, draws, fetched, placed, weighted

torch = pytest.importorskip("torch")
F = torch.nn.functional
pytestmark = pytest.mark.slow

# PyTorch's operations under Rabbet's names.
TORCH = vars(torch) | {name: getattr(F, name) for name in ("silu", "gelu", "softplus")}


def operation(function):
    TORCH[function.__name__.rstrip("_")] = function
    return function


def reduction(function):
    def reduce(x, axes=None, keepdims=False, **options):
        axes = range(x.ndim) if axes is None else np.atleast_1d(axes).tolist()
        if function is not torch.prod:
            return function(x, tuple(axes), keepdim=keepdims, **options)
        for axis in reversed(axes):
            x = x.prod(axis, keepdims)
        return x

    return reduce


def complex_transform(function):
    def transform(x, *arguments):
        y = function(x if function is torch.fft.rfft else torch.view_as_complex(x), *arguments)
        return torch.view_as_real(y) if y.is_complex() else y

    return transform


def with_factor(own, below):
    """PyTorch takes only a number for the factor."""
    return lambda x, factor: torch.where(x > 0, x, below(x) * factor) if torch.is_tensor(factor) else own(x, factor)


TORCH |= {name: reduction(getattr(torch, name)) for name in ("sum", "mean", "prod")}
TORCH |= {name: complex_transform(getattr(torch.fft, name)) for name in ("fft", "ifft", "rfft", "irfft")}
TORCH |= {
    "min": reduction(torch.amin),
    "max": reduction(torch.amax),
    "variance": lambda *arguments, **options: reduction(torch.var)(*arguments, **{"correction": 0} | options),
    "float": float,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "hard_sigmoid": lambda x: F.relu6(x + 3) / 6,  # PyTorch's own slope is rounded to f32
    "hard_swish": F.hardswish,
    "leaky_relu": with_factor(F.leaky_relu, torch.clone),
    "elu": with_factor(F.elu, torch.expm1),
    "floor_divide": lambda a, b: torch.floor(a / b),
    "trunc_divide": lambda a, b: torch.trunc(a / b),
    "atan2": lambda a, b: torch.atan2(a, b.double()),  # or PyTorch squares a u8 as one
    "fma": lambda a, b, c: a * b + c,
    "cast": lambda x, dtype: x.to(torch.int32 if dtype == "i32" else dtype),
    "cumsum": lambda x, axis=-1: x.cumsum(axis),
    "sort": lambda x, axis=-1, descending=False: x.sort(dim=axis, descending=descending, stable=True)[0],
    "top_k": torch.topk,
    "transpose": lambda x: x.mT,
    "flip": lambda x, axis: x.flip(axis),
    "contiguous": torch.clone,
    "channels_last": torch.clone,
    "slice": lambda x, axis, *bounds: x.index_select(axis, torch.arange(*bounds)),
    "take": lambda x, indices, axis=0: x[(slice(None),) * axis + (indices,)],
    "gather": lambda x, indices, axis: torch.take_along_dim(x, indices.long() % x.shape[axis], axis),
    "matvec": torch.mv,
    "singular_values": torch.linalg.svdvals,
    "softmax": lambda x, axis=-1: x.softmax(axis),
    "log_softmax": lambda x, axis=-1: x.log_softmax(axis),
}


@operation
def scatter(x, indices, updates, axis, mode="replace"):
    shape = [*x.shape[:axis], indices.shape[axis], *x.shape[axis + 1 :]]
    indices, updates = (indices % x.shape[axis]).expand(shape), updates.expand(shape)
    if mode != "replace":
        names = {"add": "sum", "multiply": "prod", "minimum": "amin", "maximum": "amax"}
        return x.scatter_reduce(axis, indices, updates, names[mode])
    for turn in range(shape[axis]):  # at once, PyTorch would give a gradient to updates that are overwritten
        x = x.scatter(axis, indices.narrow(axis, turn, 1), updates.narrow(axis, turn, 1))
    return x


def pairs(before, after):
    return [count for pair in zip(before[::-1], after[::-1], strict=True) for count in pair]


def sides(padding, count):
    return np.resize(padding, (2, count)).tolist()


@operation
def pad(x, before, after, mode="constant", value=0):
    if mode == "constant":
        return F.pad(x, pairs(before, after), value=value)
    return F.pad(x, pairs(before[1:], after[1:]), {"edge": "replicate", "wrap": "circular"}.get(mode, mode))


@operation
def svd(x):
    u, s, vt = torch.linalg.svd(x, full_matrices=False)
    return u * u, s, vt * vt, u @ vt


@operation
def conv(x, weight, padding=0, flip=False, transposed=False, **options):
    if x.shape[1] == 0:
        pytest.skip("PyTorch gives no channels for none")
    count = x.ndim - 2
    margins = pairs(*sides(padding, count))
    weight = weight.flip(list(range(2, x.ndim))) if flip else weight
    if transposed:
        return F.pad(getattr(F, f"conv_transpose{count}d")(x, weight, **options), [-n for n in margins])
    return getattr(F, f"conv{count}d")(F.pad(x, margins), weight, **options)


@operation
def max_pool(x, window, padding=0, **options):
    if not isinstance(padding, int):
        x, padding = F.pad(x, pairs(*sides(padding, x.ndim - 2)), value=-math.inf), 0
    return getattr(F, f"max_pool{x.ndim - 2}d")(x, window, padding=padding, **options)


@operation
def average_pool(x, window, count_padding=False, **options):
    if "dilation" not in options:
        return getattr(F, f"avg_pool{x.ndim - 2}d")(x, window, count_include_pad=count_padding, **options)
    box = x.new_ones(x.shape[1], 1, *window)
    return conv(x, box, groups=x.shape[1], **options) / conv(torch.ones_like(x), box, groups=x.shape[1], **options)


@operation
def resize(x, size, mode="linear", align_corners=False):
    if mode == "nearest":
        return F.interpolate(x, size)
    return F.interpolate(x, size, mode=("", "bi", "tri")[x.ndim - 3] + mode, align_corners=align_corners)


def trailing_norm(function):
    return lambda x, scale=1, bias=0, first_axis=-1, epsilon=1e-5: (
        function(x, x.shape[first_axis:], eps=epsilon) * scale + bias
    )


TORCH |= {
    "layer_norm": trailing_norm(F.layer_norm),
    "rms_norm": trailing_norm(F.rms_norm),
    "group_norm": lambda x, groups, scale=None, bias=None: F.group_norm(
        x, groups, x.new_ones(x.shape[1]) if scale is None else scale, bias
    ),
    "batch_norm_training": lambda x, scale=None, bias=None: F.batch_norm(x, None, None, scale, bias, training=True),
}


@operation
def batch_norm(x, mean, variance, scale, bias):
    """Spelled out, since PyTorch's has no gradient by the statistics."""
    return ((x.movedim(1, -1) - mean) / torch.sqrt(variance + 1e-5) * scale + bias).movedim(-1, 1)


@operation
def attention(q, k, v, mask=None, causal=False, scale=None):
    if mask is not None:
        q = q.expand(*torch.broadcast_shapes(q.shape[:-2], mask.shape[:-2]), -1, -1)
        if causal:
            seen = torch.ones(q.shape[-2], k.shape[-2], dtype=bool).tril()
            mask, causal = torch.where(seen, mask, -math.inf if mask.is_floating_point() else False), False
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale)


@operation
def cross_entropy(logits, labels, smoothing=0.0, keep_rows=False):
    rows, names = logits.reshape(-1, logits.shape[-1]), labels.long().clamp(min=-1).reshape(-1)
    reduction = "none" if keep_rows else "mean"
    loss = F.cross_entropy(rows, names, ignore_index=-1, reduction=reduction, label_smoothing=smoothing)
    return loss.reshape(labels.shape) if keep_rows else loss


@operation
def dropout(x, probability, seed):
    """With Rabbet's choice of elements."""
    kept = rb.dropout(rb.ones(x.shape), probability, seed.numpy()).numpy() != 0
    return x * torch.tensor(kept) / (1 - probability or 1)


def recurrence(kind, gate_order, reverse=False):
    """ONNX's operator, one row at a time."""

    def run(x, w, r, bias, first, lengths):
        def gates(values):
            return values.unflatten(0, (len(gate_order), -1))[gate_order].flatten(0, 1)

        layer = kind(x.shape[-1], r.shape[-1], bidirectional=len(w) == 2, dtype=x.dtype)
        weights = [gates(part) for i in range(len(w)) for part in (w[i], r[i], *bias[i].chunk(2))]
        weights = dict(zip(layer.state_dict(), weights, strict=True))
        rows = []
        for row, length in enumerate(lengths.tolist()):
            steps, state = x[:length, row], first[:, row]
            given = steps.flip(0) if reverse else steps, (state, 0 * state) if kind is torch.nn.LSTM else state
            y, last = torch.func.functional_call(layer, weights, given)
            y = F.pad(y.flip(0) if reverse else y, (0, 0, 0, len(x) - length)).unflatten(1, (len(w), -1))
            rows.append([y, *(last if kind is torch.nn.LSTM else [last])])
        return [torch.stack(parts, -2) for parts in zip(*rows, strict=True)]

    return run


TORCH |= {
    "lstm": recurrence(torch.nn.LSTM, [0, 2, 3, 1]),
    "gru": recurrence(torch.nn.GRU, [1, 0, 2]),
    "rnn": recurrence(torch.nn.RNN, [0], reverse=True),
}


@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_and_gradients_match_pytorchs(case):
    theirs = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in case.arguments]
    values = case.function(TORCH)(*theirs)
    weights = draws(values, 0)
    loss = weighted(lambda: values, list(map(torch.tensor, weights)))()
    gradients = torch.autograd.grad(loss, [theirs[i] for i in case.floats], materialize_grads=True)

    function, ours = case.function(OPERATIONS), placed(case.arguments)
    found = [*function(*ours), *rb.grad(weighted(function, placed(weights)), case.floats)(*ours)]
    for got, want in zip(fetched(found), [*values, *gradients], strict=True):
        np.testing.assert_allclose(got, want.detach().numpy(), 1e-9, 1e-11, equal_nan=False, strict=True)
