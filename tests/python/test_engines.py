"""Engine files: what they hold, who takes them, and what a damaged one gets."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors
import safetensors.numpy

import rabbet as rb
from onnx_models import model, node, port, random, reference, relative_error, residual_classifier
from test_cards import SIMULATOR

VERSION_1 = Path(__file__).parents[1] / "formats" / "version_1.rabbet"
IMAGES = random(2, 3, 16, 16)
needs_simulator = pytest.mark.skipif(not (SIMULATOR / "libnvrtc.so.13").exists(), reason="needs the simulator")


@pytest.fixture
def engine(tmp_path, save):
    path = tmp_path / "built.rabbet"
    rb.build(save("source.onnx", residual_classifier()), IMAGES, out=path, device="cpu", precision="f16", tune="off")
    return path


def test_a_file_of_version_1_opens_whole(tmp_path):
    loaded = rb.load(VERSION_1, device="cpu")
    x = np.float32([[1, 2, 3], [-4, 5, -6]])
    expected = np.maximum(x @ np.arange(-6, 6, dtype=np.float32).reshape(3, 4) + np.float32([1, 2, 3, 4]), 0)
    np.testing.assert_array_equal(loaded(x), expected)
    assert loaded.engine.shapes == [[(2, 3)], [(5, 3)]]
    assert loaded.engine.options == {
        "precision": "bf16",
        "tune": "quick",
        "workspace_limit": 1 << 20,
        "providers": [],
        "libraries": False,
        "keep_f32": ["product"],
    }
    assert loaded.metadata.properties == {"purpose": "a test"}
    np.testing.assert_array_equal(reference(onnx.load(rb.unpack(VERSION_1, tmp_path / "out")), x)[0], expected)


def test_its_options_hold_unless_others_are_given(engine):
    (expected,) = reference(residual_classifier(), IMAGES)
    assert 1e-5 < relative_error(np.asarray(rb.load(engine, device="cpu")(IMAGES)), expected) < 1e-2
    assert relative_error(np.asarray(rb.load(engine, device="cpu", precision="f32")(IMAGES)), expected) < 1e-5


def test_other_shapes_and_its_bytes_work_too(engine):
    other = random(5, 3, 16, 16)
    got = rb.load(engine.read_bytes(), device="cpu")(other)
    assert relative_error(np.asarray(got), reference(residual_classifier(), other)[0]) < 1e-2


def test_it_is_a_safetensors_file_with_the_model_as_given(engine):
    with safetensors.safe_open(engine, "numpy") as file:
        assert (file.metadata()["format"], file.metadata()["version"]) == ("rabbet-engine", "1")
        assert json.loads(file.metadata()["manifest"])["release"] == rb.__version__
        assert file.get_tensor("model").tobytes() == residual_classifier().SerializeToString()


def test_it_holds_external_data(tmp_path):
    (source := tmp_path / "source").mkdir()
    onnx.save(
        residual_classifier(),
        source / "m.onnx",
        save_as_external_data=True,
        all_tensors_to_one_file=False,
        size_threshold=0,
    )
    rb.build(source / "m.onnx", {"x": IMAGES}, out=tmp_path / "a.rabbet", device="cpu", tune="off")
    shutil.rmtree(source)
    rb.build(tmp_path / "a.rabbet", IMAGES[:1], out=tmp_path / "a.rabbet", device="cpu")
    for path in (tmp_path / "a.rabbet", rb.unpack(tmp_path / "a.rabbet", source)):
        got = np.asarray(rb.load(path, device="cpu", tune="off")(IMAGES))
        assert relative_error(got, reference(residual_classifier(), IMAGES)[0]) < 1e-5
    for folder in (source, ""):
        with pytest.raises(rb.Error, match="not an empty folder"):
            rb.unpack(tmp_path / "a.rabbet", folder)


def test_no_damage_passes():
    whole = VERSION_1.read_bytes()
    header_end = 8 + int.from_bytes(whole[:8], "little")
    for place in range(len(whole)):
        flipped = whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]
        for damaged in (flipped, whole[:place]):
            with pytest.raises(rb.Error, match="damaged|cut short" if place >= header_end else "the model's bytes"):
                rb.load(damaged, device="cpu")


def test_a_later_format_and_plain_weights_are_named(save):
    with pytest.raises(rb.Error, match=r"of format 2, .* needs a later Rabbet"):
        rb.load(VERSION_1.read_bytes().replace(b'"version":"1"', b'"version":"2"'))
    with pytest.raises(rb.Error, match="holds only weights"):
        rb.load(save("weights.safetensors", safetensors.numpy.save({"w": IMAGES})))


def test_a_failed_build_leaves_the_old_file(engine):
    source, before = engine.with_name("source.onnx"), engine.read_bytes()
    with pytest.raises(rb.Error, match="expects"):
        rb.build(source, IMAGES, IMAGES[0], out=engine, device="cpu", tune="off")
    with pytest.raises(rb.Error, match="must not replace"):
        rb.build(source, IMAGES, out=source, device="cpu")
    with pytest.raises(rb.Error, match="at least one call"):
        rb.build(source, out=engine, device="cpu")
    assert engine.read_bytes() == before
    assert sorted(path.name for path in engine.parent.iterdir()) == ["built.rabbet", "source.onnx"]


def test_load_takes_bytes_and_a_proto(tmp_path):
    proto = residual_classifier()
    for source in (proto, proto.SerializeToString(), bytearray(proto.SerializeToString())):
        got = np.asarray(rb.load(source, device="cpu", tune="off")(IMAGES))
        assert relative_error(got, reference(proto, IMAGES)[0]) < 1e-5
    with pytest.raises(TypeError, match="GraphProto"):
        rb.load(proto.graph)
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    with pytest.raises(rb.Error, match="given as bytes cannot have any"):
        rb.load((tmp_path / "m.onnx").read_bytes())


def test_every_command_takes_one(rabbet, save, outputs_of, tmp_path):
    built, images = tmp_path / "m.rabbet", save("x.npy", IMAGES)
    flags = ["--shape", "2x3x16x16", "--shape", "4x3x16x16", "--precision", "f16", "--tune", "off", "--device", "cpu"]
    said = rabbet.succeeds("build", save("m.onnx", residual_classifier()), *flags, "--out", built)
    assert "built for    [4,3,16,16]" in said
    assert json.loads(rabbet.succeeds("inspect", built, "--json"))["engine"]["shapes"] == [
        [[2, 3, 16, 16]],
        [[4, 3, 16, 16]],
    ]
    assert 1e-5 < relative_error(outputs_of(built, images)[0], reference(residual_classifier(), IMAGES)[0]) < 1e-2
    assert "f32[2,3,16,16]" in rabbet.succeeds("bench", built)
    assert "f16" in rabbet.succeeds("explain", built)
    assert "f16" not in rabbet.succeeds("explain", built, "--precision", "f32")
    assert json.loads(rabbet.succeeds("profile", built, "--json"))["precision"] == "f16"
    assert "PASS" in rabbet.succeeds("check", built, "--against", "f32")
    rabbet.succeeds("quantize", built, images, "--to", "int8", "--out", tmp_path / "q.onnx", "--device", "cpu")
    assert "DequantizeLinear" in {each.op_type for each in onnx.load(tmp_path / "q.onnx").graph.node}
    assert "cannot write" in rabbet.refuses("build", built, "--out", tmp_path / "missing" / "m.rabbet")


def test_the_command_tunes_for_each_set_of_shapes(rabbet, save, tmp_path):
    path = save("m.onnx", model([node("Add", "a b")], [port("a", ["n", 2]), port("b", ["n", 2])]))
    shapes = ["--shape", "a=3x2", "--shape", "a=5x2", "--shape", "b=5x2"]
    rabbet.succeeds("build", path, *shapes, "--device", "cpu", "--out", tmp_path / "m.rabbet")
    assert rb.load(tmp_path / "m.rabbet", device="cpu").engine.shapes == [[(3, 2), (3, 2)], [(5, 2), (5, 2)]]


def test_bare_shapes_that_may_mean_one_call_or_two_are_refused(rabbet, save, tmp_path):
    path = save("m.onnx", model([node("Add", "a b")], [port("a", ["n", 2]), port("b", ["n", 2])]))
    command = ["build", path, "--device", "cpu", "--out", out := tmp_path / "m.rabbet"]
    assert "'n' as 1, and as 5 in input 'b'" in rabbet.refuses(*command, "--shape", "1x2", "--shape", "5x2")
    rabbet.succeeds(*command, "--shape", "5x2", "--shape", "5x2")
    rabbet.succeeds(*command, "--shape", "a=1x2", "--shape", "b=5x2")
    rabbet.succeeds("build", out, "--device", "cpu", "--out", out)
    assert rb.load(out, device="cpu").engine.shapes == [[(1, 2), (5, 2)]]


def test_with_no_example_a_file_is_renewed_for_its_own_shapes(engine):
    rb.build(engine, out=engine, device="cpu")
    renewed = rb.load(engine, device="cpu")
    assert renewed.engine.shapes == [[IMAGES.shape]]
    assert 1e-6 < relative_error(np.asarray(renewed(IMAGES)), reference(residual_classifier(), IMAGES)[0]) < 1e-2


BUILD = """
import onnx_models, rabbet
examples = [onnx_models.random(batch, 3, 16, 16) for batch in {}]
rabbet.build("model.onnx", *examples, out="m.rabbet", precision="f16", tune="{}")
"""
START = """
import numpy, onnx, onnx_models, rabbet
model, tuned = rabbet.load("m.rabbet", on_progress=lambda *_: tuned.append(1)), []
for batch in {}:
    x = onnx_models.random(batch, 3, 16, 16)
    (expected,) = onnx_models.reference(onnx.load("model.onnx"), x)
    assert onnx_models.relative_error(numpy.asarray(model(x)), expected) < 1e-2
print(model.device.name, bool(tuned), "nvrtc" in open("/proc/self/maps").read())
"""
GPU = {"LD_LIBRARY_PATH": SIMULATOR, "RABBET_SIMULATOR_SMS": 2, "RABBET_CUDA_ROOTS": ""}


@needs_simulator
def test_on_its_gpu_each_shape_starts_with_no_compiler(python, tmp_path):
    python(BUILD.format((1, 2, 11), "off"), **GPU, RABBET_SIMULATOR_IDLE=1)
    shutil.rmtree(tmp_path / "cache")
    assert python(START.format((2, 1, 11)), **GPU) == "cuda:0 False False\n"
    assert not (tmp_path / "cache").exists()


@needs_simulator
def test_it_tunes_again_only_on_another_gpu(python, save, tmp_path):
    nodes = [node("Relu", "x", "a"), node("ReduceMean", "a", axes=[2, 3])]
    save("model.onnx", model(nodes, [port("x", ["n", 3, 16, 16])]))
    python(BUILD.format((2,), "full"), **GPU)
    shutil.rmtree(tmp_path / "cache")
    assert python(START.format((2,)), **GPU) == "cuda:0 False False\n"
    assert python(START.format((2,)), **GPU, RABBET_SIMULATOR_ARCH=80) == "cuda:0 True True\n"
    session = 'print(rabbet.InferenceSession("m.rabbet").get_providers()[0], "nvrtc" in open("/proc/self/maps").read())'
    assert python(f"import rabbet; {session}", **GPU) == "CUDAExecutionProvider False\n"


@needs_simulator
def test_earlier_calls_take_no_kernel_from_the_file(python, save, tmp_path):
    nodes = [node("Relu", "x", "a"), node("NonZero", "a", "b"), node("Cast", "b", to=onnx.TensorProto.FLOAT)]
    save("model.onnx", model(nodes, [port("x", ["n", 3, 16, 16])]))
    python(BUILD.format((1,), "off") * 2, **GPU)
    shutil.rmtree(tmp_path / "cache")
    assert python(START.format((1,)), **GPU) == "cuda:0 False False\n"
