"""The shipped model names the shipped images, as `./dev run` shows it."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/classifier"
LABELS = (EXAMPLE / "labels.txt").read_text().split()
IMAGES = sorted((EXAMPLE / "images").iterdir())


def classify(images, folder):
    # Copied to neutral names, so that a label in the output can only be an answer.
    names = [shutil.copy(image, folder / f"{i}{image.suffix}").name for i, image in enumerate(images)]
    command = [ROOT / "build/rabbet", "run", EXAMPLE / "model.onnx", *names, "--top", "1"]
    done = subprocess.run([*command, "--labels", EXAMPLE / "labels.txt"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [word for word in re.findall(r"[a-z]+", done.stdout) if word in LABELS]


@pytest.mark.parametrize("image", IMAGES, ids=lambda image: image.name)
def test_names_one_image(image, tmp_path):
    assert classify([image], tmp_path) == [image.stem]


def test_names_every_class_in_one_call(tmp_path):
    assert classify(IMAGES, tmp_path) == LABELS
