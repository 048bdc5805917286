"""Optimisers, schedules and clipping, against their formulas in NumPy and against torch.optim."""

import math

import numpy as np
import pytest

import rabbet as rb
from rabbet import optim

SHAPES = {"kernel": (4, 3, 2, 2), "bias": (5,), "gain": ()}
CASES = [
    ("SGD", {"rate": 0.1}),
    ("SGD", {"rate": 0.1, "momentum": 0.9, "weight_decay": 0.05}),
    ("SGD", {"rate": 0.1, "momentum": 0.8, "nesterov": True}),
    ("AdaGrad", {}),
    ("AdaGrad", {"rate": 0.1, "rate_decay": 0.2, "weight_decay": 0.1, "initial_sum": 0.5, "epsilon": 0.01}),
    ("RMSProp", {}),
    ("RMSProp", {"alpha": 0.9, "epsilon": 0.01, "weight_decay": 0.1, "momentum": 0.5, "centered": True}),
    ("Adam", {}),
    ("Adam", {"rate": 0.05, "betas": (0.0, 0.9), "epsilon": 0.01, "weight_decay": 0.1}),
    ("AdamW", {}),
    ("AdamW", {"rate": 0.05, "betas": (0.8, 0.95), "weight_decay": 0.3}),
]


def draw(seed, dtype=np.float32):
    random = np.random.default_rng(seed)
    return {name: random.standard_normal(shape).astype(np.float32).astype(dtype) for name, shape in SHAPES.items()}


def tensors(seed, dtype="f32"):
    return rb.map_arrays(lambda array: rb.tensor(array, dtype), draw(seed))


def expected(kind, options, p, grads, rates=None):
    """The published algorithms, in f64."""
    get = options.get
    decay = get("weight_decay", 0.01 if kind == "AdamW" else 0)
    p, m, v, b = p.astype(np.float64), 0.0, get("initial_sum", 0.0), 0.0
    for t, g in enumerate(grads, 1):
        rate = rates[t - 1] if rates else get("rate", 0.01 if kind in ("AdaGrad", "RMSProp") else 0.001)
        g = g.astype(np.float64) + (0 if kind == "AdamW" else decay * p)
        if kind == "SGD":
            b = get("momentum", 0) * b + g
            p = p - rate * (g + get("momentum") * b if get("nesterov") else b)
        elif kind == "AdaGrad":
            v = v + g**2
            p = p - rate / (1 + (t - 1) * get("rate_decay", 0)) * g / (v**0.5 + get("epsilon", 1e-10))
        elif kind == "RMSProp":
            v += (1 - get("alpha", 0.99)) * (g**2 - v)
            m += (1 - get("alpha", 0.99)) * (g - m) if get("centered") else 0
            b = get("momentum", 0) * b + g / ((v - m**2) ** 0.5 + get("epsilon", 1e-8))
            p = p - rate * b
        else:
            b1, b2 = get("betas", (0.9, 0.999))
            m, v = m + (1 - b1) * (g - m), v + (1 - b2) * (g**2 - v)
            change = m / (1 - b1**t) / ((v / (1 - b2**t)) ** 0.5 + get("epsilon", 1e-8))
            p = p - rate * (change + (decay * p if kind == "AdamW" else 0))
    return p


def update(params, optimizer, grads):
    optimizer.update(params, grads)


@pytest.mark.parametrize(("kind", "options"), CASES)
@pytest.mark.parametrize(("precision", "dtype"), [(None, "f32"), ("f32", "f32"), ("bf16", "f32"), ("f32", "f64")])
def test_updates_follow_the_formulas(kind, options, precision, dtype):
    params = tensors(0, dtype)
    optimizer = getattr(optim, kind)(params, **options)
    step = rb.compile(update, precision=precision) if precision else update
    for seed in range(1, 9):
        step(params, optimizer, tensors(seed, dtype))
    assert optimizer.step.item() == 8
    for name, start in draw(0).items():
        want = expected(kind, options, start, [draw(seed)[name] for seed in range(1, 9)])
        np.testing.assert_allclose(params[name].numpy(), want, rtol=0, atol=1e-6 if dtype == "f32" else 1e-14)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "options"), CASES)
def test_updates_schedules_and_clipping_follow_torch(kind, options):
    torch = pytest.importorskip("torch")
    names = {"rate": "lr", "rate_decay": "lr_decay", "epsilon": "eps", "initial_sum": "initial_accumulator_value"}
    theirs = [torch.tensor(array, requires_grad=True) for array in draw(0, np.float64).values()]
    peer = getattr(torch.optim, {"AdaGrad": "Adagrad", "RMSProp": "RMSprop"}.get(kind, kind))
    peer = peer(theirs, **{names.get(name, name): value for name, value in options.items()})
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(peer, 30, 1e-4)
    params = tensors(0, "f64")
    optimizer = getattr(optim, kind)(params, **options)
    optimizer.rate = optim.Cosine(optimizer.rate, 30, 1e-4)
    step = rb.compile(lambda p, o, g: o.update(p, optim.clip_by_norm(optim.clip_by_value(g, 1.5), 6.5)))
    for seed in range(1, 31):
        step(params, optimizer, tensors(seed, "f64"))
        for param, grad in zip(theirs, draw(seed, np.float64).values(), strict=True):
            param.grad = torch.tensor(grad)
        torch.nn.utils.clip_grad_value_(theirs, 1.5)
        torch.nn.utils.clip_grad_norm_(theirs, 6.5)
        peer.step()
        schedule.step()
    for ours, want in zip(params.values(), theirs, strict=True):
        np.testing.assert_allclose(ours.numpy(), want.detach().numpy(), rtol=0, atol=1e-12)


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@pytest.mark.parametrize("step", [update, rb.compile(update), rb.compile(update, precision="bf16")])
def test_master_weights_keep_steps_that_16_bits_would_lose(dtype, step):
    params = [rb.ones(3, dtype)]
    optimizer = optim.SGD(params, 2.0**-13)
    for _ in range(64):
        step(params, optimizer, [rb.ones(3, dtype)])
    assert params[0].tolist() == optimizer.state["master"]["0"].tolist() == [1 - 2.0**-7] * 3
    params[0][1] = 4
    step(params, optimizer, [rb.ones(3, dtype)])
    assert optimizer.state["master"]["0"].tolist() == [1 - 65 * 2.0**-13, 4 - 2.0**-13, 1 - 65 * 2.0**-13]


def test_state_has_its_parameters_layout():
    params = [rb.channels_last(rb.ones((2, 3, 4, 5), "bf16")), rb.ones((3, 4)).T, rb.ones((3, 8))[:, ::2]]
    state = optim.Adam(params).state
    assert [tensor.strides for tensor in state["mean"].values()] == [(60, 1, 15, 3), (1, 4), (4, 1)]
    assert state["master"]["0"].strides == (60, 1, 15, 3)
    assert {tensor.dtype for _, tensor in rb.named_arrays(state)} == {rb.DType.f32}


SCHEDULES = [
    (optim.Linear(0.5, 4, 0.1), [0.5, 0.4, 0.3, 0.2, 0.1, 0.1]),
    (optim.Cosine(1, 4), [1, 0.5 + math.sqrt(2) / 4, 0.5, 0.5 - math.sqrt(2) / 4, 0, 0]),
    (optim.Step(1, 2, 0.5), [1, 1, 0.5, 0.5, 0.25, 0.25]),
    (optim.Exponential(0.5, 0.5), [0.5, 0.25, 0.125, 0.0625]),
    (optim.Exponential(0.5, 0), [0.5, 0, 0]),
    (optim.WarmUp(4, 0.2), [0.05, 0.1, 0.15, 0.2, 0.2]),
    (optim.WarmUp(0, 0.2), [0.2, 0.2]),
    (optim.WarmUp(2, optim.Linear(1, 2)), [0.5, 1, 1, 0.5, 0, 0]),
]


@pytest.mark.parametrize(("schedule", "rates"), SCHEDULES)
def test_a_schedule_sets_each_rate_in_one_trace(schedule, rates):
    np.testing.assert_allclose([schedule(step).item() for step in range(len(rates))], rates, rtol=1e-6)
    traces = []
    step = rb.compile(lambda *arguments: traces.append(update(*arguments)), precision="bf16")
    params = tensors(0)
    optimizer = optim.AdamW(params, schedule)
    for seed in range(len(rates)):
        step(params, optimizer, tensors(seed))
    want = expected("AdamW", {}, draw(0)["bias"], [draw(seed)["bias"] for seed in range(len(rates))], rates)
    np.testing.assert_allclose(params["bias"].numpy(), want, rtol=0, atol=1e-6)
    assert len(traces) == 1


def test_a_slow_decay_keeps_its_digits():
    assert optim.Exponential(1, 1 - 1e-7)(10**7).item() == pytest.approx(math.exp(-1), rel=1e-6)


@pytest.mark.parametrize("as_tensor", [False, True])
def test_the_rate_may_change_between_steps(as_tensor):
    params, step = np.zeros(2, np.float32), rb.compile(update)
    optimizer = optim.SGD(params)
    for rate in 0.5, 0.25, 2:
        optimizer.rate = rb.tensor(rate, "f32") if as_tensor else rate
        step(params, optimizer, rb.ones(2))
    assert params.tolist() == [-2.75] * 2


def test_a_compiled_step_fits_a_line():
    x = rb.normal((64, 3), 1)
    y = x @ rb.tensor([1, -2, 3], "f32") + 0.5
    params = {"w": rb.zeros(3), "b": rb.zeros(())}
    optimizer = optim.SGD(params, 0.1, momentum=0.5)

    @rb.compile
    def step(params, optimizer, x, y):
        optimizer.update(params, rb.grad(lambda p: rb.mean(rb.square(x @ p["w"] + p["b"] - y)))(params))

    for _ in range(60):
        step(params, optimizer, x, y)
    np.testing.assert_allclose([*params["w"].tolist(), params["b"].item()], [1, -2, 3, 0.5], atol=1e-4)


def test_clipping():
    grads = {"a": rb.tensor([300, 0], "f16"), "b": [np.array([[-400]], np.float32)]}
    assert optim.global_norm(grads).item() == 500
    clipped = optim.clip_by_norm(grads, 5)
    assert (clipped["a"].dtype, clipped["a"].tolist()) == (rb.DType.f16, [3, 0])
    assert clipped["b"][0].item() == pytest.approx(-4)
    assert optim.clip_by_norm(grads, 501)["b"][0].item() == -400
    assert [grad.tolist() for _, grad in rb.named_arrays(optim.clip_by_value(grads, 2))] == [[2, 0], [[-2]]]


def read_only():
    array = np.ones(2, np.float32)
    array.flags.writeable = False
    return array


ONE = rb.ones((2, 2))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: optim.SGD(ONE, -1), "SGD: rate must be at least 0 and finite, but is -1"),
        (lambda: optim.SGD(ONE, math.nan), "but is nan"),
        (lambda: optim.SGD(ONE, "0.1"), "rate must be a number, but got a str"),
        (lambda: optim.SGD(ONE, rb.ones(2)), "must be one float"),
        (lambda: optim.SGD(ONE, nesterov=True), "nesterov needs a momentum"),
        (lambda: optim.Adam(ONE, betas=(0.9, 1)), "betas must be at least 0 and below 1"),
        (lambda: optim.AdamW(ONE, betas=0.9), "AdamW: betas must be two numbers"),
        (lambda: optim.RMSProp(ONE, alpha=1.5), "alpha"),
        (lambda: optim.AdaGrad(ONE, epsilon=-1), "epsilon"),
        (lambda: optim.Cosine(0.1, 0), "Cosine: steps must be at least 1"),
        (lambda: optim.WarmUp(0.1, 10), "steps must be a whole number"),
        (lambda: optim.clip_by_norm(ONE, -1), "limit must be at least 0"),
        (lambda: optim.Adam({}), "a dict with no array in it"),
        (lambda: optim.Adam({"n": rb.ones(2, "i32")}), "'n' holds i32"),
        (lambda: optim.Adam({"w": read_only()}), "'w' is read-only"),
        (lambda: optim.Adam({"w": rb.broadcast_to(ONE, (3, 2, 2))}), "'w' is a broadcast view"),
        (lambda: optim.Adam({"a": ONE, "b": ONE}), "'a' and 'b' share memory"),
        (lambda: optim.Adam({"a": ONE, "b": ONE.T}), "'a' and 'b' share memory"),
        (lambda: optim.Adam({"a": ONE, "b": ONE[1]}), "'a' and 'b' share memory"),
        (lambda: optim.Adam({"a.0": ONE, "a": [rb.ones(1)]}), "two arrays have the path 'a.0'"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize("step", [update, rb.compile(update)])
def test_a_refused_update_changes_nothing(step):
    params = {"a": rb.ones(2), "b": rb.ones(3)}
    optimizer, grads = optim.Adam(params), rb.map_arrays(rb.clone, params)
    for given, gradients, message in [
        (params, {"a": grads["a"]}, "the gradients lack 'b'"),
        (params, grads | {"c": rb.ones(1)}, "the gradients have 'c'"),
        (params, grads | {"b": rb.ones(1)}, r"'b' is f32\[3\] on cpu, but f32\[1\] on cpu in the gradients"),
        ({"a": params["a"]}, {"a": grads["a"]}, "made for have 'b'"),
        (params | {"b": rb.ones(3, "f16")}, grads, "the master weights lack 'b'"),
    ]:
        with pytest.raises(ValueError, match=message):
            step(given, optimizer, gradients)
    assert (params["a"].tolist(), optimizer.step.item()) == ([1, 1], 0)


def test_a_bound_step_follows_a_changed_rate():
    params = {"w": rb.zeros((1,))}
    optimizer = rb.optim.SGD(params, 1.0)
    step = rb.compile(lambda p, o: o.update(p, {"w": rb.ones((1,))}), tune="off").bind([params, optimizer], [])
    step()
    optimizer.rate = 0.25
    step()
    step()
    assert params["w"].item() == -1.5
