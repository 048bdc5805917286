"""Draws shapes on cluttered backgrounds, trains a small ResNet to name them, and rewrites this folder's files."""

import colorsys
import math
import random
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor, nn

FOLDER = Path(__file__).parent
LABELS = ["circle", "crescent", "cross", "heart", "ring", "square", "star", "triangle"]
PICTURE_SIZE = 96
INPUT_SIZE = 56
TRAINING_PICTURES = 24_000
HELD_OUT_PICTURES = 2_000
EPOCHS = 8
BATCH = 64

Point = tuple[float, float]


def polar(radius: float, turns: float) -> Point:
    return radius * math.cos(math.tau * turns), radius * math.sin(math.tau * turns)


def regular(corners: int, radius: float = 1, shift: float = 0) -> list[Point]:
    return [(x + shift, y) for x, y in (polar(radius, i / corners) for i in range(corners))]


def heart() -> list[Point]:
    angles = [math.tau * i / 48 for i in range(48)]
    return [(math.sin(a) ** 3, 0.81 * math.cos(a) - 0.31 * math.cos(2 * a) - 0.12 * math.cos(3 * a)) for a in angles]


def cross() -> list[Point]:
    return [
        polar(radius, arm / 4 + turns) for arm in range(4) for radius, turns in [(1, -0.04), (1, 0.04), (0.35, 0.125)]
    ]


# Each shape is an outline in the unit circle, and sometimes a second one that is cut out of it.
OUTLINES: dict[str, list[list[Point]]] = {
    "circle": [regular(48)],
    "crescent": [regular(48), regular(48, radius=0.85, shift=0.5)],
    "cross": [cross()],
    "heart": [heart()],
    "ring": [regular(48), regular(48, radius=0.6)],
    "square": [regular(4)],
    "star": [[polar(0.42 if i % 2 else 1, i / 10) for i in range(10)]],
    "triangle": [regular(3)],
}


def colour(rng: random.Random, light: bool) -> tuple[int, ...]:
    lightness = rng.uniform(0.55, 0.9) if light else rng.uniform(0.1, 0.4)
    return tuple(round(255 * c) for c in colorsys.hls_to_rgb(rng.random(), lightness, rng.random()))


def draw_picture(label: str, rng: random.Random) -> Image.Image:
    size = 2 * PICTURE_SIZE  # halved at the end, to smooth the edges
    light = rng.random() < 0.5
    picture = Image.new("RGB", (size, size), colour(rng, light))
    pen = ImageDraw.Draw(picture)

    def scribble(count: int, widest: int, light: bool) -> None:
        for _ in range(count):
            pen.line([rng.uniform(0, size) for _ in range(4)], colour(rng, light), rng.randint(1, widest))

    scribble(12, size // 5, light)
    mask = Image.new("L", picture.size)
    centre = complex(rng.uniform(0.38, 0.62), rng.uniform(0.38, 0.62)) * size
    turn_and_scale = complex(*polar(rng.uniform(0.2, 0.36) * size, rng.random()))
    for outline, fill in zip(OUTLINES[label], [255, 0], strict=False):
        points = [centre + complex(*point) * turn_and_scale for point in outline]
        ImageDraw.Draw(mask).polygon([(p.real, p.imag) for p in points], fill)
    picture.paste(colour(rng, not light), mask=mask)
    scribble(3, size // 40, light)
    scribble(3, size // 40, not light)
    return picture.reduce(2)


def preprocess(picture: Image.Image) -> Tensor:
    """ImageNet's recipe, for a square picture: resize, keep the central 7/8, normalise."""
    resized = INPUT_SIZE * 8 // 7
    margin = (resized - INPUT_SIZE) // 2
    pixels = np.asarray(picture.resize((resized, resized), Image.Resampling.BILINEAR)) / 255
    normalised = (pixels[margin:-margin, margin:-margin] - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return torch.from_numpy(normalised).float().permute(2, 0, 1)


def data_set(count: int, seed: int) -> tuple[Tensor, Tensor]:
    rng = random.Random(seed)
    classes = [i % len(LABELS) for i in range(count)]
    return torch.stack([preprocess(draw_picture(LABELS[c], rng)) for c in classes]), torch.tensor(classes)


def conv_norm(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs))


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(conv_norm(inputs, outputs, 3, stride), nn.ReLU(), conv_norm(outputs, outputs, 3))
        self.shortcut = nn.Identity() if stride == 1 else conv_norm(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.body(x) + self.shortcut(x))


def little_resnet() -> nn.Module:
    return nn.Sequential(
        conv_norm(3, 16, 5, stride=2),
        nn.ReLU(),
        nn.MaxPool2d(3, stride=2, padding=1),
        ResidualBlock(16, 16, stride=1),
        ResidualBlock(16, 32, stride=2),
        ResidualBlock(32, 48, stride=2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(48, len(LABELS)),
    )


def train(model: nn.Module, images: Tensor, classes: Tensor) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, EPOCHS * math.ceil(len(images) / BATCH))
    for epoch in range(EPOCHS):
        losses = []
        for rows in torch.randperm(len(images)).split(BATCH):
            batch = images[rows].rot90(epoch, (2, 3)).contiguous(memory_format=torch.channels_last)
            loss = nn.functional.cross_entropy(model(batch), classes[rows])
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()
            schedule.step()
            losses.append(loss.item())
        print(f"epoch {epoch + 1}: loss {np.mean(losses):.4f}", flush=True)
    model.eval()


def export(model: nn.Module) -> None:
    torch.onnx.export(
        model,
        (torch.zeros(1, 3, INPUT_SIZE, INPUT_SIZE),),
        FOLDER / "model.onnx",
        input_names=["image"],
        output_names=["logits"],
        dynamic_axes={"image": {0: "batch"}, "logits": {0: "batch"}},
        opset_version=17,
        dynamo=False,
        do_constant_folding=False,  # leaves batch norm in the file, for Rabbet to fold
    )
    (FOLDER / "labels.txt").write_text("\n".join(LABELS) + "\n")


def save_samples(seed: int) -> None:
    rng = random.Random(seed)
    (FOLDER / "images").mkdir(exist_ok=True)
    for i, label in enumerate(LABELS):
        draw_picture(label, rng).save(FOLDER / "images" / f"{label}.{'jpg' if i % 2 else 'png'}", quality=90)


def main() -> None:
    torch.manual_seed(0)
    model = little_resnet()
    train(model, *data_set(TRAINING_PICTURES, seed=1))

    images, classes = data_set(HELD_OUT_PICTURES, seed=2)
    with torch.no_grad():
        right = int((model(images).argmax(1) == classes).sum())
    print(f"held out: {right} of {len(classes)} right")

    export(model)
    save_samples(seed=3)


if __name__ == "__main__":
    main()
