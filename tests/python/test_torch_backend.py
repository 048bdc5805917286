"""A module under torch.compile(backend="rabbet"): its weights, aliases, shapes and fallbacks."""

import copy
import gc
import re
import threading
import tomllib
import weakref
from pathlib import Path

import pytest

from torch_checks import backend, check, compiled, explain, fresh_dynamo, report_of, torch  # noqa: F401

pytestmark = pytest.mark.slow
nn, F = torch.nn, torch.nn.functional


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Linear(4, 4)
        self.eval()

    def forward(self, x):
        return self.head(self.norm(self.conv(x)).relu().mean((2, 3)))


def images():
    return torch.randn(2, 3, 6, 6)


def test_the_entry_point_is_found_with_no_import_and_the_manuals_examples_run(python, save):
    root = Path(__file__).parents[2]
    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    entry = project["entry-points"]["torch_dynamo_backends"]["rabbet"]
    save("rabbet-0.dist-info/METADATA", "Name: rabbet\nVersion: 0\n")
    save("rabbet-0.dist-info/entry_points.txt", f"[torch_dynamo_backends]\nrabbet = {entry}\n")
    python("import sys, rabbet; assert 'torch' not in sys.modules")
    examples = re.findall(r"```python\n(.*?)```", (root / "docs" / "torch.md").read_text(), re.DOTALL)
    assert "import rabbet" not in examples[0]
    printed = python("\n".join([*examples, "torch.testing.assert_close(features, module(images), atol=1e-2, rtol=0)"]))
    assert "conv" in printed


def in_inference_mode(net):
    with torch.inference_mode():
        net.conv.weight.mul_(2)


def take_a_step(net):
    with torch.enable_grad():
        net(images()).sum().backward()
    torch.optim.Adam(net.parameters(), 0.1, fused=True).step()


CHANGES = {
    "in place": lambda net: net.conv.weight.mul_(2),
    "through data": lambda net: net.conv.weight.data[0].add_(1),
    "through numpy": lambda net: net.head.bias.detach().numpy().fill(3),
    "in inference mode": in_inference_mode,
    "load_state_dict": lambda net: net.load_state_dict(Net().state_dict()),
    "assigned state": lambda net: net.load_state_dict(Net().state_dict(), assign=True),
    "new parameter": lambda net: setattr(net.head, "bias", nn.Parameter(torch.ones(4))),
    "new data": lambda net: setattr(net.head.bias, "data", torch.ones(4)),
    "another weight's data": lambda net: setattr(net.head.bias, "data", net.conv.bias.data),
    "new buffer": lambda net: setattr(net.norm, "running_var", torch.full((4,), 9.0)),
    "statistics": lambda net: (net.train()(images()), net.eval()),
    "optimiser": take_a_step,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_weight_is_noticed(change):
    net, x = Net(), images()
    fast = compiled(net)
    report = check(net, x, fast=fast)
    assert (report.constant_weights, report.passed_weights) == (8, 0)
    before = fast(x)
    CHANGES[change](net)
    assert not torch.allclose(fast(x), before)
    check(net, x, fast=fast)


def test_weights_made_in_inference_mode_are_watched():
    with torch.inference_mode():
        net, x = Net(), images()
        fast = compiled(net)
        assert check(net, x, fast=fast).constant_weights == 8
        net.conv.weight.mul_(2)
        check(net, x, fast=fast)
        check(lambda x: x * torch.tensor(2.0), x)


def test_a_weight_that_moves_within_its_storage_is_noticed():
    net, x, rows = Net(), images(), torch.randn(2, 4)
    fast = compiled(net)
    for row in rows:
        net.head.bias.data = row
        check(net, x, fast=fast)


def test_the_sign_of_a_zero_counts_as_a_change():
    layer, x = nn.PReLU(init=0.0), torch.ones(2)

    def function(x):
        return x / layer.weight

    fast = compiled(function)
    for _ in range(2):
        check(function, x, fast=fast)
        layer.weight.neg_()


def test_a_call_sees_a_change_that_another_thread_is_just_noticing(monkeypatch):
    net, x, results, mark = Net(), images(), [], torch._lazy_clone
    fast = compiled(net)
    fast(x)
    net.head.bias.add_(1)
    other = threading.Thread(target=torch.no_grad()(lambda: results.append(fast(x))))

    def mark_and_pause(weight):
        mark(weight)
        if other.ident is None:
            other.start()
            other.join(0.5)

    monkeypatch.setattr(torch, "_lazy_clone", mark_and_pause)
    results.append(fast(x))
    other.join()
    torch.testing.assert_close(results, [net(x)] * 2)


def test_two_graphs_both_notice_one_change():
    net, x = Net(), images()
    functions = [lambda x: net(x) + 1, lambda x: net(x) * 2]
    fast = list(map(compiled, functions))
    for _ in range(2):
        for function, one in zip(functions, fast, strict=True):
            check(function, x, fast=one)
        net.conv.weight.data.mul_(2)


@pytest.fixture
def traces(monkeypatch):
    """One entry for each time that the engine traces a piece."""
    from rabbet._torch.piece import Piece

    seen, trace = [], Piece._trace
    monkeypatch.setattr(Piece, "_trace", lambda *given: seen.append(1) or trace(*given))
    return seen


def test_instances_share_a_graph_and_keep_their_plans(traces):
    nets, x = [Net(), Net()], images()
    fast = list(map(compiled, nets))
    for _ in range(3):
        for net, one in zip(nets, fast, strict=True):
            check(net, x, fast=one)
            net.conv.weight.data_ptr()  # as an operator may, which only reads
    assert len(traces) == 2


def test_a_module_and_its_constants_are_freed():
    from rabbet._torch.weights import watches

    net = Net()
    compiled(net)(images())
    storage, snapshot = weakref.ref(net.conv.weight.untyped_storage()), weakref.ref(watches.snapshot(net.conv.weight))
    assert snapshot() is not None
    net.double()
    gc.collect()
    assert storage() is None and snapshot() is None


@pytest.mark.parametrize("change", ["in place", "new data"])
def test_a_weight_that_keeps_changing_becomes_an_argument(change, traces):
    net, x = Net(), images()
    fast = compiled(net)
    with pytest.warns(RuntimeWarning, match="1 parameters or buffers keep changing"):
        for _ in range(8):
            torch.testing.assert_close(fast(x), net(x), rtol=1e-4, atol=1e-4)
            CHANGES[change](net)
    assert len(traces) == 4
    assert explain(fast, x).passed_weights == 1


def test_a_weight_that_others_keep_reading_by_its_address_is_not_compared_for_ever():
    net, x = Net(), images()
    fast = compiled(net)
    with pytest.warns(RuntimeWarning, match="1 parameters or buffers"):
        for _ in range(50):
            fast(x), net.head.bias.data_ptr()
    assert check(net, x, fast=fast).passed_weights == 1


def test_memory_that_others_hold_is_read_on_each_call():
    net, x = Net(), images()
    array = net.head.bias.detach().numpy()
    net.conv.bias.share_memory_()
    fast = compiled(net)
    assert check(net, x, fast=fast).passed_weights == 2
    array += 1
    check(net, x, fast=fast)


def test_nothing_is_constant_without_freeze():
    net = Net()
    assert check(net, images(), fast=compiled(net, freeze=False)).constant_weights == 0


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float16, 4e-3), (torch.bfloat16, 3e-2), (torch.float64, 1e-12)]
)
def test_a_module_may_change_its_dtype(dtype, tolerance):
    net, x = Net(), images()
    fast = compiled(net)
    check(net, x, fast=fast)
    check(net.to(dtype), x.to(dtype), fast=fast, atol=tolerance, rtol=tolerance)


def test_autocast():
    layer = nn.TransformerEncoderLayer(16, 2, 32).eval()
    with torch.autocast("cpu", torch.bfloat16):
        for module, x in [(Net(), images()), (layer, torch.randn(2, 5, 16))]:
            [plan] = check(module, x, atol=3e-2, rtol=3e-2).plans
            assert any(step.work.dtype == "bf16" for step in plan.steps)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_attention_and_its_options_reach_the_engine(mode):
    layer, x = nn.TransformerEncoderLayer(128, 2, 64, batch_first=True).eval(), torch.randn(2, 64, 128)
    with mode():
        report = explain(compiled(layer, precision="f16"), x, target="sm_90")
    assert not report.fallbacks
    assert sum("attention" in step.operations for step in report.plans[0].steps) == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"precision": "f8"}}, "unknown precision 'f8'"),
        ({"options": {"speed": 1}}, "unknown option 'speed'"),
        ({"options": {"device": "cpu"}}, "takes no device"),
        ({"options": {"freeze": "no"}}, "freeze must be"),
        ({"mode": "max-autotune"}, "has no mode 'max-autotune'"),
    ],
)
def test_bad_options_are_named(settings, message):
    with pytest.raises(Exception, match=message):
        torch.compile(lambda x: x + 1, backend=backend, **settings)(torch.ones(2))


def test_writes_to_inputs_and_buffers():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x, same):
            x[0].mul_(2)
            self.total += same.sum(0)
            return self.total * 2

    eager, module, x = Counter(), Counter(), torch.randn(2, 3)
    fast, y = compiled(module), x.clone()
    for _ in range(3):
        torch.testing.assert_close((fast(y, y[:]), y, module.total), (eager(x, x[:]), x, eager.total))


def test_results_alias_and_lie_as_in_eager_mode():
    weight = nn.Parameter(torch.randn(4, 3, 1, 1))

    def function(x, last):
        y = x + 1
        aliases = x, x[0].T if x.ndim == 3 else x[0], y, y[:, 1], y.expand(2, *y.shape), y.clone(), x.clone(), weight[0]
        return *aliases, (x * 2).mT, x.mT * 2, x.mT.contiguous(), F.conv2d(last, weight), last.relu().contiguous()

    inputs = images(), images().to(memory_format=torch.channels_last)
    actual, report = report_of(compiled(function), *inputs)
    expected = function(*inputs)
    torch.testing.assert_close(actual, expected, check_stride=True)
    assert not report.fallbacks

    def sharing(results):
        storages = [x.untyped_storage().data_ptr() for x in (*inputs, weight, *results)]
        return list(map(storages.index, storages))

    assert sharing(actual) == sharing(expected)


def test_a_result_of_constants_is_new_each_time():
    fast = compiled(lambda: torch.arange(3.0) * 2)
    fast().zero_()
    assert fast().tolist() == [0, 2, 4]


def test_a_graph_that_turns_gradients_off_itself_runs_in_rabbet():
    net = Net()

    def function(x):
        with torch.no_grad():
            return net(x)

    with torch.enable_grad():
        _, report = report_of(compiled(function), images())
    assert report.plans and not report.fallbacks


def test_training_mode_without_gradients():
    net, x = nn.Sequential(Net(), nn.Dropout(), nn.Linear(4, 4), nn.Dropout()).train(), images()
    twin = copy.deepcopy(net)
    fast = compiled(net)
    for seed in range(2):
        torch.manual_seed(seed)
        actual, report = report_of(fast, x)
        torch.manual_seed(seed)
        torch.testing.assert_close((actual, net.state_dict()), (twin(x), twin.state_dict()))
    assert [fallback.reason for fallback in report.fallbacks] == ["it draws from PyTorch's generator"] * 2


def test_pytorch_runs_what_rabbet_lacks():
    def function(x):
        spectrum = torch.fft.rfft((x + 1).mT).abs()
        return torch.lgamma(spectrum.relu() + 1).mT.contiguous().view(-1) * x.sum()

    x, fast = torch.randn(4, 6), compiled(function)
    with pytest.warns(RuntimeWarning, match=r"lgamma \(Rabbet lacks it\)"):
        fast(x)
    report = check(function, x, fast=fast, in_pytorch=["_fft_r2c", "abs", "lgamma"])
    assert len(report.plans) == 3
    assert "In PyTorch: 1 x abs (it has a tensor of torch.complex64)" in repr(report)


def test_sizes_and_branches_that_depend_on_data():
    def function(x):
        kept = (x * 2)[x > 0]
        return torch.cond(kept.sum() > 3, torch.sin, torch.cos, (x,)) + kept.shape[0], kept + x.max().item()

    fast = compiled(function)
    for _ in range(3):
        check(function, torch.randn(9), fast=fast, in_pytorch=["index.Tensor", "cond"])


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places, self.qkv = nn.Embedding(50, 128), nn.Embedding(200, 128), nn.Linear(128, 384)

    def forward(self, ids):
        batch, length = ids.shape
        x = self.words(ids) + self.places(torch.arange(length))
        q, k, v = self.qkv(x).view(batch, length, 3, 2, 64).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(batch, length, -1)
        return F.layer_norm(x + y, [128])[:, length // 2 :].sum(1) / length


@pytest.mark.parametrize("dynamic", [True, None])
def test_a_range_of_lengths_shares_a_trace_and_a_plan(dynamic, traces):
    net = Text()
    fast = compiled(net, dynamic=dynamic)
    for length in range(97, 110):
        ids = torch.randint(50, (2, length))
        torch.testing.assert_close(fast(ids), net(ids))
    assert len(traces) <= 4
    [plan] = explain(fast, ids).plans
    assert [(axis.axis, axis.capacity, axis.pinned_by) for axis in plan.free_axes] == [(1, 112, "")]


def test_numbers_that_change():
    def function(x, count, factor):
        return x[:count] * factor + count, x.new_full((count, 2), x.shape[0] ** 0.5), F.interpolate(x[None], count)

    fast = compiled(function, dynamic=True)
    for rows, count, factor in [(5, 2, 0.5), (6, 3, 1.5), (7, 4, 2.5), (7, 9, -1.0)]:
        check(function, torch.randn(rows, 3), count, factor, fast=fast)


@pytest.mark.parametrize("form", [float, torch.tensor], ids=["float", "tensor"])
@pytest.mark.parametrize("name", ["mul", "div", "floor_divide"])
def test_a_scalar_keeps_its_range_beside_16_bits(name, form):
    """From the second value on, Dynamo passes a float as a tensor."""
    x = torch.tensor([0.01, 0.1, 1, 1000]).half()
    fast = compiled(function := lambda x, scale: getattr(torch, name)(x, scale))
    for scale in (0.1, 1e5, 2e5, 1e-8):
        check(function, x, form(scale), fast=fast, rtol=1e-3, atol=1e-7)


def test_a_masked_mean_of_more_values_than_f16_counts():
    mask = torch.ones(300, 300, dtype=torch.bool)
    check(lambda x, mask: (x * mask).sum() / mask.sum(), torch.full(mask.shape, 0.1).half(), mask)


def test_a_tensor_of_one_double_is_no_python_float(traces):
    fast = compiled(lambda x, time: x * time)
    for _ in range(3):
        check(lambda x, time: x * time, torch.randn(2), torch.rand((), dtype=torch.float64), fast=fast)
    assert len(traces) == 1
