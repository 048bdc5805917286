"""The networks whose training steps are timed, in PyTorch and as functions of the same weights in Rabbet."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torchvision
from torch import nn
from torch.nn import functional

import rabbet as rb

Weights = dict[str, rb.Tensor]  # by PyTorch's names
HEAD = 64


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.qkv, self.mix = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.second, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.first(x)).unflatten(2, (3, -1, HEAD)).permute(2, 0, 3, 1, 4)
        x = x + self.mix(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.second(x)), approximate="tanh"))


class Gpt(nn.Module):
    def __init__(self, width: int, layers: int, tokens: int, length: int) -> None:
        super().__init__()
        self.table = nn.Parameter(0.02 * torch.randn(tokens, width))
        self.places = nn.Parameter(torch.zeros(length, width))
        self.blocks, self.norm = nn.Sequential(*(Block(width) for _ in range(layers))), nn.LayerNorm(width)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.blocks(functional.embedding(ids, self.table) + self.places)
        return functional.linear(self.norm(x), self.table).flatten(0, 1)


def linear(weights: Weights, name: str, x: rb.Tensor) -> rb.Tensor:
    return x @ rb.transpose(weights[f"{name}.weight"]) + weights[f"{name}.bias"]


def count_of(weights: Weights, name: str) -> int:
    return len({key.split(".")[1] for key in weights if key.startswith(f"{name}.")})


def mlp(weights: Weights, _: Weights, x: rb.Tensor) -> rb.Tensor:
    return linear(weights, "4", rb.relu(linear(weights, "2", rb.relu(linear(weights, "0", x)))))


def resnet(weights: Weights, statistics: Weights, x: rb.Tensor) -> rb.Tensor:
    def layer(x: rb.Tensor, conv: str, norm: str, stride: int) -> rb.Tensor:
        filters = weights[f"{conv}.weight"]
        return rb.batch_norm_training(
            rb.conv(x, filters, stride=stride, padding=filters.shape[2] // 2),
            statistics[f"{norm}.running_mean"],
            statistics[f"{norm}.running_var"],
            scale=weights[f"{norm}.weight"],
            bias=weights[f"{norm}.bias"],
        )

    x = rb.max_pool(rb.relu(layer(x, "conv1", "bn1", 2)), 3, stride=2, padding=1)
    for stage in range(1, 5):
        for block in range(count_of(weights, f"layer{stage}")):
            name, stride = f"layer{stage}.{block}", 2 if stage > 1 and block == 0 else 1
            depth = 3 if f"{name}.conv3.weight" in weights else 2
            y = x
            for i in range(1, depth + 1):
                y = layer(
                    rb.relu(y) if i > 1 else y, f"{name}.conv{i}", f"{name}.bn{i}", stride if i == depth - 1 else 1
                )
            if f"{name}.downsample.0.weight" in weights:
                x = layer(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
            x = rb.relu(y + x)
    return linear(weights, "fc", rb.mean(x, (2, 3)))


def gpt(weights: Weights, _: Weights, ids: rb.Tensor) -> rb.Tensor:
    def norm(name: str, x: rb.Tensor) -> rb.Tensor:
        return rb.layer_norm(x, scale=weights[f"{name}.weight"], bias=weights[f"{name}.bias"])

    x = rb.take(weights["table"], ids) + weights["places"]
    for name in (f"blocks.{i}" for i in range(count_of(weights, "blocks"))):
        joined = rb.reshape(linear(weights, f"{name}.qkv", norm(f"{name}.first", x)), (*ids.shape, 3, -1, HEAD))
        q, k, v = rb.permute(joined, (2, 0, 3, 1, 4))
        mixed = rb.reshape(rb.transpose(rb.attention(q, k, v, causal=True), 1, 2), x.shape)
        x = x + linear(weights, f"{name}.mix", mixed)
        x = x + linear(weights, f"{name}.down", rb.gelu_tanh(linear(weights, f"{name}.up", norm(f"{name}.second", x))))
    return rb.reshape(norm("norm", x), (-1, x.shape[2])) @ rb.transpose(weights["table"])


@dataclass(frozen=True)
class Task:
    module: Callable[[], nn.Module]
    forward: Callable[[Weights, Weights, rb.Tensor], rb.Tensor]  # of the weights, the statistics and the input
    shape: tuple[int, ...]  # of the input
    classes: int
    has_momentum: bool  # SGD with it, or else AdamW

    def batch(self) -> tuple[torch.Tensor, torch.Tensor]:
        if self.forward is gpt:
            ids = torch.randint(self.classes, self.shape)
            return ids, ids.roll(-1, 1).flatten()
        x = torch.randn(self.shape)
        return x.to(memory_format=torch.channels_last) if x.ndim == 4 else x, torch.randint(self.classes, x.shape[:1])

    def torch_optimizer(self, module: nn.Module, **options: Any) -> torch.optim.Optimizer:
        if self.has_momentum:
            return torch.optim.SGD(module.parameters(), 1e-3, momentum=0.9, fused=True)
        return torch.optim.AdamW(module.parameters(), 1e-4, fused=True, **options)

    def optimizer(self, weights: Weights) -> Any:
        return rb.optim.SGD(weights, 1e-3, momentum=0.9) if self.has_momentum else rb.optim.AdamW(weights, 1e-4)


def perceptron() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10))


def thin_resnet(block: Any) -> nn.Module:
    return torchvision.models.ResNet(
        block, [1, 1, 1, 1], num_classes=10, width_per_group=16 if block.expansion > 1 else 64
    )


TASKS = {
    "mlp": Task(perceptron, mlp, (128, 784), 10, False),
    "resnet18": Task(lambda: torchvision.models.resnet18(num_classes=10), resnet, (256, 3, 32, 32), 10, True),
    "resnet50": Task(torchvision.models.resnet50, resnet, (128, 3, 224, 224), 1000, True),
    "gpt2": Task(lambda: Gpt(768, 12, 50304, 1024), gpt, (16, 1024), 50000, False),
}
SMALL_TASKS = {
    "mlp": TASKS["mlp"],
    "resnet18": Task(lambda: thin_resnet(torchvision.models.resnet.BasicBlock), resnet, (8, 3, 32, 32), 10, True),
    "resnet50": Task(lambda: thin_resnet(torchvision.models.resnet.Bottleneck), resnet, (8, 3, 32, 32), 10, True),
    "gpt2": Task(lambda: Gpt(128, 2, 512, 32), gpt, (4, 32), 500, False),
}
