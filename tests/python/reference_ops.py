"""Rabbet's operations in NumPy, under their public names, written from the headers' descriptions.

Floats are worked out in f64 and rounded to the result's type. NumPy has no bf16, so f32 stands in for it.
"""

import itertools
import math
import types

import numpy as np

DTYPES = {"boolean": np.bool_, "bf16": np.float32}
DTYPES |= {f"{kind}{8 * size}": np.dtype(f"{kind}{size}").type for kind in "iu" for size in (1, 2, 4, 8)}
DTYPES |= {f"f{8 * size}": np.dtype(f"f{size}").type for size in (2, 4, 8)}

# Where NumPy has the same name and meaning, it is used as it is.
OPERATIONS = {
    name: getattr(np, name)
    for names in (
        "add subtract multiply divide floor_divide remainder fmod minimum maximum clip where atan2",
        "equal not_equal less less_equal greater greater_equal isnan isinf isfinite",
        "logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor bitwise_not",
        "left_shift right_shift negative abs sign square floor ceil trunc",
        "sqrt exp expm1 log log1p log2 log10 sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh",
        "reshape broadcast_to squeeze flip concat stack matmul matvec dot outer",
    )
    for name in names.split()
}


def operation(function):
    OPERATIONS[function.__name__.rstrip("_")] = function
    return function


def wide(x):
    return np.asarray(x, np.float64)


def real(function):
    """For a function of floats, which gives integers the smallest float that holds them."""

    def rounded(*arguments):
        return np.asarray(function(*map(wide, arguments))).astype(np.result_type(*arguments, np.float16))

    return rounded


def like_first(function):
    """For a function that computes in f64, and gives the type of its first argument."""

    def rounded(x, *arguments, **options):
        return function(wide(x), *arguments, **options).astype(x.dtype)

    OPERATIONS[function.__name__] = rounded
    return rounded


@operation
def quantized(x, scale, zero):
    limits = np.iinfo(zero.dtype)
    return np.clip(np.rint(x / scale) + zero, limits.min, limits.max).astype(zero.dtype)


@operation
def dequantized(codes, scale, zero):
    return ((wide(codes) - zero) * scale).astype(np.float32)


@operation
def round_to_byte(x, scale, zero):
    return (np.clip(np.rint(x), 0, 255) - zero) * scale + 0


@operation
def round_within(x, least, most):
    return np.clip(np.rint(x), least, most)


@operation
def unpacked(packed, bits):
    fields = np.stack([packed.view(np.uint8) >> first & 2**bits - 1 for first in range(0, 8, bits)], -1).astype(int)
    sign = 2 ** (bits - 1) * (packed.dtype == np.int8)
    return ((fields ^ sign) - sign).astype(packed.dtype).reshape(*packed.shape[:-1], -1)


erf = np.vectorize(math.erf)
OPERATIONS |= {
    "reciprocal": real(lambda x: 1 / x),
    "rsqrt": real(lambda x: 1 / np.sqrt(x)),
    "erf": real(erf),
    "relu": lambda x: np.maximum(x, 0),
    "leaky_relu": real(lambda x, slope=0.01: np.where(x < 0, x * slope, x)),
    "elu": real(lambda x, alpha=1: np.where(x < 0, alpha * np.expm1(x), x)),
    "sigmoid": real(lambda x: np.exp(-np.logaddexp(0, -x))),
    "silu": real(lambda x: x * np.exp(-np.logaddexp(0, -x))),
    "gelu": real(lambda x: x / 2 * (1 + erf(x / math.sqrt(2)))),
    "gelu_tanh": real(lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))),
    "softplus": real(lambda x: np.logaddexp(0, x)),
    "hard_sigmoid": real(lambda x: np.clip(x + 3, 0, 6) / 6),
    "hard_swish": real(lambda x: x * (np.clip(x + 3, 0, 6) / 6)),
    "round": lambda x: np.rint(x) if x.dtype.kind == "f" else x,
}


@operation
def trunc_divide(a, b):
    return np.trunc(a / b) if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


@operation
def pow_(base, exponent):
    if np.result_type(base, exponent).kind == "f":
        return np.power(base, exponent)
    # NumPy refuses negative integer exponents. Truncated, only those of 1 and -1 are not 0.
    inverse = np.where(np.abs(base) == 1, np.power(base, exponent % 2), 0)
    return np.where(exponent < 0, inverse, np.power(base, exponent * (exponent > 0))).astype(
        np.result_type(base, exponent)
    )


@operation
def fma(a, b, c):
    dtype = np.result_type(a, b, c)
    return (np.longdouble(a) * b + c).astype(dtype) if dtype.kind == "f" else a * b + c


@operation
def cast(x, dtype):
    if x.dtype.kind != "f" or not np.issubdtype(dtype, np.integer):
        return x.astype(dtype)
    limits = np.iinfo(dtype)
    values = [0 if math.isnan(v) else int(min(max(v, limits.min), limits.max)) for v in x.ravel().tolist()]
    return np.array(values, dtype).reshape(x.shape)


# Views and copies

OPERATIONS |= {
    "permute": np.transpose,
    "transpose": lambda x, a=-2, b=-1: np.swapaxes(x, a, b),
    "unsqueeze": np.expand_dims,
    "select": lambda x, axis, index: np.take(x, index, axis),
    "split": lambda x, sizes, axis=0: np.split(x, np.cumsum(sizes)[:-1], axis),
    "clone": np.copy,
    "contiguous": np.copy,
    "channels_last": np.copy,
    "take": lambda x, indices, axis=0: np.take(x, indices, axis),
    "gather": lambda x, indices, axis: np.take_along_axis(x, indices.astype(np.int64), axis),
}


@operation
def slice_(x, axis, start, stop, step=1):
    start, stop = (None if bound == [] else bound for bound in (start, stop))
    return x[(slice(None),) * (axis % x.ndim) + (slice(start, stop, step),)]


@operation
def pad(x, before, after, mode="constant", value=0):
    kept = x[tuple(slice(max(-b, 0), n + min(a, 0)) for b, a, n in zip(before, after, x.shape, strict=True))]
    counts = np.maximum(np.transpose([before, after]), 0)
    return np.pad(kept, counts, constant_values=value) if mode == "constant" else np.pad(kept, counts, mode)


@operation
def scatter(x, indices, updates, axis, mode="replace"):
    places = list(x.shape)
    places[axis] = indices.shape[axis]
    indices, updates = np.broadcast_to(indices, places), np.broadcast_to(updates, places)
    result = wide(x).copy() if x.dtype.kind == "f" else x.copy()
    for place in np.ndindex(*places):
        target = list(place)
        target[axis] = indices[place]
        old = result[tuple(target)]
        result[tuple(target)] = updates[place] if mode == "replace" else getattr(np, mode)(old, updates[place])
    return result.astype(x.dtype)


# Creation

OPERATIONS |= {
    "zeros": lambda shape, dtype, device: np.zeros(shape, dtype),
    "ones": lambda shape, dtype, device: np.ones(shape, dtype),
    "full": lambda shape, value, dtype, device: np.full(shape, value, dtype),
    "arange": lambda start, stop, step, dtype, device: np.arange(start, stop, step).astype(dtype),
}


def splitmix64(counter, seed):
    """The generator's output number `counter`, from a state that is the scrambled seed."""

    def scramble(x):
        x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
        x = (x ^ (x >> 27)) * 0x94D049BB133111EB
        return x ^ (x >> 31)

    return scramble(scramble(np.uint64(seed)) + 0x9E3779B97F4A7C15 * (counter + 1))


def top_bits(bits, count):
    return (bits >> (64 - count)) * 2.0**-count


@operation
def uniform(shape, seed, dtype, device):
    bits = splitmix64(np.arange(math.prod(shape), dtype=np.uint64), seed)
    return top_bits(bits, np.finfo(dtype).nmant + 1).astype(dtype).reshape(shape)


@operation
def normal(shape, seed, dtype, device):
    bits = splitmix64(np.arange(math.prod(shape), dtype=np.uint64), seed)
    u, v = (top_bits(b, 53 if dtype is np.float64 else 24) for b in (bits, splitmix64(bits, seed)))
    return (np.sqrt(-2 * np.log(1 - u)) * np.cos(2 * np.pi * v)).astype(dtype).reshape(shape)


# Along axes


def accumulated(function, x, *arguments, **options):
    """Floats accumulate wide. Other types take NumPy's own result type."""
    if x.dtype.kind == "f" and function not in (np.any, np.all):
        return np.asarray(function(wide(x), *arguments, **options)).astype(x.dtype)
    return function(x, *arguments, **options)


def reduction(function):
    return lambda x, axes=(), keep_dims=False, **options: accumulated(
        function, x, axis=tuple(axes) or None, keepdims=keep_dims, **options
    )


def position_of(function):
    def position(x, axes=(), keep_dims=False):
        axes = sorted(axis % x.ndim for axis in axes) or list(range(x.ndim))
        moved = np.moveaxis(x, axes, range(-len(axes), 0))
        lanes = moved.reshape(*moved.shape[: x.ndim - len(axes)], math.prod(x.shape[axis] for axis in axes))
        return np.expand_dims(function(lanes, -1), axes if keep_dims else ())

    return position


OPERATIONS |= {name: reduction(getattr(np, name)) for name in ("sum", "prod", "mean", "min", "max", "any", "all")}
OPERATIONS |= {
    "variance": reduction(np.var),
    "argmin": position_of(np.argmin),
    "argmax": position_of(np.argmax),
    "has_nan": lambda x: np.isnan(x).any(),
    "has_inf": lambda x: np.isinf(x).any(),
    "cumsum": lambda x, axis=-1: accumulated(np.cumsum, x, axis),
    "sort": lambda x, axis=-1, descending=False: np.flip(np.sort(x, axis), axis if descending else ()),
}


@operation
def argsort(x, axis=-1, descending=False):
    if not descending:
        return np.argsort(x, axis, stable=True)
    return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, stable=True), axis)


@operation
def top_k(x, k, axis=-1, largest=True):
    indices = slice_(argsort(x, axis, largest), axis, 0, k)
    return [np.take_along_axis(x, indices, axis), indices]


def transform(function, takes_complex=True):
    def apply(x, *arguments):
        y = function(wide(x) @ [1, 1j] if takes_complex else wide(x), *arguments)
        y = np.stack([y.real, y.imag], -1) if np.iscomplexobj(y) else y
        return y.astype(x.dtype if x.dtype.kind == "f" else np.float64)

    return apply


OPERATIONS |= {name: transform(getattr(np.fft, name), name != "rfft") for name in ("fft", "ifft", "rfft", "irfft")}


@operation
def svd(x):
    return types.SimpleNamespace(**dict(zip(("u", "s", "vt"), np.linalg.svd(x, full_matrices=False), strict=True)))


@operation
def gram_matrices_of(parts):
    return [parts.u.mT @ parts.u + 1, parts.vt @ parts.vt.mT + 1]


# Layers


def per_axis(value, count):
    return np.broadcast_to(value, count)


def paddings(padding, count):
    return np.reshape(padding, (2, count)) if np.size(padding) == 2 * count else [per_axis(padding, count)] * 2


def taps(window, stride, dilation, places):
    """For each cell of a window, its index and the slices that it meets as the window visits `places`."""
    for tap in itertools.product(*map(range, window)):
        starts = np.multiply(tap, dilation)
        yield tap, (..., *map(slice, starts, starts + (np.asarray(places) - 1) * stride + 1, stride))


@operation
def conv(x, weight, stride=1, padding=0, dilation=1, groups=1, flip=False, transposed=False, output_padding=0):
    dtype = np.result_type(x, weight)
    x, weight = (a.astype(np.float64 if dtype.kind == "f" else np.int64) for a in (x, weight))
    count, window = x.ndim - 2, weight.shape[2:]
    stride, dilation = per_axis(stride, count), per_axis(dilation, count)
    before, after = paddings(padding, count)
    span = (np.array(window) - 1) * dilation + 1
    if flip:
        weight = np.flip(weight, tuple(range(2, x.ndim)))

    def mixed(pixels, tap, subscripts):
        filters = np.split(weight[(..., *tap)], groups)
        parts = zip(np.split(pixels, groups, 1), filters, strict=True)
        return np.concat([np.einsum(subscripts, *part) for part in parts], 1)

    if transposed:
        size = (np.array(x.shape[2:]) - 1) * stride + span + output_padding
        y = np.zeros((x.shape[0], weight.shape[1] * groups, *size), x.dtype)
        for tap, cells in taps(window, stride, dilation, x.shape[2:]):
            y[cells] += mixed(x, tap, "ni...,io->no...")
        return y[(..., *map(slice, before, size - after))].astype(dtype)
    x = pad(x, [0, 0, *before], [0, 0, *after])
    places = (x.shape[2:] - span) // stride + 1
    products = (mixed(x[cells], tap, "ni...,oi->no...") for tap, cells in taps(window, stride, dilation, places))
    return sum(products).astype(dtype)


def pool_windows(x, fill, padding_fill, window, stride=None, padding=0, dilation=1, ceil_mode=False):
    """Every cell of every window, along a new first axis. `fill` is for cells that ceil_mode adds past the padding."""
    count = x.ndim - 2
    window, dilation = per_axis(window, count), per_axis(dilation, count)
    stride = window if stride is None else per_axis(stride, count)
    before, after = paddings(padding, count)
    room = x.shape[2:] + before + after - (window - 1) * dilation - 1
    places = (-(-room // stride) if ceil_mode else room // stride) + 1
    if ceil_mode:
        places -= (places - 1) * stride >= x.shape[2:] + before
    x = pad(pad(x, [0, 0, *before], [0, 0, *after], value=padding_fill), [0] * x.ndim, [0, 0, *stride], value=fill)
    return np.stack([x[cells] for _, cells in taps(window, stride, dilation, places)])


@operation
def max_pool(x, window, **options):
    lowest = {"f": -np.inf, "b": False}[x.dtype.kind] if x.dtype.kind in "fb" else np.iinfo(x.dtype).min
    return pool_windows(x, lowest, lowest, window, **options).max(0)


@like_first
def average_pool(x, window, count_padding=False, **options):
    cells = pool_windows(np.ones_like(x), 0, int(count_padding), window, **options).sum(0)
    return pool_windows(x, 0, 0, window, **options).sum(0) / cells


def cubic_kernel(d, a=-0.75):
    return np.where(d <= 1, (a + 2) * d**3 - (a + 3) * d**2 + 1, np.where(d < 2, a * (d**3 - 5 * d**2 + 8 * d - 4), 0))


@operation
def resize(x, size, mode="linear", align_corners=False):
    y = x
    for axis, new in enumerate(per_axis(size, x.ndim - 2), 2):
        old, place = x.shape[axis], np.arange(new)
        centre = place * (old - 1) / max(new - 1, 1) if align_corners else (place + 0.5) * old / new - 0.5
        if mode == "nearest":
            y = np.take(y, np.floor(centre + 0.5).astype(int) if align_corners else place * old // new, axis)
            continue
        pixels = np.arange(-2, old + 2)
        distance = np.abs(pixels[:, None] - centre)
        weights = cubic_kernel(distance) if mode == "cubic" else np.maximum(1 - distance, 0)
        y = np.moveaxis(np.moveaxis(np.take(wide(y), pixels, axis, mode="clip"), axis, -1) @ weights, -1, axis)
    return y.astype(x.dtype)


@like_first
def log_softmax(x, axis=-1):
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


@like_first
def softmax(x, axis=-1):
    return np.exp(log_softmax(x, axis))


@like_first
def rms_norm(x, first_axis=-1, scale=1, bias=0, epsilon=1e-5):
    axes = tuple(range(first_axis % x.ndim, x.ndim))
    return x / np.sqrt((x * x).mean(axes, keepdims=True) + epsilon) * scale + bias


@like_first
def layer_norm(x, first_axis=-1, scale=1, bias=0, epsilon=1e-5):
    axes = tuple(range(first_axis % x.ndim, x.ndim))
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon) * scale + bias


def by_channel(values, x):
    return wide(values).reshape(-1, *[1] * (x.ndim - 2))


@like_first
def group_norm(x, groups, scale=1, bias=0, epsilon=1e-5):
    normalized = layer_norm(x.reshape(x.shape[0], groups, -1), epsilon=epsilon).reshape(x.shape)
    return normalized * by_channel(scale, x) + by_channel(bias, x)


@like_first
def batch_norm(x, mean, variance, scale=1, bias=0, epsilon=1e-5):
    normalized = (x - by_channel(mean, x)) / np.sqrt(by_channel(variance, x) + epsilon)
    return normalized * by_channel(scale, x) + by_channel(bias, x)


@operation
def batch_norm_training(x, no_mean, no_variance, **options):
    others = (0, *range(2, x.ndim))
    return batch_norm(x, wide(x).mean(others), wide(x).var(others), **options)


@like_first
def attention(q, k, v, mask=np.True_, causal=False, scale=None):
    scores = q @ wide(k).mT * (scale or q.shape[-1] ** -0.5) + (0 if mask.dtype == bool else mask)
    seen = (mask if mask.dtype == bool else True) & (np.tri(*scores.shape[-2:], dtype=bool) | (not causal))
    return np.where(seen, softmax(np.where(seen, scores, -np.inf)), 0) @ v


@operation
def cross_entropy(logits, labels, smoothing=0, keep_rows=False):
    classes = logits.shape[-1]
    shares = (np.arange(classes) == labels[..., None]) * (1 - smoothing) + smoothing / classes
    losses = -(shares * log_softmax(wide(logits))).sum(-1) * (labels >= 0)
    result = losses if keep_rows else losses.sum() / max((labels >= 0).sum(), 1)
    return result.astype(np.promote_types(logits.dtype, np.float32))


@like_first
def dropout(x, probability, seed):
    rows = np.arange(math.prod(x.shape[:-1]), dtype=np.uint64).reshape(*x.shape[:-1], 1)
    bits = splitmix64(np.arange(x.shape[-1], dtype=np.uint64), splitmix64(rows, seed.astype(np.uint64)))
    return np.where(top_bits(bits, 32) >= probability, x / (1 - probability), 0)


@operation
def derive_seed(seed, index):
    return splitmix64(~np.uint64(index), seed.astype(np.uint64))
