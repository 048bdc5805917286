"""The benchmark's models at full size, from both of PyTorch's exporters, against onnxruntime."""

from pathlib import Path

import onnxruntime
import pytest

from onnx_models import TOLERANCES, relative_error

pytestmark = pytest.mark.slow

NAMES = ["resnet50", "mobilenet_v2", "convnext_tiny", "vit_b16", "bert_base", "gpt2"]


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
@pytest.mark.parametrize("name", NAMES)
def test_matches_onnxruntime(name, exporter, rabbet, save, outputs_of, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "bench")
    import models

    model, random_inputs, path = models.create(name), models.RECIPES[name].random_inputs, tmp_path / "model.onnx"
    models.export(model, random_inputs(2), path, dynamo=exporter == "dynamo")
    inputs = random_inputs(3)
    arrays = {key: value.numpy() for key, value in inputs.items()}
    expected = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, arrays)[0]
    assert relative_error(expected, model(*inputs.values()).numpy()) < 1e-4, "the export is at fault"

    files = [save(f"{key}.npy", array) for key, array in arrays.items()]
    errors = {}
    for precision in ["f32"] if rabbet.device == "cpu" else ["f32", "f16"]:
        errors[precision] = relative_error(outputs_of(path, *files, "--precision", precision)[0], expected)
        print(f"{name}, {exporter}, {rabbet.device}, {precision}: {errors[precision]:.1e}")
    assert all(error < TOLERANCES[precision] for precision, error in errors.items()), errors
