"""The torch.compile back end on a GPU. It needs only pytest, torch and the package: `pytest --noconftest` runs it."""

import pytest

from torch_checks import check, compiled, fresh_dynamo, torch  # noqa: F401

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
