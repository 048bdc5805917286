"""What was loaded stays as it was loaded, in one copy, and ordinary oddities of real files are accepted."""

import json
import os

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import save_file

import rabbet as rb
from onnx_models import model, node, port, random, reference, residual_classifier

DEVICE = os.environ.get("RABBET_TEST_DEVICE", "cpu")

OVERWRITE = """
import pathlib, sys, numpy, rabbet
def spoil(how):
    for path in pathlib.Path("net").iterdir():
        size = path.stat().st_size
        with path.open("r+b") as file:
            file.truncate(0) if how == "truncated" else file.write(bytes(size))
"""


def export(proto, folder, external):
    folder.mkdir()
    copy = onnx.ModelProto.FromString(proto.SerializeToString())
    onnx.save(copy, folder / "model.onnx", save_as_external_data=external, location="weights", size_threshold=0)


@pytest.mark.parametrize("how", ["zeroed", "truncated"])
@pytest.mark.parametrize("external", [False, True])
def test_a_model_outlives_changes_to_its_files(python, tmp_path, external, how):
    proto = residual_classifier()
    export(proto, tmp_path / "net", external)
    printed = python(f"""{OVERWRITE}
from onnx_models import random
model = rabbet.load("net/model.onnx", device={DEVICE!r}, tune="off")
model(random(1, 3, 16, 16))
spoil({how!r})
print(model(random(2, 3, 16, 16)).tolist())
""")
    np.testing.assert_allclose(json.loads(printed), reference(proto, random(2, 3, 16, 16))[0], atol=1e-4)


@pytest.mark.parametrize("how", ["zeroed", "truncated"])
def test_safetensors_outlive_changes_to_their_file(python, tmp_path, how):
    (tmp_path / "net").mkdir()
    save_file({"w": np.arange(5000, dtype="f")}, tmp_path / "net/w.safetensors")
    printed = python(f"""{OVERWRITE}
tensors = rabbet.load_safetensors("net/w.safetensors")
spoil({how!r})
print(tensors["w"][4999].item())
""")
    assert printed == "4999.0\n"


@pytest.mark.parametrize("kind", ["inline", "external", "constants", "safetensors"])
def test_loading_holds_one_copy_and_dropping_frees_it(python, tmp_path, kind):
    # The names differ in length, so that the weights lie at every alignment.
    weights = {"w" * (1 + index): np.full(2_000_000, index, "f") for index in range(16)}
    nodes = [node("Sum", " ".join(weights))]
    if kind == "constants":
        nodes += [node("Constant", "", name, value=numpy_helper.from_array(w)) for name, w in weights.items()]
    export(model(nodes, [], weights={} if kind == "constants" else weights), tmp_path / "net", kind == "external")
    save_file(weights, tmp_path / "net/w.safetensors")
    load = 'load_safetensors("net/w.safetensors")' if kind == "safetensors" else 'load("net/model.onnx", device="cpu")'
    printed = python(f"""
import gc, rabbet
from process_memory import peak, resident
before = resident()
loaded = rabbet.{load}
most = peak()
del loaded
gc.collect()
print(most - before, resident() - before)
""")
    most, left = map(float, printed.split())
    assert most < 1.2 * 128 and left < 20


def test_inspect_reads_no_weights(rabbet, save):
    table = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[1 << 33], data_location=TensorProto.EXTERNAL)
    table.external_data.add(key="location", value="weights")
    os.truncate(save("weights", b""), 4 << 33)
    assert "34.4 GB" in rabbet.succeeds("inspect", save("m.onnx", model([node("Relu", "w")], [], weights={"w": table})))


def cached_files(save, tmp_path, model_blob, data_blob, repository="models--a--b"):
    """As the Hugging Face cache holds a model with external data. Gives the path of the model."""
    export(model([node("Neg", "w")], [], weights={"w": random(5)}), tmp_path / "net", True)
    folder = tmp_path / "hub" / repository / "snapshots/0123/onnx"
    folder.mkdir(parents=True)
    for name, blob in (("model.onnx", model_blob), ("weights", data_blob)):
        (folder / name).symlink_to(os.path.relpath(save(blob, (tmp_path / "net" / name).read_bytes()), folder))
    return folder / "model.onnx"


@pytest.mark.parametrize(
    ("model_blob", "data_blob"),
    [
        ("hub/models--a--b/blobs/1", "hub/models--a--b/blobs/2"),
        ("hub/models--a--b/blobs/ab/1", "hub/models--a--b/blobs/cd/2"),
        ("hub/models--a--b/blobs/1", "hub/blobs/cd/2"),
        ("hub/blobs/ab/1", "hub/blobs/cd/2"),
    ],
)
def test_the_layouts_of_the_hugging_face_cache(save, outputs_of, tmp_path, model_blob, data_blob):
    path = cached_files(save, tmp_path, model_blob, data_blob)
    (tmp_path / "mine.onnx").symlink_to(path)
    for name in (path, tmp_path / "mine.onnx"):
        np.testing.assert_array_equal(outputs_of(name)[0], -random(5))


@pytest.mark.parametrize("data_blob", ["hub/token", "hub/models--a--b/refs/main", "blobs/cd/2"])
def test_a_cache_is_no_way_out_of_the_folder(rabbet, save, tmp_path, data_blob):
    path = cached_files(save, tmp_path, "hub/blobs/ab/1", data_blob)
    assert "outside the model's folder" in rabbet.refuses("run", path)


def test_only_a_repository_of_the_cache_has_blobs(rabbet, save, tmp_path):
    path = cached_files(save, tmp_path, "hub/mine/blobs/1", "hub/blobs/private/2", "mine")
    assert "outside the model's folder" in rabbet.refuses("run", path)


def test_the_last_of_repeated_initializers_counts(save, outputs_of):
    proto = model([node("Neg", "w")], [], weights={"w": random(5)})
    proto.graph.initializer.append(numpy_helper.from_array(random(5, seed=1), "w"))
    np.testing.assert_array_equal(outputs_of(save("m.onnx", proto))[0], reference(proto)[0])


@pytest.mark.parametrize("listed", [False, True])
def test_strings_that_nothing_reads_are_passed_over(rabbet, save, outputs_of, listed):
    names = helper.make_tensor("names", TensorProto.STRING, [2], [b"cat", b"dog"])
    inputs = [helper.make_tensor_value_info("names", TensorProto.STRING, [2])] * listed
    proto = model([node("Neg", "w")], inputs, weights={"w": random(5), "names": names})
    np.testing.assert_array_equal(outputs_of(save("m.onnx", proto))[0], -random(5))
    proto.graph.node.append(node("Identity", "names", "copy"))
    assert "tensor 'names': the element type string is not supported" in rabbet.refuses("run", save("m.onnx", proto))


def test_long_lists_of_values_load(save):
    arrays = {"f": random(3000), "h": random(3000).astype("f2"), "i": np.arange(-1500, 1500)}
    weights = {
        k: helper.make_tensor(k, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape, a) for k, a in arrays.items()
    }
    proto = model([], [], [port(name, a.shape, a.dtype) for name, a in arrays.items()], weights)
    for got, expected in zip(rb.load(save("m.onnx", proto), device="cpu")(), arrays.values(), strict=True):
        np.testing.assert_array_equal(np.asarray(got), expected, strict=True)
