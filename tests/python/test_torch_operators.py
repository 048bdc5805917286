"""Each row of the torch.compile back end's table, against eager PyTorch."""

import math

import pytest

from torch_checks import check, compiled, fresh_dynamo, torch  # noqa: F401

from rabbet._torch.backend import decompositions  # isort: skip
from rabbet._torch.table import TABLE, name_of, overload  # isort: skip

pytestmark = pytest.mark.slow
aten, F = torch.ops.aten, torch.nn.functional
NAN, INF = math.nan, math.inf


def special(dtype=torch.float32):
    return torch.tensor([[NAN, INF, -INF, 0, 0.5, -0.5], [1, -1, 2.5, -3.5, 7, 0.25]], dtype=dtype)


def whole(*shape, low=-9, high=10, dtype=torch.int64):
    return torch.randint(low, high, shape, dtype=dtype)


def real(*shape):
    return torch.randn(shape)


OPERANDS = {
    "special": special,
    "f64": lambda: special(torch.float64),
    "f16": lambda: special(torch.float16),
    "bf16": lambda: special(torch.bfloat16),
    "i32": lambda: whole(2, 6, dtype=torch.int32),
    "u8": lambda: whole(2, 6, low=0, dtype=torch.uint8),
    "bool": lambda: whole(2, 6) > 0,
    "no axes": lambda: torch.tensor(0.75),
    "empty": lambda: real(0, 6),
}


def check_each(functions, *inputs, **options):
    """Those that eager mode takes, in one graph."""
    taken = {}
    for name, function in functions.items():
        try:
            function(*inputs)
            taken[name] = function
        except (RuntimeError, IndexError, TypeError):
            pass
    assert taken
    check(lambda *given: {name: function(*given) for name, function in taken.items()}, *inputs, **options)


def named(names):
    return {name: getattr(torch, name, None) or getattr(F, name) for name in names.split()}


UNARY = named("""
    abs acos acosh asin asinh atan atanh bitwise_not ceil cos cosh erf exp exp2 expm1 floor isinf isnan isfinite log
    log10 log1p log2 logical_not neg reciprocal relu round rsqrt sigmoid sign sin sinh sqrt tan tanh trunc square silu
    gelu hardsigmoid hardswish hardtanh relu6 leaky_relu elu selu celu softplus mish nan_to_num clone zeros_like
""") | {
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "steep softplus": lambda x: F.softplus(x, 2, 3),
    "clamp": lambda x: x.clamp(1, 3),
    "clamp to floats": lambda x: x.clamp(min=0.5),
    "crossed clamp": lambda x: x.clamp(3, 1),
    "roots": lambda x: (x.float() ** 0.5, x.float() ** -0.5, x.abs() ** 0.5),
    "powers": lambda x: (x**2, x**3, 2.0**x),
    "numbers": lambda x: (x + 2, x * 0.5, x / 4, x + 300, x == 1, x < 2.5, x >= 300),
    "from numbers": lambda x: (1 - x, 2 / x, x % 3, x // 2, torch.fmod(x, -2)),
    "bits": lambda x: (x & 5, x | 2, x ^ 3, (x * 1) << 2, (x * 1) >> 1),
    "fills": lambda x: (torch.full_like(x, 2.5), x.masked_fill(x > 0, 7), torch.where(x > 0, x, 1.5), x.new_ones(3)),
    "casts": lambda x: (x.bool(), x.double(), x.half(), x.nan_to_num(0, 1, 0).int()),
}


@pytest.mark.parametrize("kind", OPERANDS)
def test_functions_of_one_tensor(kind, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # on some CPUs its GELU of infinity is NaN
    check_each(UNARY, OPERANDS[kind]())


BINARY = named("""add sub mul div atan2 maximum minimum eq ne lt le gt ge logical_and logical_or logical_xor bitwise_and
    bitwise_or bitwise_xor fmax fmin fmod remainder""") | {
    "alpha": lambda a, b: (torch.add(a, b, alpha=2), torch.sub(a, b, alpha=3)),
    "rounded": lambda a, b: (torch.div(a, b, rounding_mode="floor"), torch.div(a, b, rounding_mode="trunc")),
    "pow": lambda a, b: a ** b.abs(),
    "where": lambda a, b: torch.where(a > b, a, b),
    "clamp": lambda a, b: (torch.clamp(a, min=b), torch.clamp(a, max=b), torch.clamp(a, b, b + 1)),
    "cat": lambda a, b: torch.cat([a.flatten(), b.flatten()]),
}


@pytest.mark.parametrize(
    ("kind", "other"),
    [
        ("special", torch.tensor([[2.0], [-3.0]])),
        ("special", torch.tensor([3, -2, 1, 5, 4, -7])),
        ("f16", torch.tensor(2.0, dtype=torch.float64)),
        ("f16", torch.tensor([2.0], dtype=torch.bfloat16)),
        ("i32", torch.tensor([3, -2, 1, 5, 4, -7])),
        ("i32", torch.tensor(3)),
        ("i32", torch.tensor(2.5, dtype=torch.float64)),
        ("u8", torch.tensor([[3], [-2]], dtype=torch.int8)),
        ("bool", torch.tensor([True])),
        ("no axes", torch.tensor(2)),
        ("empty", torch.ones(6)),
    ],
)
def test_functions_of_two_tensors_broadcast_and_promote(kind, other):
    check_each(BINARY, OPERANDS[kind](), other)


def over(name):
    return lambda x: (getattr(x, name)(0), getattr(x, name)(-1, keepdim=True))


REDUCTIONS = {
    **named("sum prod mean amax amin max min argmax argmin any all"),
    **{
        f"{name} over": over(name) for name in ["sum", "prod", "mean", "amax", "amin", "argmax", "argmin", "any", "all"]
    },
    **{f"{name} of rows": lambda x, name=name: getattr(x, name)(-1) for name in ["max", "min", "softmax"]},
    "log_softmax": lambda x: x.log_softmax(-1, torch.float32),  # in 16 bits, eager mode rounds the sum
    "several axes": lambda x: (x.sum((0, -1)), x.sum([]), x.any((0, 1)), aten.any.dims(x, [])),
    "dtypes": lambda x: (x.sum(dtype=torch.float64), x.mean(-1, dtype=torch.float64)),
    "cumsum": lambda x: (x.cumsum(0), x.cumsum(-1)),
    "sort": lambda x: (x.sort(stable=True), x.sort(dim=0, descending=True, stable=True), x.sort().values),
    "top": lambda x: (x.topk(1).values, x.topk(1, -1, largest=False).values),
    "norms": lambda x: [torch.linalg.vector_norm(x, order, 1 if x.ndim else -1) for order in (0, 1, 2, 3, INF, -INF)],
}


@pytest.mark.parametrize("kind", OPERANDS)
def test_reductions(kind):
    check_each(REDUCTIONS, OPERANDS[kind]())


def assigned(x, where, value):
    y = x.clone()
    y[where] = value
    return y


ALL = slice(None)
VIEWS = {
    "reshapes": lambda x: (x.reshape(-1, 4), x.mT.flatten(1), x[None, :, None], x.unflatten(-1, (2, 2))),
    "squeeze": lambda x: (x[:, :1].squeeze(), x.squeeze(1), x[:, :1, :1].squeeze((-1, 1))),
    "expand": lambda x: (x[:, :1].expand(2, -1, 5, -1), x.permute(-1, 0, 1)),
    "slices": lambda x: (x[:, 1:], x[..., -3:100:2], x[:, 2:1], x[:, -1], x.narrow(-1, 1, 2), x.flip(0, -1)),
    "splits": lambda x: (*x.split([1, 0, 3], -1), *x.chunk(2, 1), *x.unbind(1)),
    "joins": lambda x: (
        torch.cat([x, x[:, :0], x[:, 1:]], -2),
        torch.stack([x] * 20, -1),
        torch.cat([x.new_ones(0), x], 2),
    ),
    "diagonals": lambda x: [x.diagonal(offset, -1, 1) for offset in (0, 1, -2, 5, -5)],
    "on a diagonal": lambda x: [x.diagonal_scatter(x.diagonal(1, 2, 1) + 1, 1, 2, 1)],
    "windows": lambda x: (x.unfold(-1, 2, 1), x.unfold(1, 2, 2)),
    "repeats": lambda x: (x.repeat(2, 1, 3), x.repeat(2, 1, 0, 1), x.repeat_interleave(2, 1)),
    "rolls": lambda x: (x.roll(1, -1), x.roll((-7, 4), (1, 2)), x.roll(5), x.roll(1, 0)),
    "triangles": lambda x: (x.tril(), x.triu(1)),
    "pads": lambda x: (F.pad(x, (1, 2)), F.pad(x, (-1, 2, 1, -1), value=3), F.pad(x, (0, 0))),
    "assignments": lambda x: [
        assigned(x, where, 2) for where in [(ALL, -1), (..., slice(1, -1)), (..., slice(-3, 9, 2))]
    ],
    "copies": lambda x: (assigned(x, (ALL, slice(1, None)), x[:, :1]), assigned(x, x > 0, 3)),
}


@pytest.mark.parametrize("x", [real(2, 3, 4), whole(2, 3, 4), real(0, 3, 4), real(4, 3, 2).permute(2, 1, 0)], ids=str)
def test_views_and_copies(x):
    """The product keeps each view inside Rabbet."""
    check_each({name: lambda x, f=f: [y * 2 for y in f(x)] for name, f in VIEWS.items()}, x)


def pools(axes):
    largest, average, adaptive = (getattr(F, f"{kind}_pool{axes}d") for kind in ("max", "avg", "adaptive_avg"))
    adaptive_largest = getattr(F, f"adaptive_max_pool{axes}d")
    return lambda x: (
        largest(x, 2),
        largest(x[0], 3, 2, 1, ceil_mode=True),
        largest(x, 2, 1, 1, 2, return_indices=True),
        largest(x.round(), 3, 2, 1, ceil_mode=True, return_indices=True),
        average(x, 2),
        average(x, 3, 2, 1, ceil_mode=True),
        average(x[0], 3, 2, 1, ceil_mode=True, count_include_pad=False),
        [adaptive(x, size) for size in (1, 2, 4, 6, 7)],
        [adaptive_largest(x, size) for size in (1, 4)],
    )


def convolutions(axes):
    plain, transposed = getattr(F, f"conv{axes}d"), getattr(F, f"conv_transpose{axes}d")
    return lambda x, w, b: (
        plain(x, w, b, 2, 1, groups=2),
        plain(x[0, :2], w, padding="same", dilation=2),
        plain(x[:0], w, b, groups=2),
        transposed(x, w, b, 2, 1, 1, groups=2),
        transposed(x, w, dilation=2),
    )


def resized(*modes):
    sizes = [{"size": 9}, {"size": 4}, {"size": 1}, {"scale_factor": 2}, {"scale_factor": 1.7}]
    return lambda x: {
        f"{mode} {size} {aligns}": F.interpolate(x, mode=mode, align_corners=aligns, **size)
        for mode in modes
        for size in sizes
        for aligns in ([None] if "nearest" in mode else [False, True])
    }


def with_nan(x):
    x.view(-1)[::17] = NAN
    return x


def attentions(q, k, v, mask):
    attend = F.scaled_dot_product_attention
    bias = torch.where(mask, k[0, 0, :, 0], -INF)
    return (
        attend(q, k, v),
        attend(q, k, v, is_causal=True, scale=0.3),
        attend(q, k, v[..., :3], mask),
        attend(q, k, v, bias),
        attend(q, k, v, q @ v.mT / 4),
        [attend(q, k, v, torch.where(mask, q @ v.mT, fill)) for fill in (-1e9, -INF)],
        attend(q, k[:, :2], v[:, :2], enable_gqa=True),
        attend(q, k[:1, :1], v[:1, :1]),
        attend(q[0, 0], k[0, 0], v[0, 0], mask),
        attend(q[:0], k[:0], v[:0]),
    )


def fused_layers():
    """In evaluation mode, each of these is one operator."""
    heads = torch.nn.MultiheadAttention(8, 2, batch_first=True).eval()
    after = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    before = torch.nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True, norm_first=True).eval()
    for parameter in (*heads.parameters(), *after.parameters(), *before.parameters()):
        parameter.data.normal_(std=0.5)
    weights = heads.in_proj_weight, heads.in_proj_bias, heads.out_proj.weight, heads.out_proj.bias
    return lambda x, mask, padding: (
        [layer(x, *masks) for layer in (after, before) for masks in [(), (mask,), (None, padding), (mask, padding)]],
        [heads(x, x, x, padding, wanted, mask) for wanted in (False, True)],
        torch._native_multi_head_attention(x, x, x, 8, 2, *weights, padding, False, False, 1)[0],
        torch._native_multi_head_attention(x, x * 2, x + 1, 8, 2, *weights, None, True, False),
    )


def scatters(x, i, source):
    reduced = [
        x.scatter_reduce(-1, i, source, reduction, include_self=keeps)
        for reduction in ("sum", "prod", "mean", "amax", "amin")
        for keeps in (False, True)
    ]
    return x.scatter(1, i[:, :1], source), x.scatter(0, i % 3, 2), x.scatter_add(-1, i, source), reduced


CASES = {
    "gathers": (
        lambda x, i: (x.gather(-1, i), x.gather(0, i % 3), x.index_select(1, i[0]), x.index_select(0, i[0, 0] % 3)),
        [real(3, 5), whole(2, 4, low=0, high=5)],
    ),
    "embedding": (
        lambda w, i: (F.embedding(i, w), F.embedding(i[0, 0].int(), w), F.embedding(i[:0], w)),
        [real(5, 3), whole(2, 4, low=0, high=5)],
    ),
    "no axes": (
        lambda x, i: (
            x.gather(0, i),
            x.index_select(0, i),
            x.scatter(0, i, 2.0),
            x.flip(0),
            x.squeeze(0) + 1,
            x.repeat(2),
        ),
        [real(), torch.tensor(0)],
    ),
    "index": (
        lambda x, i, j: (x[i], x[:, i], x[i, j], x[:, i, j], x[i, :, j], x[:, j, :, i], x[j[:0]], x[i, j, i, j]),
        [real(3, 4, 5, 3), whole(2, 1, low=-3, high=3), whole(3, low=-3, high=3)],
    ),
    "index_put": (
        lambda x, i, v: (
            [assigned(x, where, v) for where in [i, (ALL, i), (i, i), (i[:, None], i)]],
            assigned(x, (i, ALL, i), v[:4]),
            assigned(x, (ALL, x[0] > 0), 1.0),
            x.index_put((i * 0,), v, accumulate=True),
            x.index_put((x > 0,), v[0], accumulate=True),
            x.index_add(1, i % 4, x[:, :2]),
            x.index_copy(-1, i % 5, x[..., :2]),
        ),
        [real(3, 4, 5), torch.tensor([-1, 0]), real(5)],
    ),
    "scatters": (scatters, [real(3, 5), whole(2, 4, low=0, high=5), real(3, 6)]),
    "scatters of integers": (scatters, [whole(3, 5), whole(2, 4, low=0, high=5), whole(3, 6)]),
    "masked_scatter": (
        lambda x, s: (x.masked_scatter(x > 0, s), x.masked_scatter(x[0] > 0, s)),
        [real(3, 4), real(4, 5)],
    ),
    "ranges": (
        lambda x: (
            torch.arange(5) + x,
            torch.arange(7, -2, -3),
            torch.arange(0, 1, 0.3),
            torch.arange(3, dtype=torch.half),
            torch.eye(3),
            torch.linspace(0, 1, 4),
            x + torch.tensor([1.0, 2]),
            torch.full((2, 0), True),
            torch.empty(2, 3).fill_(x),
        ),
        [real()],
    ),
    "spreads": (
        lambda x: (x.var(), x.var(-1, correction=0), x.std((0, 1), keepdim=True), torch.var_mean(x, 0), x.topk(2)),
        [real(3, 4)],
    ),
    "distances": (
        lambda a, b: (torch.cdist(a, b), torch.cdist(a, b, 1), torch.pdist(b), F.normalize(a)),
        [real(2, 3, 4), real(5, 4)],
    ),
    "products": (
        lambda a, b, c: (
            a @ b,
            a[0] @ b,
            a @ b[:, 0],
            b[:, 0] @ b,
            b[0] @ c,
            a[..., :0] @ b[:0],
            a.bmm(a.mT),
            F.linear(a, b.T, c),
            F.linear(a, b[:, 0]),
            torch.addmm(c, a[0], b, beta=2, alpha=3),
            torch.addmm(c * NAN, a[0], b, beta=0),
            torch.baddbmm(c[0], a, a.mT),
            torch.einsum("bij,jk->kbi", a, b),
            a.long() @ b.long(),
            torch.addmm(c.long(), a[0].long(), b.long(), beta=2.5, alpha=1.5),
        ),
        [real(2, 3, 4), real(4, 5), real(5)],
    ),
    "norms": (
        lambda x, w, b: (
            F.layer_norm(x, [4], w, b),
            F.layer_norm(x, [3, 4]),
            F.layer_norm(x[:0], [4]),
            aten.native_layer_norm(x, [4], w, None, 0.1),
            F.rms_norm(x, [4], w),
            F.rms_norm(x, [3, 4], eps=0.1),
            F.group_norm(x, 2, w, b),
            F.group_norm(x, 4),
            aten.native_group_norm(x, w, b, 2, 4, 12, 2, 0.1),
            F.batch_norm(x, b, w.abs(), w, b),
            F.batch_norm(x[..., 0, 0], b, w.abs()),
            F.batch_norm(x, None, None, w, b, training=True),
            F.instance_norm(x, weight=w, bias=b),
        ),
        [real(2, 4, 3, 4), real(4), real(4)],
    ),
    "attention": (attentions, [real(2, 4, 3, 8), real(2, 4, 5, 8), real(2, 4, 5, 8), torch.ones(3, 5).tril(-1).bool()]),
    "attention keeps a query's NaN": (
        F.scaled_dot_product_attention,
        [torch.tensor([[NAN, 1], [1, 2]]), real(3, 2), real(3, 2), torch.ones(2, 3).tril().bool()],
    ),
    "fused layers": (
        fused_layers(),
        [real(2, 5, 8), torch.ones(5, 5).triu(1).bool(), torch.arange(5) > torch.tensor([[2], [3]])],
    ),
    **{f"pools of {n} axes": (pools(n), [real(2, 2, *[6, 7, 6][:n])]) for n in (1, 2, 3)},
    "pools of NaN": (pools(2), [with_nan(real(2, 2, 6, 7))]),
    **{
        f"convolutions of {n} axes": (convolutions(n), [real(2, 4, *[5] * n), real(4, 2, *[3] * n), real(4)])
        for n in (1, 2, 3)
    },
    "resizes of 1 axis": (resized("nearest", "nearest-exact", "linear"), [real(1, 2, 6)]),
    "resizes of 2 axes": (resized("nearest", "nearest-exact", "bilinear", "bicubic"), [real(1, 2, 6, 7)]),
    "resizes of one pixel": (
        lambda x: [F.interpolate(x, (3, 4), mode=mode) for mode in ("nearest", "bicubic")],
        [real(1, 2, 1, 1)],
    ),
    "resizes of 3 axes": (resized("nearest", "trilinear"), [real(1, 2, 3, 4, 5)]),
    "borders": (
        lambda x: [
            F.pad(y, pads, mode)
            for mode in ("reflect", "replicate", "circular")
            for y, pads in [(x[0, 0], (1, 2)), (x[0], (2, 0, 1, 1)), (x, (1,) * 6), (x[0, 0], (3, -1))]
        ],
        [real(1, 2, 3, 4, 5)],
    ),
    "patches": (
        lambda x: (F.unfold(x, 2, padding=1), F.fold(x[0], (3, 4), 2), F.pixel_shuffle(x, 2), F.glu(x, 1)),
        [real(1, 4, 4, 6)],
    ),
    "grids": (
        lambda x, grid: [
            F.grid_sample(x, grid, mode, border, False)
            for mode, border in [("bilinear", "zeros"), ("nearest", "border"), ("bicubic", "reflection")]
        ],
        [real(2, 2, 4, 5), real(2, 3, 3, 2)],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_operators(name):
    function, inputs = CASES[name]
    check(function, *inputs, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize(
    "name", ["gathers", "index", "index_put", "scatters", "products", "attention", "pools of 2 axes"]
)
def test_operators_with_symbolic_sizes(name):
    function, inputs = CASES[name]
    check(function, *inputs, fast=compiled(function, dynamic=True), atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("factor", [1.1, 2.1])
def test_pytorch_resizes_where_its_own_kernels_disagree(factor):
    check(lambda x: F.interpolate(x, scale_factor=factor), real(1, 2, 6), in_pytorch=["upsample_nearest1d.vec"])


def test_the_core_operators_that_pytorch_runs_are_those_in_the_docs():
    names = [name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    core = [op for op in map(overload, names) if torch.Tag.core in op.tags and not op._schema.is_mutable]
    left = {name_of(op) for op in core if name_of(op) not in TABLE and op not in decompositions()}
    left = {name for name in left if "backward" not in name and not name.startswith("sym_")}
    assert left == {
        *("_embedding_bag", "_fft_c2r", "_fft_r2c", "_local_scalar_dense", "as_strided", "nonzero"),
        *("native_dropout", "rand", "randn", "randperm"),
    }
