"""The benchmark's models. Their weights are seeded, so nothing is downloaded."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import timm
import torch
import torchvision
import transformers
from torch import Tensor, nn

Inputs = dict[str, Tensor]
BATCH_NORMS = nn.BatchNorm2d | nn.BatchNorm3d


@dataclass(frozen=True)
class Recipe:
    create: Callable[[], nn.Module]
    random_inputs: Callable[[int], Inputs]  # for a batch size


def random_images(batch: int) -> Inputs:
    # Pure noise averages out to much the same logits for every image, which would hide a mixed-up batch.
    tint = torch.randn(batch, 3, 1, 1)
    return {"images": torch.randn(batch, 3, 224, 224) + 0.5 * tint}


def random_padded_tokens(batch: int, count: int = 128) -> Inputs:
    lengths = torch.randint(count // 2, count, (batch, 1))
    tokens = torch.randint(1000, 30000, (batch, count))
    return {"input_ids": tokens, "attention_mask": (torch.arange(count) < lengths).long()}


class Bert(nn.Module):
    def __init__(self, **config: int) -> None:
        super().__init__()
        self.model = transformers.BertModel(transformers.BertConfig(**config), add_pooling_layer=False)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


class Gpt2(nn.Module):
    def __init__(self, **config: int) -> None:
        super().__init__()
        self.model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**config))

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False).logits


def mobilenet_v2() -> nn.Module:
    """With the ends of its residual branches marked, as a ResNet's are."""
    model = torchvision.models.mobilenet_v2()
    for block in model.features:
        if getattr(block, "use_res_connect", False):
            nn.init.zeros_(block.conv[-1].weight)
    return model


def efficientnet_b0() -> nn.Module:
    """Marked likewise."""
    model = torchvision.models.efficientnet_b0()
    for block in model.modules():
        if getattr(block, "use_res_connect", False):
            nn.init.zeros_(block.block[-1][1].weight)
    return model


def with_positive_biases(model: nn.Module) -> nn.Module:
    """With no shortcuts and no training, each norm and ReLU around zero would amplify rounding errors."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.constant_(layer.bias, 0.5)
    return model


def googlenet() -> nn.Module:
    return with_positive_biases(torchvision.models.googlenet(aux_logits=False, init_weights=False))


RECIPES = {
    "resnet18": Recipe(partial(torchvision.models.resnet18, zero_init_residual=True), random_images),
    "resnet50": Recipe(partial(torchvision.models.resnet50, zero_init_residual=True), random_images),
    "mobilenet_v2": Recipe(mobilenet_v2, random_images),
    # A new ConvNeXt scales its branches by 1e-6, which would hide any error in them.
    "convnext_tiny": Recipe(partial(timm.create_model, "convnext_tiny", ls_init_value=0.5), random_images),
    "googlenet": Recipe(googlenet, random_images),
    "efficientnet_b0": Recipe(efficientnet_b0, random_images),
    "vit_b16": Recipe(partial(timm.create_model, "vit_base_patch16_224"), random_images),
    "bert_base": Recipe(Bert, random_padded_tokens),
    "minilm": Recipe(
        partial(Bert, hidden_size=384, num_hidden_layers=6, intermediate_size=1536),
        partial(random_padded_tokens, count=37),
    ),
    "gpt2": Recipe(Gpt2, random_padded_tokens),
}


def imitate_training(model: nn.Module, inputs: Inputs) -> None:
    """Draws random gains and biases, and gives each batch norm the true statistics of its input."""
    for layer in model.modules():
        if isinstance(layer, BATCH_NORMS | nn.LayerNorm | nn.GroupNorm):
            # A zero gain marks the end of a residual branch. Trained ones stay small; at 1, rounding errors explode.
            gain = 1.0 if layer.weight.any() else 0.2
            layer.weight.uniform_(0.5 * gain, 1.5 * gain)
            if layer.bias is not None:
                layer.bias.normal_(layer.bias.mean().item(), 0.2 * gain)
        elif isinstance(bias := getattr(layer, "bias", None), nn.Parameter) and not bias.any():
            bias.normal_(std=0.02)  # an exporter drops a bias of zeros
    norms = [layer for layer in model.modules() if isinstance(layer, BATCH_NORMS)]
    for norm in norms:
        norm.momentum = 1.0
    if norms:
        model.train()(*inputs.values())
    model.eval()


def from_recipe(recipe: Recipe, training_batch: int = 8) -> nn.Module:
    torch.manual_seed(0)
    model = recipe.create().requires_grad_(False)
    imitate_training(model, recipe.random_inputs(training_batch))
    return model


def create(name: str) -> nn.Module:
    return from_recipe(RECIPES[name])


def export(model: nn.Module, inputs: Inputs, path: Path, dynamo: bool = False) -> None:
    """Writes an ONNX file whose batch size, and count of tokens, are free."""
    free = {name: {0: "batch", 1: "tokens"} if value.dim() == 2 else {0: "batch"} for name, value in inputs.items()}
    options = (
        {"dynamic_shapes": list(free.values()), "opset_version": 20, "verbose": False}
        if dynamo
        else {"dynamic_axes": free | {"output": {0: "batch"}}, "opset_version": 17}
    )
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model,
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            output_names=["output"],
            dynamo=dynamo,
            **options,
        )
