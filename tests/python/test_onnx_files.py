"""How models are stored: weights inside and beside the file, and files that are not what they should be."""

import resource

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from onnx_models import identity, model, node, port, random, reference, relative_error, residual_classifier

FIRST, SECOND = random(2, 3), random(3)
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 102400\n"


def external(name, values, **entries):
    tensor = TensorProto(name=name, data_type=TensorProto.FLOAT, dims=values.shape, data_location=TensorProto.EXTERNAL)
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def two_external_weights(location="weights.bin", offset=4096):
    weights = {
        "first": external("first", FIRST, location=location),
        "second": external("second", SECOND, location=location, offset=offset, length=SECOND.nbytes),
    }
    return model([node("Add", "first second")], [], weights=weights), FIRST.tobytes().ljust(offset) + SECOND.tobytes()


@pytest.mark.parametrize("offset", [4096, 4097])
def test_external_data_loads_from_another_working_folder(save, outputs_of, tmp_path, offset):
    proto, data = two_external_weights("data/weights.bin", offset)
    save("model/data/weights.bin", data)
    save("model/model.onnx", proto)
    np.testing.assert_array_equal(outputs_of("model/model.onnx", cwd=tmp_path)[0], FIRST + SECOND)
    np.testing.assert_array_equal(outputs_of("model.onnx", cwd=tmp_path / "model")[0], FIRST + SECOND)


def test_external_data_follows_the_links_of_a_download_cache(save, outputs_of, tmp_path):
    proto, data = two_external_weights()
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot/model.onnx").symlink_to(save("blobs/1", proto))
    (tmp_path / "snapshot/weights.bin").symlink_to(save("blobs/2", data))
    np.testing.assert_array_equal(outputs_of(tmp_path / "snapshot/model.onnx")[0], FIRST + SECOND)


def test_external_data_that_is_missing_or_short_names_the_tensor(rabbet, save):
    proto, data = two_external_weights()
    path = save("model.onnx", proto)
    assert "tensor 'first': external data 'weights.bin': cannot open" in rabbet.refuses("run", path)
    save("weights.bin", data[:-1])
    assert "tensor 'second': external data 'weights.bin': is cut short" in rabbet.refuses("run", path)
    save("weights.bin", LFS_POINTER)
    assert "Git LFS pointer" in rabbet.refuses("run", path)


@pytest.mark.parametrize("location", ["../weights.bin", "a/../../weights.bin", "{root}/weights.bin", "link.bin"])
def test_external_data_stays_inside_the_folder(rabbet, save, tmp_path, location):
    proto, data = two_external_weights(location.format(root=tmp_path))
    path = save("model/model.onnx", proto)
    (path.parent / "link.bin").symlink_to(save("weights.bin", data))
    message = rabbet.refuses("run", path)
    assert "tensor 'first'" in message and "outside the model's folder" in message


@pytest.mark.parametrize("raw", [False, True])
def test_weights_of_every_type(save, outputs_of, raw):
    arrays = {"bool": np.array([True, False, True])}
    arrays |= {kind: np.array([1, -2.5, 6e4], kind) for kind in ("f2", "f4", "f8")}
    for kind in ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"):
        arrays[kind] = np.array([np.iinfo(kind).min, 1, np.iinfo(kind).max], kind)
    weights = {
        name: helper.make_tensor(name, helper.np_dtype_to_tensor_dtype(a.dtype), [3], a.tobytes() if raw else a, raw)
        for name, a in arrays.items()
    }
    proto = model([], [], [port(name, [3], a.dtype) for name, a in arrays.items()], weights)
    for got, expected in zip(outputs_of(save("model.onnx", proto)), arrays.values(), strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)


def test_external_weights_past_four_gigabytes(save, outputs_of):
    """The file is sparse: only the rows that are read were ever written."""
    rows, width = (1 << 20) + 9, 1024
    last_row, bias = random(width), random(width, seed=1)
    table = external("table", np.broadcast_to(last_row, (rows, width)), location="weights.bin")
    weights = {"table": table, "bias": external("bias", bias, location="weights.bin", offset=rows * bias.nbytes)}
    with save("weights.bin", b"").open("wb") as file:
        file.seek((rows - 1) * bias.nbytes)
        file.write(last_row.tobytes() + bias.tobytes())
    proto = model([node("Gather", "table x", "a"), node("Add", "a bias")], [port("x", [2], np.int64)], weights=weights)
    (got,) = outputs_of(save("model.onnx", proto), save("x.npy", np.array([rows - 1, 7])), "--device", "cpu")
    np.testing.assert_array_equal(got, [last_row + bias, bias])


@pytest.mark.parametrize(("code", "tolerance"), [(TensorProto.FLOAT16, 5e-3), (TensorProto.BFLOAT16, 3e-2)])
def test_a_model_saved_narrow(save, outputs_of, code, tolerance):
    proto, x = residual_classifier(), random(2, 3, 16, 16)
    (expected,) = reference(proto, x)
    for weight in proto.graph.initializer:
        narrow = numpy_helper.to_array(weight).astype(helper.tensor_dtype_to_np_dtype(code))
        weight.CopyFrom(numpy_helper.from_array(narrow, weight.name))
    for value in [*proto.graph.input, *proto.graph.output]:
        value.type.tensor_type.elem_type = code
    proto.opset_import[0].version = 22  # the first whose Conv takes bf16
    (got,) = outputs_of(save("model.onnx", proto), save("x.npy", x))
    assert relative_error(got.astype(np.float32), expected) < tolerance


def test_weights_listed_as_inputs_take_no_file(save, outputs_of):
    proto = model([node("Add", "w x")], [port("w", [3]), port("x", [2, 3])], weights={"w": SECOND})
    np.testing.assert_array_equal(outputs_of(save("model.onnx", proto), save("x.npy", FIRST))[0], FIRST + SECOND)


def weight_only(**fields):
    return model([node("Identity", "w")], [], weights={"w": TensorProto(name="w", **fields)})


def one_gigabyte():
    resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "is empty, not an ONNX model"),
        (LFS_POINTER, "is a Git LFS pointer"),
        ("<!DOCTYPE html><title>Sign in</title>", "is a web page"),
        (b"PK\x03\x04" + bytes(40), "is a zip archive"),
        (FIRST, "is a .npy file, not an ONNX model"),
        ("some notes\n", "is damaged, cut short, or not an ONNX model"),
        (residual_classifier().SerializeToString()[:2000], "is damaged, cut short, or not an ONNX model"),
        (weight_only(data_type=1, dims=[1 << 30], raw_data=bytes(8)), "tensor 'w': f32[1073741824] needs 4294967296"),
        (weight_only(data_type=1, dims=[3], float_data=[1, 2]), "needs 12 bytes, but it holds 8"),
        (weight_only(data_type=1, dims=[1 << 62, 1 << 62]), "(max_tensor_bytes)"),
        (weight_only(data_type=1, dims=[-1]), "has a negative size"),
        (weight_only(data_type=1, dims=[1] * 100), "axes"),
        (weight_only(data_type=TensorProto.FLOAT8E5M2FNUZ), "the element type float8e5m2fnuz is not supported"),
        (model([], [helper.make_tensor_sequence_value_info("y", 1, None)]), "input 'y': only tensors are supported"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(rabbet, save, contents, message):
    path = save("model.onnx", contents)
    refusal = rabbet.refuses("explain", path, "--target", "cpu", preexec_fn=one_gigabyte)
    assert refusal.startswith(f"rabbet: {path}: ") and message in refusal


def test_every_prefix_of_a_model_is_refused(rabbet, tmp_path):
    whole = identity([2]).SerializeToString()
    folders = [tmp_path / str(length) for length in range(len(whole))]
    for length, folder in enumerate(folders):
        (folder / "test_data_set_0").mkdir(parents=True)
        (folder / "model.onnx").write_bytes(whole[:length])
    assert all("model.onnx: " in verdict for verdict in rabbet.verdicts(folders).values())


def test_limits_can_be_moved(rabbet, save):
    line = ["explain", save("model.onnx", residual_classifier()), "--target", "cpu"]
    assert "more than 9 nodes, which is the limit (max_nodes)" in rabbet.refuses(*line, "--max-nodes", 9)
    assert "tensor 'block'" in rabbet.refuses(*line, "--max-tensor-bytes", "1K")
    rabbet.succeeds(*line, "--max-nodes", 10, "--max-tensor-bytes", "4K")


def test_nesting_is_limited(rabbet, save):
    proto = identity([1])
    for _ in range(3):
        body = onnx.GraphProto.FromString(proto.graph.SerializeToString())
        proto = model([node("Loop", "x", body=body)], [port("x")])
    assert "(max_nesting)" in rabbet.refuses("explain", save("model.onnx", proto), "--max-nesting", 2)


def test_an_output_may_have_only_a_name(save, outputs_of):
    proto = model([node("ArgMax", "x", "best", keepdims=0), node("Relu", "x")], [port("x", [3])])
    proto.graph.output.add(name="best")
    _, best = outputs_of(save("model.onnx", proto), save("x.npy", np.float32([1, 5, 2])))
    assert (best.dtype, best.tolist()) == (np.int64, 1)


def test_such_an_output_must_be_a_tensor(rabbet, save):
    proto = model([node("SplitToSequence", "x", "parts"), node("Relu", "x")], [port("x", [3])])
    proto.graph.output.add(name="parts")
    files = save("model.onnx", proto), save("x.npy", np.float32([1, 5, 2]))
    assert "output 'parts' is no tensor" in rabbet.refuses("run", *files)
