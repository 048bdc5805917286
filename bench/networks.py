"""The survey's networks that no library has, and wrappers that leave a library's with one result."""

import torch
import torchvision
from torch import Tensor, nn
from torch.nn import functional


def conv3x3(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, 1)


class TimedBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first = nn.Sequential(nn.GroupNorm(32, inputs), nn.SiLU(), conv3x3(inputs, outputs))
        self.second = nn.Sequential(nn.GroupNorm(32, outputs), nn.SiLU(), conv3x3(outputs, outputs))
        self.time = nn.Linear(128, outputs)
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        return self.second(self.first(x) + self.time(time)[:, :, None, None]) + self.shortcut(x)


class DiffusionUnet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.down, self.up = conv3x3(4, 64), conv3x3(64, 64, 2), nn.ConvTranspose2d(128, 64, 4, 2, 1)
        widths = [(64, 64), (64, 64), (64, 128), (128, 128), (128, 128), (128, 64), (64, 64)]
        self.blocks = nn.ModuleList(TimedBlock(*pair) for pair in widths)
        self.head = nn.Sequential(nn.GroupNorm(32, 64), nn.SiLU(), conv3x3(64, 4))

    def forward(self, latents: Tensor, time: Tensor) -> Tensor:
        x = self.stem(latents)
        for index, block in enumerate(self.blocks):
            if index == 2:
                skip, x = x, self.down(x)
            if index == 5:
                x = torch.cat([self.up(x), skip], 1)
            x = block(x, time[:, 0])
        return self.head(x)


class DenseBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(conv3x3(64 + 32 * i, 32) for i in range(4))
        self.last = conv3x3(192, 64)

    def forward(self, x: Tensor) -> Tensor:
        features = [x]
        for layer in self.layers:
            features.append(functional.leaky_relu(layer(torch.cat(features, 1)), 0.2))
        return self.last(torch.cat(features, 1)) * 0.2 + x


class Rrdb(nn.Module):
    """ESRGAN's generator, with three of its blocks."""

    def __init__(self) -> None:
        super().__init__()
        self.stem, self.trunk = conv3x3(3, 64), conv3x3(64, 64)
        self.blocks = nn.ModuleList(nn.Sequential(DenseBlock(), DenseBlock(), DenseBlock()) for _ in range(3))
        doublings = [[nn.Upsample(scale_factor=2), conv3x3(64, 64), nn.LeakyReLU(0.2)] for _ in range(2)]
        self.head = nn.Sequential(*doublings[0], *doublings[1], conv3x3(64, 64), nn.LeakyReLU(0.2), conv3x3(64, 3))

    def forward(self, images: Tensor) -> Tensor:
        x = first = self.stem(images)
        for block in self.blocks:
            x = block(x) * 0.2 + x
        return self.head(self.trunk(x) + first)


class RetinaNet(nn.Module):
    """Up to its boxes and scores, before any are dropped."""

    def __init__(self) -> None:
        super().__init__()
        whole = torchvision.models.detection.retinanet_resnet50_fpn_v2(weights_backbone=None, num_classes=20)
        self.backbone, self.head = whole.backbone, whole.head

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat(list(self.head(list(self.backbone(images).values())).values()), 2)


class First(nn.Module):
    """Of a model of transformers', or a segmentation model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        # Given no mask, a decoder takes its fastest path, which the exporter cannot trace.
        is_traced_text = not x.is_floating_point() and torch.onnx.is_in_onnx_export()
        result = self.model(x, attention_mask=torch.ones_like(x)) if is_traced_text else self.model(x)
        return result if isinstance(result, Tensor) else next(iter(result.values()))
