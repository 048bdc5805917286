"""The benchmark's models. Their weights are seeded, so nothing is downloaded."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torchvision
from torch import Tensor, nn

Inputs = dict[str, Tensor]


@dataclass(frozen=True)
class Recipe:
    create: Callable[[], nn.Module]
    random_inputs: Callable[[int], Inputs]  # for a batch size


def random_images(batch: int) -> Inputs:
    # Pure noise averages out to much the same logits for every image, which would hide a mixed-up batch.
    tint = torch.randn(batch, 3, 1, 1)
    return {"images": torch.randn(batch, 3, 224, 224) + 0.5 * tint}


RECIPES = {
    "resnet18": Recipe(partial(torchvision.models.resnet18, zero_init_residual=True), random_images),
    "resnet50": Recipe(partial(torchvision.models.resnet50, zero_init_residual=True), random_images),
}


def imitate_training(model: nn.Module, inputs: Inputs) -> None:
    """Gives each batch norm random gains and the true statistics of its input, so that activations stay near 1."""
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            # A zero gain marks the end of a residual branch. Trained ones stay small; at 1, rounding errors explode.
            gain = 1.0 if norm.weight.any() else 0.2
            norm.weight.uniform_(0.5 * gain, 1.5 * gain)
            norm.bias.normal_(std=0.2 * gain)
            norm.momentum = 1.0
    model.train()(*inputs.values())
    model.eval()


def create(name: str) -> nn.Module:
    torch.manual_seed(0)
    model = RECIPES[name].create().requires_grad_(False)
    imitate_training(model, RECIPES[name].random_inputs(8))
    return model


def export(model: nn.Module, inputs: Inputs, path: Path) -> None:
    """Writes an ONNX file whose batch size is free."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        torch.onnx.export(
            model,
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            output_names=["output"],
            dynamic_axes={name: {0: "batch"} for name in [*inputs, "output"]},
            opset_version=17,
            dynamo=False,  # several times quicker
        )
