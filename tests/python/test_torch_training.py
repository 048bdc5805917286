"""Training through torch.compile(backend="rabbet"), against the same loop in eager mode."""

import copy

import pytest

import rabbet
from torch_checks import (  # noqa: F401
    check,
    check_training,
    compiled,
    explain,
    fresh_dynamo,
    report_of,
    torch,
    train,
)

pytestmark = pytest.mark.slow
nn, F = torch.nn, torch.nn.functional
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint


def mlp(*between):
    return nn.Sequential(nn.Linear(6, 16), nn.GELU(), *between, nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4))


def cnn():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.25), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(16, 4))


def batches(*shape, sizes=(8, 8, 8), dtype=None):
    return [(torch.randn(size, *shape, dtype=dtype), torch.randint(4, (size,))) for size in sizes]


def classify(model, x, labels):
    return F.cross_entropy(model(x), labels)


def test_an_mlp():
    report = check_training(mlp(), classify, batches(6), rate=0.3, tolerance=1e-5)
    assert len(report.plans) == 6 and report.constant_weights == 0


def test_a_resnet():
    resnet = pytest.importorskip("torchvision.models.resnet")
    model = resnet.ResNet(resnet.BasicBlock, [1, 1, 1, 1], num_classes=4)
    model.layer3, model.layer4, model.fc = nn.Identity(), nn.Identity(), nn.Linear(128, 4)
    # In f32, rounding would tip a few ReLUs the other way.
    data = batches(3, 16, 16, sizes=[4] * 3, dtype=torch.float64)
    assert len(check_training(model.double(), classify, data, tolerance=1e-9).plans) == 6


def language_model(name, dropout):
    hf = pytest.importorskip("transformers")
    if name == "gpt2":
        rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
        config = hf.GPT2Config(vocab_size=50, n_embd=32, n_layer=2, n_head=2, use_cache=False, **rates)
        model = hf.GPT2LMHeadModel(config)
        model.loss_type = "ForCausalLM"  # or it logs a warning, which ends Dynamo's graph
        return model
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
    rates = dict.fromkeys(["hidden_dropout_prob", "attention_probs_dropout_prob"], dropout)
    return hf.BertForMaskedLM(hf.BertConfig(vocab_size=50, **sizes, **rates))


@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_a_language_model_with_tied_weights(name, dropout):
    model, shown = language_model(name, dropout), torch.arange(12) < torch.tensor([[12], [7]])
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight

    def loss_of(model, ids):
        if name == "gpt2":
            return model(ids, labels=ids).loss
        return model(ids, attention_mask=shown.long(), labels=ids.where(shown, -100)).loss

    data = [[torch.randint(50, (2, 12))] for _ in range(3)]
    report = check_training(model, loss_of, data, ["native_dropout"] if dropout else [], rate=0.1, tolerance=1e-5)
    assert len(report.plans) == 6


@pytest.mark.parametrize("dynamic", [None, True])
def test_the_batch_size_may_change(dynamic):
    data = batches(3, 6, 6, sizes=[8, 5, 6, 7, 20, 21, 8])
    check_training(cnn(), classify, data, ["native_dropout"], tolerance=1e-5, dynamic=dynamic)


def test_autocast():
    def loss_of(model, x, labels):
        with torch.autocast("cpu", torch.bfloat16):
            return classify(model, x, labels)

    model = nn.Sequential(
        nn.Conv1d(5, 5, 1), nn.BatchNorm1d(5), nn.TransformerEncoderLayer(16, 2, 32, 0, "gelu", batch_first=True)
    ).extend([nn.Flatten(), nn.Linear(80, 4)])
    report = check_training(model, loss_of, batches(5, 16), tolerance=1e-2)
    assert all(any(step.work.dtype == "bf16" for step in plan.steps) for plan in report.plans)


def test_gradients_accumulate_and_a_graph_may_be_kept():
    def loss_of(model, x, labels):
        first, second = classify(model, x, labels), classify(model, -x, labels)
        first.backward(retain_graph=True)
        return first + second

    check_training(cnn(), loss_of, batches(3, 6, 6), ["native_dropout"], tolerance=1e-5)


def test_frozen_parameters_and_statistics():
    model = cnn()
    model[0].bias.requires_grad_(False), model[1].eval().weight.requires_grad_(False), model[4].eval()
    model[1].running_var.fill_(2)
    check_training(model, classify, batches(3, 6, 6), tolerance=1e-5)
    assert model[0].bias.grad is None and model[0].weight.grad is not None


def test_evaluation_between_epochs_sees_the_new_weights():
    model, data = cnn(), batches(3, 6, 6)
    twin, fast = copy.deepcopy(model), compiled(model)
    for _ in range(2):
        expected = train(twin.train(), twin, classify, data, 0.1)
        torch.testing.assert_close(train(model.train(), fast, classify, data, 0.1), expected)
        assert check(twin.eval(), data[0][0], fast=fast.eval()).constant_weights == 8


def test_pytorch_runs_what_rabbet_lacks_in_both_passes():
    class Odd(nn.Module):
        def forward(self, x):
            return torch.lgamma(x + 2)

    with pytest.warns(RuntimeWarning) as caught:
        train(model := mlp(Odd()), compiled(model), classify, batches(6), 0.1)
    assert ["lgamma" in str(caught[0].message), "digamma" in str(caught[1].message)] == [True, True]
    assert len(check_training(mlp(Odd()), classify, batches(6), ["lgamma", "digamma"]).plans) == 12


def test_equal_gradients_share_no_memory():
    class Shifts(nn.Module):
        def __init__(self):
            super().__init__()
            self.shifts = nn.ParameterList(torch.randn(shape) for shape in [(4,), (4,), (8, 4), (8, 4)])

        def forward(self, x):
            return sum(self.shifts, x)

    def loss_of(model, x, labels):
        classify(model, x, labels).backward()
        return classify(model, -x, labels)

    check_training(Shifts(), loss_of, batches(4), tolerance=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_backward_pass_sees_a_buffer_as_it_was_before_a_write(dtype):
    class Growing(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("gain", torch.ones(16, dtype=dtype))

        def forward(self, x):
            y = x * (self.gain.float() if dtype == torch.bfloat16 else self.gain + 1)
            self.gain.add_(1)
            return y

    model = mlp(Growing(), nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16)))
    check_training(model, classify, batches(6), tolerance=1e-5)


def with_context(y):
    y += F.adaptive_avg_pool2d(y, 1)
    return y


def with_pyramid(y):
    larger = F.interpolate(y, scale_factor=2.0)
    return larger[..., ::2, ::2].sin() + F.relu(y, inplace=True)


def with_a_class_barred(y):
    loss = F.cross_entropy(y, torch.ones_like(y[:, 0], dtype=torch.int64))
    y[:, 0] = -9
    return loss + y


class Headed(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 4, 3), head

    def forward(self, x):
        return self.head(self.conv(x)).mean((2, 3))


@pytest.mark.parametrize("head", [with_context, with_pyramid, with_a_class_barred])
def test_an_operand_that_eager_mode_does_not_save_may_be_written(head):
    check_training(Headed(head), classify, batches(3, 6, 6))


def test_a_pools_operand_may_be_written_after_the_call():
    x = torch.randn(2, 3, 4, 4, requires_grad=True)
    with torch.enable_grad():
        y = x * 2
        pooled = compiled(lambda y: F.adaptive_avg_pool2d(y, 1))(y)
        y.relu_()
        pooled.sum().backward()
    torch.testing.assert_close(x.grad, torch.full_like(x, 2 / 16))


@pytest.mark.parametrize(("mode", "factor"), [("nearest", 2.1), ("bilinear", 1.05)])
def test_a_resize_that_rabbet_leaves_runs_pytorchs_own_kernel(mode, factor):
    model = Headed(lambda y: F.interpolate(y, scale_factor=factor, mode=mode)[..., -3:, -3:])
    name = f"rabbet::upsample_{mode}2d"
    check_training(model, classify, batches(3, 11, 11), in_pytorch=[name, f"{name}_backward"])


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_batch_norm_may_be_checkpointed(reentrant):
    block = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
    twin, x = copy.deepcopy(block), torch.randn(4, 3, 6, 6, requires_grad=True)
    with torch.enable_grad():
        twin(x).square().mean().backward()
        compiled(lambda x: checkpoint(block, x, use_reentrant=reentrant))(x).square().mean().backward()
    torch.testing.assert_close([p.grad for p in block.parameters()], [p.grad for p in twin.parameters()])
    torch.testing.assert_close(block.state_dict(), twin.state_dict())


@pytest.mark.parametrize("dynamic", [False, True])
def test_dropout_of_a_repeated_tensor_draws_the_same_mask_without_gradients(dynamic):
    queries = torch.ones(1, 2, 5, requires_grad=True)
    fast = compiled(lambda q: F.dropout(q.expand(4, -1, -1)), dynamic)
    with torch.enable_grad():
        y, _ = report_of(checkpoint, fast, queries, use_reentrant=True)
        y.sum().backward()
    torch.testing.assert_close(queries.grad[0], y.sum(0))


def test_f16_is_refused_once_a_gradient_is_asked_for():
    model, x = mlp(), torch.randn(8, 6)
    with torch.enable_grad():
        y = compiled(model, precision="f16")(x)
        torch.testing.assert_close(y, model(x), rtol=1e-2, atol=1e-2)
        with pytest.raises(rabbet.Error, match="use bf16"):
            y.sum().backward()


def test_precision_applies_to_both_passes():
    report = check_training(mlp(), classify, batches(6), tolerance=1e-2, precision="bf16")
    assert all(any(step.work.dtype == "bf16" for step in plan.steps) for plan in report.plans)


def test_a_backward_of_ones_own_and_a_hook_are_followed():
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x * 2)
        backward = staticmethod(lambda _, dy: -dy)

    class Layer(nn.Module):
        def forward(self, x):
            y = Reverse.apply(x)
            y.register_hook(lambda dy: dy * 3)
            return y + x.detach().sin()

    check_training(mlp(Layer()), classify, batches(6), tolerance=1e-5, fullgraph=False)


def test_distributed_data_parallel_may_split_the_graph(monkeypatch):
    from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
    from torch.testing._internal.distributed.fake_pg import FakeStore

    class Layers(nn.Sequential):
        def forward(self, x):  # Dynamo starts no graph in torch's own code
            return super().forward(x)

    model, data = Layers(*mlp(nn.LayerNorm(16))), batches(6, sizes=[8, 5, 6])
    twin = copy.deepcopy(model)
    monkeypatch.setattr(torch.distributed, "_DEFAULT_FIRST_BUCKET_BYTES", 64)
    torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    try:
        with torch.enable_grad():
            shared = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1e-4)
        shared.register_comm_hook(None, noop_hook)
        actual, report = report_of(train, model, compiled(shared, fullgraph=False), classify, data, 0.1)
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close(actual, train(twin, twin, classify, data, 0.1))
    assert len(report.plans) > 6 and not report.fallbacks


def test_a_gradient_of_a_gradient_is_refused():
    x = torch.randn(8, 6, requires_grad=True)
    with torch.enable_grad(), pytest.raises(RuntimeError, match=r"double backward|create_graph"):
        [slope] = torch.autograd.grad(compiled(mlp())(x).sum(), x, create_graph=True)
        slope.square().sum().backward()


@pytest.mark.parametrize("label", [-1, 4])
def test_a_label_out_of_range_is_refused(label):
    with torch.enable_grad(), pytest.raises(rabbet.Error, match="out of range"):
        compiled(F.cross_entropy)(torch.randn(2, 4, requires_grad=True), torch.tensor([0, label]))


@pytest.mark.parametrize(("first_hidden", "operands"), [(1, 5), (2, 6)])
def test_a_constant_causal_mask_reaches_the_kernel_as_such(first_hidden, operands):
    def function(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, torch.arange(64) < torch.arange(64)[:, None] + first_hidden)

    inputs = [real(1, 2, 64, 64).requires_grad_() for _ in range(3)]
    torch.testing.assert_close(*(results_and_gradients(one, inputs) for one in (compiled(function), function)))
    narrow = [x.detach().bfloat16().requires_grad_() for x in inputs]
    report = explain(results_and_gradients, compiled(function), narrow, target="sm_90")
    [step] = [step for step in report.plans[1].steps if "attention_gradient" in step.operations]
    assert len(step.inputs) == operands


def test_saved_images_are_not_transposed():
    model = nn.Sequential(nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3))
    fast = compiled(lambda x: model(x).square().mean())
    with torch.enable_grad():
        report = explain(lambda: fast(torch.randn(4, 16, 12, 12)).backward(), target="sm_90")
    copies = [step for plan in report.plans for step in plan.steps if step.operations == ["copy"]]
    assert copies and not any(step.inputs[0].shape[:2] == (4, 32) for step in copies)


@pytest.mark.parametrize("where", ["inside", "outside", "reentrant"])
def test_checkpointing_draws_the_same_masks_again(where):
    block, x = mlp(nn.Dropout()), torch.randn(8, 6, requires_grad=True)

    def gradients(function):
        torch.manual_seed(3)
        x.grad = None
        block.zero_grad()
        with torch.enable_grad():
            function(x).square().sum().backward()
        return x.grad, [p.grad for p in block.parameters()]

    def saving(function):
        return lambda x: checkpoint(function, x, use_reentrant=where == "reentrant")

    fast = compiled(saving(block)) if where == "inside" else saving(compiled(block))
    actual, report = report_of(gradients, fast)
    torch.testing.assert_close(actual, gradients(block))
    assert len(report.plans) >= 2


def real(*shape):
    return torch.randn(shape, dtype=torch.float64)


def attention(**options):
    return lambda *operands: F.scaled_dot_product_attention(*operands, **options)


def resizes(x):
    modes = ["nearest", "nearest-exact", "bilinear", "bicubic"]
    return [F.interpolate(x, (7, 3), mode=mode) for mode in modes], F.interpolate(x[0], scale_factor=2, mode="linear")


def losses(x, y):
    labels = torch.tensor([[1, 0, 2, 2], [-100, 1, 1, 0]])
    return (
        [F.cross_entropy(x, labels, reduction=reduction) for reduction in ("none", "mean", "sum")],
        F.cross_entropy(x, labels.abs() % 3, ignore_index=1, label_smoothing=0.2),
        F.cross_entropy(x, labels, label_smoothing=0.2, weight=y[0, :, 0].detach().abs()),
        F.cross_entropy(x[0, 0], labels[0, 0]),
        F.cross_entropy(x, y.softmax(1)),
        F.cross_entropy(x, labels * 0 - 100),
        F.nll_loss(x.log_softmax(1)[..., 0], labels[:, 0]),
        [loss(x, y) for loss in (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.binary_cross_entropy_with_logits)],
    )


ACTIVATIONS = "relu relu6 gelu silu mish elu selu leaky_relu hardswish hardsigmoid softplus logsigmoid tanh sigmoid glu"
HEADS = [(2, 2, 5, 4), (2, 2, 6, 4), (2, 2, 6, 4)]
HIDES_A_ROW = (torch.arange(30).view(5, 6) % 4 > 0) & (torch.arange(5) != 2)[:, None]
CASES = {
    "activations": (lambda x: [getattr(F, name)(x * 3) for name in ACTIVATIONS.split()], [(3, 8)]),
    "convolutions": (
        lambda x, w, b: (
            F.conv2d(x, w, b, (2, 1), 1, (1, 2), 2),
            F.conv_transpose2d(x, w, b, 2, 1, 1, 2),
            F.conv1d(x[:, :2, 0], w[:, :, 0], padding="same"),
            F.conv3d(x[:, None], w[:, None].detach(), b),
        ),
        [(2, 4, 6, 7), (4, 2, 3, 3), (4,)],
    ),
    "max pools": (
        lambda x: (
            F.max_pool2d(x.relu() + x - x.detach(), 3, 2, 1, ceil_mode=True),
            F.max_pool2d(x, 2, return_indices=True),
            F.max_pool1d(x[0], 2, 1, dilation=2),
            F.max_pool3d(x, 2),
        ),
        [(2, 3, 6, 7)],
    ),
    "average pools": (
        lambda x: (
            F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
            F.avg_pool1d(x[0], 2),
            F.avg_pool3d(x, 2),
            [F.adaptive_avg_pool2d(x, size) for size in (1, (3, 7), 4)],
        ),
        [(2, 3, 6, 7)],
    ),
    "resizes": (resizes, [(2, 2, 4, 5)]),
    "norms": (
        lambda x, w, b: (
            F.layer_norm(x, [4], w, b),
            F.layer_norm(x, [4, 4]),
            F.rms_norm(x, [4], w),
            F.group_norm(x, 2, w, b),
            F.instance_norm(x, weight=w),
            F.batch_norm(x, None, None, w, b, training=True),
            F.normalize(x),
        ),
        [(3, 4, 4), (4,), (4,)],
    ),
    "embedding": (
        lambda table: [
            F.embedding(torch.tensor([[1, 3, 1], [0, 1, 4]]), table, **options)
            for options in ({}, {"padding_idx": 3}, {"scale_grad_by_freq": True})
        ],
        [(6, 4)],
    ),
    "losses": (losses, [(2, 3, 4), (2, 3, 4)]),
    "movement": (
        lambda x: (
            x[1:, ::2],
            x[0],
            x.chunk(2, 1)[1],
            F.pad(x, [1, 2], "reflect"),
            x.max(1)[0],
            x[[0, 0]],
            x.cumsum(1),
        ),
        [(3, 4)],
    ),
    "vmap": (lambda x, w: torch.vmap(lambda row: F.layer_norm(row, [4], w))(x), [(3, 2, 4), (4,)]),
    "causal attention": (attention(is_causal=True, scale=0.3), HEADS),
    "masked attention": (attention(attn_mask=HIDES_A_ROW), HEADS),
    "attention with a learnt bias": (lambda *operands: attention()(*operands).view(4, 20), [*HEADS, (2, 1, 6)]),
    "grouped attention": (attention(enable_gqa=True), [(2, 4, 5, 4), *HEADS[1:]]),
}


def results_and_gradients(function, inputs):
    with torch.enable_grad():
        results = torch.utils._pytree.tree_leaves(function(*inputs))
        floats = [result for result in results if result.requires_grad]
        torch.manual_seed(2)
        return results, torch.autograd.grad(floats, inputs, [real(*result.shape) for result in floats])


@pytest.mark.parametrize("name", CASES)
def test_operators(name):
    function, shapes = CASES[name]
    inputs = [real(*shape).requires_grad_() for shape in shapes]
    actual, report = report_of(results_and_gradients, compiled(function), inputs)
    torch.testing.assert_close(actual, results_and_gradients(function, inputs), equal_nan=True)
    assert len(report.plans) == 2 and not report.fallbacks, report.fallbacks


@pytest.mark.parametrize("name", ["norms", "attention with a learnt bias"])
def test_pytorch_can_run_the_operators_that_were_kept_whole(name, monkeypatch):
    from rabbet._torch import partition

    objection = partition.objection
    monkeypatch.setattr(partition, "objection", lambda node: "no" if "rabbet" in str(node.target) else objection(node))
    function, shapes = CASES[name]
    inputs = [real(*shape).requires_grad_() for shape in shapes]
    actual, report = report_of(results_and_gradients, compiled(function), inputs)
    torch.testing.assert_close(actual, results_and_gradients(function, inputs))
    assert any(fallback.operator.endswith("_backward") for fallback in report.fallbacks)
