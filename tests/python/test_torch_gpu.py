"""The torch.compile back end on a GPU. It needs only pytest, torch and the package: `pytest --noconftest` runs it."""

import copy

import pytest

from torch_checks import check, check_training, compiled, fresh_dynamo, report_of, torch, train  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
nn, F = torch.nn, torch.nn.functional
STALL_CYCLES = 400_000_000  # about a fifth of a second
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.qkv = nn.Conv2d(8, 64, 3, padding=1), nn.BatchNorm2d(64), nn.Linear(64, 192)
        self.cuda().eval()

    def forward(self, x):
        tokens = self.norm(self.conv(x)).relu().flatten(2).mT
        q, k, v = self.qkv(tokens).unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2) * torch.tensor(2.0)


def images(width=8):
    return torch.randn(2, 8, 8, width, device="cuda")


@pytest.fixture(autouse=True)
def true_f32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def test_a_call_follows_a_side_stream_and_does_not_wait():
    net, x, fresh = Net(), images(), images()
    fast, expected, side = compiled(net), net(fresh), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        for _ in range(4):
            fast(x) + 0
        side.synchronize()
        torch.cuda._sleep(STALL_CYCLES)
        actual = fast(x.copy_(fresh)) + 0
        assert not side.query()
    side.synchronize()
    torch.testing.assert_close(actual, expected, **CLOSE)


def test_a_captured_call_replays_with_new_inputs():
    net, x = Net(), images()
    fast, graph = compiled(net), torch.cuda.CUDAGraph()
    for _ in range(3):
        fast(x)
    with torch.cuda.graph(graph):
        y = fast(x) + 1
    for _ in range(3):
        x.copy_(images())
        graph.replay()
        fast(images())
        torch.testing.assert_close(y, net(x) + 1, **CLOSE)


def test_changed_weights_are_noticed():
    net, x = Net(), images()
    fast = compiled(net)
    assert check(net, x, fast=fast, **CLOSE).constant_weights >= 8
    for change in (lambda: net.conv.weight.data.mul_(2), lambda: (net.train()(images()), net.eval())):
        before = fast(x)
        change()
        assert not torch.allclose(fast(x), before, **CLOSE)
        check(net, x, fast=fast, **CLOSE)


def test_inference_mode_gives_the_same_steps():
    net, x = Net(), images()
    [plan] = check(net, x, **CLOSE).plans
    with torch.inference_mode():
        [other] = check(net, x, **CLOSE).plans
    assert len(other.steps) == len(plan.steps)


def test_autocast_and_half():
    net, x = Net(), images()
    with torch.autocast("cuda"):
        check(net, x, rtol=1e-2, atol=1e-2)
    [plan] = check(net.half(), x.half().to(memory_format=torch.channels_last), rtol=1e-2, atol=1e-2).plans
    assert any("attention" in step.operations for step in plan.steps)


def test_pytorch_runs_an_operator_between_two_plans():
    def function(x, number):
        return torch.lgamma(x.abs() + number).sum(-1), x.sum().cpu() + 1

    fast = compiled(function, dynamic=True)
    for width in (5, 6):
        check(
            function,
            images(width),
            torch.tensor(width),
            fast=fast,
            in_pytorch=["lgamma", "_to_copy", "add.Tensor"],
            **CLOSE,
        )


def test_training_draws_the_masks_of_eager_mode():
    layers = nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.SiLU(), nn.Dropout(0.25), nn.AvgPool2d(2), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(144, 4)).cuda()
    data = [(images(), torch.randint(4, (2,), device="cuda")) for _ in range(4)]
    report = check_training(model, lambda run, x, labels: F.cross_entropy(run(x), labels), data, ["native_dropout"])
    assert len(report.plans) == 8


def check_under_autocast(model, loss_of, batch, has_dropout=False):
    """The gradients lie as near to those in f32 as eager mode's do. In f32, attention would draw other masks."""

    def gradient(model, run, narrow=True):
        found = train(model, run, torch.autocast("cuda", torch.bfloat16, narrow)(loss_of), [batch], 0)[1][0]
        return torch.cat([values.flatten() for values in found.values()])

    twin = copy.deepcopy(model)
    eager = gradient(twin, twin)
    actual, report = report_of(gradient, model, compiled(model))
    if has_dropout:
        assert (actual - eager).norm() < 0.05 * eager.norm()
    else:
        exact = gradient(twin, twin, narrow=False)
        assert (actual - exact).norm() < 2 * (eager - exact).norm()
        assert len(report.plans) == 2 and not report.fallbacks
    return report


def test_training_a_residual_block_under_autocast():
    block = pytest.importorskip("torchvision.models.resnet").BasicBlock(64, 64)
    model = nn.Sequential(block, nn.MaxPool2d(3, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()).cuda()
    batch = torch.randn(8, 64, 16, 16, device="cuda"), torch.randint(64, (8,), device="cuda")
    report = check_under_autocast(model, lambda run, x, labels: F.cross_entropy(run(x), labels), batch)
    assert any("conv_weight_gradient" in step.operations for step in report.plans[1].steps)


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_training_gpt2_under_autocast(dropout):
    hf = pytest.importorskip("transformers")
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=256, n_embd=128, n_layer=1, n_head=2, use_cache=False, **rates))
    model.loss_type = "ForCausalLM"  # or it logs a warning, which ends Dynamo's graph
    batch = [torch.randint(256, (2, 128), device="cuda")]
    report = check_under_autocast(model.cuda(), lambda run, ids: run(ids, labels=ids).loss, batch, dropout > 0)
    assert all("attention" in one.operator or one.operator == "native_dropout" for one in report.fallbacks)
    assert dropout or any("attention_gradient" in step.operations for step in report.plans[1].steps)
