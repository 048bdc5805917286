"""The shipped model names the shipped images, as `./dev run` shows it."""

import re
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/classifier"
LABELS = (EXAMPLE / "labels.txt").read_text().split()
IMAGES = sorted((EXAMPLE / "images").iterdir())


def classify(rabbet, images, folder):
    # Copied to neutral names, so that a label in the output can only be an answer.
    names = [shutil.copy(image, folder / f"{i}{image.suffix}").name for i, image in enumerate(images)]
    flags = ["--top", 1, "--labels", EXAMPLE / "labels.txt", "--device", "auto", "--tune", "quick"]
    answers = rabbet.succeeds("run", EXAMPLE / "model.onnx", *names, *flags, cwd=folder)
    return [word for word in re.findall(r"[a-z]+", answers) if word in LABELS]


@pytest.mark.parametrize("image", IMAGES, ids=lambda image: image.name)
def test_names_one_image(rabbet, image, tmp_path):
    assert classify(rabbet, [image], tmp_path) == [image.stem]


def test_names_every_class_in_one_call(rabbet, tmp_path):
    assert classify(rabbet, IMAGES, tmp_path) == LABELS
