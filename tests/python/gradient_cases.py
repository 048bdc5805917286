"""The one list of gradient cases. Each is an expression of the arrays a to f, in the names of Rabbet's operations."""

import dataclasses
import os
import zlib

import numpy as np

import rabbet as rb
from onnx_models import model, node, port

DEVICE = rb.Device(os.environ.get("RABBET_TEST_DEVICE", "cpu"))


@dataclasses.dataclass
class Case:
    text: str
    arguments: list[np.ndarray]
    smooth: bool  # no argument lies at a corner or a tie, so finite differences apply
    narrow: bool  # it takes 16-bit floats, and their rounding moves no result across a step

    def __str__(self):
        return f"{self.text} of " + ", ".join(f"{x.dtype.kind}{list(x.shape)}" for x in self.arguments)

    @property
    def floats(self):
        return [i for i, x in enumerate(self.arguments) if x.dtype.kind == "f"]

    def function(self, operations):
        """Of the arguments. It gives a list."""

        def call(*arguments):
            results = eval(self.text, operations | dict(zip("abcdef", arguments, strict=False)))
            return list(results) if isinstance(results, tuple | list) else [results]

        return call


CASES: list[Case] = []


def add(texts, *arguments, smooth=True, narrow=True):
    """A case for each expression. An argument is an array, a shape, or what `between` gives."""
    for text in texts.split("; "):
        rng = np.random.default_rng(zlib.crc32(text.encode()))
        draws = [between(-2, 2, *x) if isinstance(x, tuple) else x for x in arguments]
        CASES.append(Case(text, [x(rng) if callable(x) else np.asarray(x) for x in draws], smooth, narrow))


def between(low, high, *shape):
    return lambda rng: rng.uniform(low, high, shape)


def each(names, operands):
    return "; ".join(f"{name}({operands})" for name in names.split())


def recurrence(op, gates, directions, **attributes):
    """An ONNX model of x, w, r, a bias, a first state and the rows' lengths."""

    def run(*arguments):
        dtype = arguments[0].dtype.dtype
        inputs = [port(name, None, dtype) for name in "xwrbh"] + [port("lengths", None, np.int32)]
        outputs = ["y", "last", "cell"][: 3 if op == "LSTM" else 2]
        step = node(op, "x w r b lengths h", " ".join(outputs), hidden_size=3, **attributes)
        proto = model([step], inputs, [port(name, None, dtype) for name in outputs])
        return rb.load(proto, device=None, tune="off")(*arguments)

    OPERATIONS[op.lower()] = run
    weights = [between(-1, 1, directions, 3 * gates, size) for size in (2, 3)]
    bias, state = between(-1, 1, directions, 6 * gates), (directions, 3, 3)
    add(f"{op.lower()}(a, b, c, d, e, f)", (4, 3, 2), *weights, bias, state, np.int32([4, 1, 3]), narrow=False)


def signless_svd(x):
    """A pair of singular vectors may change sign."""
    u, s, vt = rb.svd(x)
    return u * u, s, vt * vt, u @ vt


OPERATIONS = vars(rb) | {"svd": signless_svd, "singular_values": lambda x: rb.svd(x)[1]}

# Elementwise
add(each("clone negative abs sign square exp expm1 sin cos atan sinh cosh tanh asinh erf", "a"), (2, 5))
add(each("floor ceil trunc round relu sigmoid silu gelu gelu_tanh softplus", "a"), (2, 5))
add(each("hard_sigmoid hard_swish", "a"), between(-5, 5, 4, 5))
add(each("reciprocal sqrt rsqrt log log1p log2 log10", "a"), between(0.3, 3, 2, 5))
add(each("tan asin acos atanh", "a"), between(-0.8, 0.8, 2, 5))
add("acosh(a)", between(1.3, 4, 2, 5))
add(each("add subtract multiply minimum maximum atan2 leaky_relu elu", "a, b"), (3, 1, 4), (2, 1))
add(each("divide floor_divide trunc_divide remainder fmod", "a, b"), between(-5, 5, 3, 4), between(1, 2, 4))
add("pow(a, b)", between(0.5, 2, 3, 1), (4,))
add("a ** 2; a ** 3; 2 ** a; 1 - a * 3; a * a + a; cast(a, a.dtype); a * cast(a, 'i32')", (2, 5))
add("fma(a, b, c); clip(a, b - 1, c + 1); where(a > b, b, c)", (3, 4), (4,), (3, 1))
add("where(a, b, c)", [[True], [False]], (), (2, 3))
add("a * b; b / a; maximum(a, b); atan2(a, b)", between(0.5, 2, 4), np.uint8([200, 0, 1, 17]))
add("a * b; atan2(a, b)", between(0.5, 2, 3), [True, False, True])
add("a * b", (), (2, 3))
add("a + b; a * b", (0, 3), (3,))
CORNERS = [-3.0, -1.0, 0.0, 1.0, 3.0]
add("abs(a); relu(a); leaky_relu(a, 0.25); elu(a, 0.5); hard_sigmoid(a); hard_swish(a)", CORNERS, smooth=False)
add("minimum(a, b); maximum(a, b); atan2(a, b)", CORNERS, [[0.0], [1.0]], smooth=False)
add("clip(a, b, c)", CORNERS, [[-1.0], [1.0], [2.0]], [[1.0], [1.0], [0.0]], smooth=False)
add("clip(a, -1, 1); clip(a, 0, 0)", CORNERS, smooth=False)
add("pow(a, b)", [0.0, 1.0, 2.0], [[0.0], [1.0], [2.0]], smooth=False)

# Reductions
for axes in ("", ", 1", ", (0, 2), keepdims=True"):
    add(each("sum mean prod min max variance", "a" + axes), (2, 3, 2))
add("max(a * b + 0.1, 1); min(tanh(a @ b.T) / 3)", (3, 2), between(0, 0.5, 3, 2))
add("variance(a, 0, correction=1); cumsum(a, 0); cumsum(a)", (4, 3))
add("sum(a, 0); sum(a, 1); prod(a, 0); cumsum(a, 0); softmax(a); sort(a)", (0, 3))
add("prod(a, 1)", [[2.0, 0.0, 3.0], [0.0, 5.0, 0.0], [1.5, 2.0, -1.0], [0.0, 0.0, 0.0]])
add("sort(a); sort(a, 0, descending=True); top_k(a, 2)[0]; top_k(a, 1, 0, largest=False)[0]", (3, 5))
TIES = [[1.0, 3.0, 3.0, 1.0], [2.0, 2.0, 2.0, 2.0]]
add("max(a); max(a, 1); min(a, 1); sort(a); sort(a, descending=True)", TIES, smooth=False)

# Views and copies
add("reshape(a, (4, -1)); permute(a, (2, 0, 1)); transpose(a); flip(a, 1); unsqueeze(a, 1); a[1, :, -1]", (2, 3, 4))
add("broadcast_to(a, (2, 3, 4)); squeeze(a, 1); broadcast_to(a, (3, 0)); contiguous(a.T)", (3, 1))
add("a[1:6:2]; a[:, 1::3]; slice(a, 0, 5, 0, -2); a[2:2]; split(a, (2, 0, 5)); a[:2], a[4:6], a", (7, 5))
add("a[:4] * a[2:6] + a[1:5]; a[:5] * a[:, :1][2:]; a[::2][:3] * a[1::2]", (7, 5))
add("concat([a, b, a, b[:, :0]], 1); stack([a, a * b[:, :1]], 1)", (2, 3), (2, 2))
add("channels_last(a)", (2, 3, 2, 2))
add("take(a, b); take(a, b, 1)", (4, 4, 2), [[3, 0, 3], [-1, 1, 3]])
add("take(a, b)", (4, 2), np.zeros(0, np.int64))
add("gather(a, b, 1); gather(a[:1], b, 1); gather(a, b[:1], 1)", (2, 4), np.int32([[3, 0, 3], [-1, 1, 1]]))
for mode in ("replace", "add", "multiply", "minimum", "maximum"):
    add(f"scatter(a, b, c, 1, mode='{mode}')", (2, 4), [[3, 0, 3, -1, 0], [1, 1, 2, 0, 1]], (2, 5))
    add(f"scatter(a, b, c, 0, mode='{mode}')", (4, 2), [[2], [0], [2]], (1, 2))
    add(f"scatter(a, b, c, 0, mode='{mode}')", (3,), np.zeros(0, np.int64), (0,))
add("scatter(a, b, c, 0, mode='multiply')", [2.0, 0.0, 3.0], [0, 0, 1, 2, 2], [0.0, 5.0, 4.0, 0.0, 0.0])
for mode in ("minimum", "maximum"):
    add(f"scatter(a, b, c, 0, mode='{mode}')", [2.0, 1.0], [0, 0, 1, 1, 1], [2.0, 2.0, 3.0, 3.0, 0.0], smooth=False)
for mode in ("constant", "reflect", "edge", "wrap"):
    add(f"pad(a, (0, 2, 1), (0, 1, 3), mode='{mode}')", (2, 3, 4))
add("pad(a, (-1, 2), (1, -2), value=7)", (3, 4))
add("pad(a, (1, 0), (1, 2))", (0, 2))

# Products, transforms and factorisations
for left, right in [((3, 4), (4, 2)), ((2, 3, 4), (4, 2)), ((3, 4), (2, 4, 5)), ((2, 1, 3, 4), (3, 4, 2))]:
    add("a @ b", left, right)
for left, right in [((4,), (2, 4, 3)), ((3, 4), (4,)), ((2, 3, 4), (1, 4, 2)), ((3, 0), (0, 2)), ((0, 4), (4, 2))]:
    add("a @ b", left, right)
add("a @ b.T; a.T @ a; gelu(a @ b.T + b[:, 0]) @ b", (3, 4), (5, 4))
add("dot(a, b); outer(a, b); matvec(outer(a, a), b)", (4,), (4,))
add("fft(a); ifft(a)", (2, 6, 2))
add("rfft(a); rfft(a[:, :5]); rfft(a[:, :1])", (2, 8))
add("irfft(a); irfft(a, 7); irfft(a, 4); irfft(a, 12)", (2, 4, 2))
for shape in ((3, 3), (2, 4, 2), (2, 5)):
    add("svd(a); singular_values(a)", shape, narrow=False)

# Windows
add("conv(a, b); conv(a, b, stride=2, padding=(3, 0), dilation=2); conv(a, b, stride=5)", (2, 3, 9), (4, 3, 3))
add("conv(a, b, padding=1); conv(a, b, stride=(2, 3), padding=(0, 2, 1, 0))", (2, 3, 6, 7), (4, 3, 3, 2))
add("conv(a, b, padding=4, stride=3); conv(a, b, dilation=(2, 3), flip=True)", (2, 3, 6, 7), (4, 3, 3, 2))
add("conv(a, b, stride=2, padding=1, groups=2)", (2, 4, 5, 6), (6, 2, 3, 3))
add("conv(a, b, stride=2, padding=1, groups=4)", (2, 4, 5, 6), (4, 1, 3, 3))
add("conv(a, b); conv(a, b, stride=2); conv(a, b, stride=(3, 2), padding=(1, 0, 2, 1))", (2, 3, 6, 5), (4, 3, 1, 1))
add("conv(a, b, stride=2, padding=1)", (1, 2, 6, 5), (3, 2, 1, 3))
add("conv(a, b, stride=(1, 2, 2), padding=(1, 0, 1, 0, 1, 2), groups=2)", (2, 4, 3, 4, 5), (2, 2, 2, 3, 2))
add("conv(a, b)", (0, 3, 4, 4), (2, 3, 2, 2))
add("conv(a, b)", (2, 0, 4, 4), (2, 0, 2, 2))
add("conv(a, b, transposed=True, stride=3, padding=(2, 0))", (2, 3, 5), (3, 2, 4))
add("conv(a, b, transposed=True, stride=2, padding=1, output_padding=1, groups=2)", (2, 4, 3, 4), (4, 3, 3, 3))
add("conv(a, b, transposed=True, dilation=3, output_padding=(2, 1))", (2, 2, 3, 4), (2, 3, 2, 2))
add("conv(a, b, transposed=True, stride=2)", (1, 2, 2, 3, 2), (2, 2, 2, 1, 2))
for options in (
    "2",
    "3, stride=2, padding=1",
    "3, stride=2, ceil_mode=True",
    "2, padding=1, ceil_mode=True",
    "(3, 2), stride=(1, 3), padding=(1, 0, 2, 1), dilation=(2, 1)",
    "(6, 7)",
):
    add(each("max_pool average_pool", f"a, {options}"), (2, 2, 6, 7))
add("average_pool(a, 3, stride=2, padding=1, ceil_mode=True, count_padding=True)", (2, 2, 6, 7))
add(each("max_pool average_pool", "a, 4, stride=3"), (2, 2, 11))
add(each("max_pool average_pool", "a, 2, ceil_mode=True"), (1, 2, 3, 4, 3))
add(each("max_pool average_pool", "a, 2"), (0, 2, 4, 4))
add("max_pool(a, 17)", (1, 2, 17, 17))
add("max_pool(a, 2, stride=1, padding=1)", [[TIES]], smooth=False)
add("max_pool(a, 3, stride=1, padding=1)", [[[-np.inf, -np.inf, -np.inf, 1]]], smooth=False)
add("max_pool(a, 3, stride=2, padding=1)", np.full((1, 8, 3, 5), -np.inf), smooth=False)
for mode in ("nearest", "linear", "cubic"):
    add(f"resize(a, (7, 3), mode='{mode}'); resize(a, (8, 10), mode='{mode}')", (1, 2, 4, 5))
add("resize(a, 7, align_corners=True)", (2, 2, 4))
add("resize(a, (3, 2, 5))", (1, 1, 2, 3, 4))

# Layers
add("softmax(a); softmax(a, 0); log_softmax(a); log_softmax(a, 1); layer_norm(a); rms_norm(a)", (3, 4, 5))
add("softmax(where(b, a, float('-inf')))", (2, 3), [True, False, True])
add(each("layer_norm rms_norm", "a, scale=b, bias=c"), (2, 3, 5), (5,), (5,))
add("layer_norm(a, bias=b, first_axis=1); rms_norm(a, scale=b, first_axis=1, epsilon=0.1)", (2, 3, 4), (3, 1))
add("layer_norm(a, scale=b)", (0, 4), (4,))
for shape in ((5, 6), (2, 6, 3, 2)):
    add("group_norm(a, 2, scale=b, bias=c); batch_norm_training(a, scale=b, bias=c)", shape, (6,), (6,))
    add("batch_norm(a, b, c, scale=d, bias=e)", shape, (6,), between(0.5, 2, 6), (6,), (6,))
add("group_norm(a, 4); group_norm(a, 1, bias=b); batch_norm_training(a, bias=b)", (2, 4, 5), (4,))
HEADS = (2, 2, 3, 8), (2, 2, 5, 8), (2, 2, 5, 4)
add("attention(a, b, c); attention(a, b, c, causal=True, scale=0.25); attention(a, a, a, causal=True)", *HEADS)
add("attention(a, b, c)", (2, 2, 3, 4), (2, 1, 5, 4), (5, 2))
add("attention(a, b, c, mask=d); attention(a, b, c, mask=d, causal=True)", *HEADS, (2, 1, 5))
SEEN = np.array([[0, 1, 1, 0, 1], [0, 0, 0, 0, 0], [1, 0, 0, 1, 1]], bool)
add("attention(a, b, c, mask=d); attention(a, b, c, mask=d, causal=True)", *HEADS, SEEN)
add("attention(a, b, c, mask=d)", (3, 4), (5, 4), (5, 4), (2, 3, 5))
add("attention(a, b, c)", (0, 4), (5, 4), (5, 2))
add("attention(a, b, c); attention(a, b, c, mask=d)", (3, 4), (0, 4), (0, 2), (3, 0))
for options in ("", ", smoothing=0.2", ", keep_rows=True"):
    add(f"cross_entropy(a, b{options})", (2, 3, 5), [[4, 0, -100], [2, 2, -1]])
add("cross_entropy(a, b)", (5,), np.uint8(3))
add("cross_entropy(a, b, keep_rows=True)", (0, 5), np.zeros(0, np.int64))
add("dropout(a, 0.4, b); dropout(a, 0, b); dropout(a, 1, b)", (4, 9), 7)
recurrence("LSTM", 4, 2, direction="bidirectional")
recurrence("GRU", 3, 1, linear_before_reset=1)
recurrence("RNN", 1, 1, direction="reverse")


def draws(arrays, seed):
    """Random arrays of the same shapes."""
    rng = np.random.default_rng(seed)
    return [rng.uniform(-1, 1, x.shape) for x in arrays]


def placed(arrays, dtype="f64"):
    return [rb.tensor(x, dtype if x.dtype.kind == "f" else None, DEVICE) for x in map(np.asarray, arrays)]


def fetched(tensors):
    return [rb.cast(x, "f64").to("cpu").numpy() for x in tensors]


def weighted(function, weights):
    """The sum of a function's results times these arrays, in any library."""
    return lambda *arguments: sum(total(y * w) for y, w in zip(function(*arguments), weights, strict=True))


def total(x):
    return rb.sum(x) if isinstance(x, rb.Tensor) else x.sum()
