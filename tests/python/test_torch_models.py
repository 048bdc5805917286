"""Published architectures, with seeded weights, through the torch.compile back end and nothing else."""

import pytest

from torch_checks import check, check_training, compiled, fresh_dynamo, torch  # noqa: F401

vision = pytest.importorskip("torchvision").models
timm = pytest.importorskip("timm")
hf = pytest.importorskip("transformers")
nn = torch.nn
pytestmark = pytest.mark.slow

SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 96}


def images(size):
    return lambda: {"x": torch.randn(2, 3, size, size)}


def text(length=12):
    mask = torch.arange(length) < torch.tensor([[length], [7]])
    return {"input_ids": torch.randint(99, (2, length)), "attention_mask": mask.long()}


def left_padded_text():
    return text() | {"attention_mask": text()["attention_mask"].flip(1)}


MODELS = {
    "resnet18": (vision.resnet18, images(32)),
    "mobilenet_v3": (vision.mobilenet_v3_small, images(32)),
    "shufflenet_v2": (vision.shufflenet_v2_x0_5, images(32)),
    "vit": (lambda: vision.VisionTransformer(32, 8, 2, 4, 64, 96), images(32)),
    "lraspp": (lambda: vision.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None), images(48)),
    "convnext": (lambda: timm.create_model("convnext_atto", ls_init_value=0.5), images(32)),
    "swin": (
        lambda: timm.models.SwinTransformer(64, embed_dim=24, depths=(2, 2), num_heads=(2, 4), window_size=4),
        images(64),
    ),
    "efficientnet": (lambda: timm.create_model("tf_efficientnet_lite0"), images(33)),
    "bert": (lambda: hf.BertModel(hf.BertConfig(vocab_size=99, **SMALL)), text),
    "gpt2": (
        lambda: hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=99, n_embd=64, n_layer=2, n_head=4, use_cache=False)),
        text,
    ),
    "llama": (
        lambda: hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=99, num_key_value_heads=2, use_cache=False, **SMALL)),
        left_padded_text,
    ),
    "t5": (lambda: hf.T5EncoderModel(hf.T5Config(vocab_size=99, d_model=64, d_ff=96, num_layers=2)), text),
}


def seeded(create):
    """New layers have gains of 1 and biases of 0, and some are all zeros, which would hide errors."""
    model = create().eval()
    for values in (
        *model.parameters(),
        *(layer.running_mean for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)),
    ):
        if values.min() == values.max():
            values.add_(torch.randn_like(values), alpha=0.1)
    return model


def assert_close_at_scale(model, fast, inputs):
    def call(module):
        return lambda: module(**inputs) if "input_ids" in inputs else module(inputs["x"])

    first = torch.utils._pytree.tree_leaves(call(model)())[0]
    return check(call(model), fast=call(fast), rtol=0, atol=1e-4 * float(first.std()))


@pytest.mark.parametrize("name", MODELS)
def test_a_model_matches_eager_mode(name):
    create, inputs = MODELS[name]
    model = seeded(create)
    report = assert_close_at_scale(model, compiled(model), inputs())
    assert len(report.plans) == 1 and report.constant_weights > 0


@pytest.mark.parametrize("name", ["bert", "llama"])
def test_a_model_with_dynamic_shapes_shares_a_plan_for_a_range(name):
    model = seeded(MODELS[name][0])
    fast = compiled(model, dynamic=True)
    for length in (65, 66, 67, 70):
        report = assert_close_at_scale(model, fast, text(length))
    [plan] = report.plans
    assert {(axis.capacity, axis.pinned_by) for axis in plan.free_axes} == {(80, "")}


@pytest.mark.parametrize("name", ["vit", "convnext", "swin", "llama", "t5", "mobilenet_v3"])
def test_a_model_has_the_gradients_of_eager_mode(name):
    create, inputs = MODELS[name]
    given = inputs()

    def loss_of(model):
        result = model(**given)[0] if "input_ids" in given else model(given["x"].double())
        return (result * torch.arange(result.shape[-1]).sin()).mean()

    in_pytorch = {"swin": ["bernoulli.p"], "t5": ["native_dropout"], "mobilenet_v3": ["bernoulli.p"]}.get(name, [])
    check_training(seeded(create).double().train(), loss_of, [()], in_pytorch, tolerance=1e-6)
