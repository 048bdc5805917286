"""Pretrained ResNets, from both of PyTorch's exporters, against onnxruntime and on a real photo."""

import re
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
from PIL import Image

from onnx_models import TOLERANCES, relative_error

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")]

MODELS = [(name, exporter) for name in ["resnet18", "resnet50"] for exporter in ["torchscript", "dynamo"]]


@pytest.fixture(scope="module", params=MODELS, ids="-".join)
def exported(request, tmp_path_factory):
    # Imported here, because the quick suite collects this file without them.
    import skimage.data
    import timm
    import torch

    name, exporter = request.param
    folder = tmp_path_factory.mktemp("pretrained")
    model = timm.create_model(f"{name}.a1_in1k", pretrained=True).eval().requires_grad_(False)
    photos = [Image.fromarray(load()) for load in (skimage.data.chelsea, skimage.data.coffee, skimage.data.astronaut)]
    batch = torch.stack([timm.data.create_transform(224)(photo) for photo in photos])

    options = {
        "torchscript": {"dynamo": False, "opset_version": 17, "dynamic_axes": {"images": {0: "batch"}}},
        "dynamo": {"dynamo": True, "dynamic_shapes": [{0: torch.export.Dim("batch")}]},
    }
    torch.onnx.export(model, (batch[:2],), folder / "model.onnx", input_names=["images"], **options[exporter])
    (logits,) = onnxruntime.InferenceSession(folder / "model.onnx").run(None, {"images": batch.numpy()})
    assert relative_error(logits, model(batch).numpy()) < 1e-5, "the export itself is wrong"

    np.save(folder / "images.npy", batch.numpy())
    photos[0].save(folder / "first.png")
    photos[1].save(folder / "second.jpg", quality=95)
    imagenet = timm.data.ImageNetInfo()
    (folder / "labels.txt").write_text("".join(f"{imagenet.index_to_description(i)}\n" for i in range(1000)))
    return SimpleNamespace(folder=folder, logits=logits)


@pytest.fixture(params=[("cpu", "f32"), ("cuda", "f32"), ("cuda", "f16")], ids="-".join)
def settings(rabbet, request):
    device, precision = request.param
    if device == "cuda" and not re.search(r"^ *cuda:0", rabbet.succeeds("devices"), re.MULTILINE):
        pytest.skip("no GPU")
    flags = ["--device", device, "--precision", precision, "--tune", "quick"]
    return SimpleNamespace(flags=flags, tolerance=TOLERANCES[precision])


def test_matches_onnxruntime(rabbet, exported, settings, tmp_path):
    rabbet.succeeds("run", "model.onnx", "images.npy", "--out", tmp_path, *settings.flags, cwd=exported.folder)
    assert relative_error(np.load(tmp_path / "output_0.npy"), exported.logits) < settings.tolerance


@pytest.mark.parametrize(("photo", "subject"), [("first.png", "cat"), ("second.jpg", "espresso")])
def test_names_the_subject_of_a_photo(rabbet, exported, settings, photo, subject):
    flags = ["--top", "1", "--labels", "labels.txt", *settings.flags]
    assert re.search(rf"\b{subject}\b", rabbet.succeeds("run", "model.onnx", photo, *flags, cwd=exported.folder))
