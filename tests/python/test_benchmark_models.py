"""The benchmark's models at full size, from both of PyTorch's exporters, against onnxruntime."""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

pytestmark = pytest.mark.slow

NAMES = ["resnet50", "mobilenet_v2", "convnext_tiny", "vit_b16", "bert_base", "gpt2"]


def relative_error(got, expected):
    assert got.shape == expected.shape
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
@pytest.mark.parametrize("name", NAMES)
def test_matches_onnxruntime(name, exporter, rabbet, save, outputs_of, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(Path(__file__).parents[2] / "bench"), *sys.path])
    import models

    model, random_inputs, path = models.create(name), models.RECIPES[name].random_inputs, tmp_path / "model.onnx"
    models.export(model, random_inputs(2), path, dynamo=exporter == "dynamo")
    inputs = random_inputs(3)
    arrays = {key: value.numpy() for key, value in inputs.items()}
    expected = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, arrays)[0]
    assert relative_error(expected, model(*inputs.values()).numpy()) < 1e-4, "the export is at fault"

    files = [save(f"{key}.npy", array) for key, array in arrays.items()]
    runs = [("cpu", "f32", 1e-4)]
    if rabbet.device != "cpu":
        runs += [(rabbet.device, "f32", 1e-4), (rabbet.device, "f16", 1e-2)]
    for device, precision, tolerance in runs:
        error = relative_error(outputs_of(path, *files, "--device", device, "--precision", precision)[0], expected)
        print(f"{name}, {exporter}, {device}, {precision}: {error:.1e}")
        assert error < tolerance, (device, precision)
