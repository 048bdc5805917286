"""The package's readers: ordinary files in every spelling, and the limits."""

import io
import json
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal
from PIL import Image

import rabbet as rb
from onnx_models import identity, random

FOLDER = "mes modèles (2)"
X = random(2, 3, 4)
DEEP = random(2, *[1] * 12)


def with_header(header, length=None):
    text = header.encode() if isinstance(header, str) else json.dumps(header).encode()
    return struct.pack("<Q", length or len(text)) + text + bytes(8)


def one_tensor(shape, end):
    return with_header({"w": {"dtype": "F32", "shape": shape, "data_offsets": [0, end]}})


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("kind", ["<f4", ">f4", ">f8", ">i2"])
def test_npy_of_any_version_and_order(save, version, order, kind):
    x = np.asarray(X * 99, kind, order=order)
    assert_array_equal(rb.load_npy(save(f"{FOLDER}/É.NPY", x, version=(version, 0))), x.astype(kind[1:]), strict=True)


@pytest.mark.parametrize(("given", "wanted"), [("f8", "f4"), (">f4", "f4"), ("i4", "i8")])
def test_a_model_takes_neighbouring_types(save, given, wanted):
    x = np.asfortranarray((X * 99).astype(given))
    same = rb.load(save(f"{FOLDER}/É.ONNX", identity(None, wanted)), device="cpu", tune="off")
    assert_array_equal(same(x), x.astype(wanted), strict=True)


def test_safetensors_with_empty_and_scalar_tensors_go_both_ways(save):
    arrays = {'é"': X, "empty": random(0, 3), "scalar": np.array(7), "": np.array([True])}
    path = save(f"{FOLDER}/É.SAFETENSORS", safetensors.numpy.save(arrays, {"format": "pt"}))
    rb.save_safetensors(path, rb.load_safetensors(path))
    for name, got in safetensors.numpy.load_file(path).items():
        assert_array_equal(got, arrays.pop(name), strict=True)
    assert not arrays


@pytest.mark.parametrize("read", [rb.load, rb.InferenceSession, rb.load_npy, rb.load_safetensors, rb.load_image])
def test_a_git_lfs_pointer_is_named(save, read):
    with pytest.raises(rb.Error, match="is a Git LFS pointer"):
        read(save("file", "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"))


def test_every_reader_takes_limits(save):
    wide, narrow = rb.ReadLimits(max_rank=13, max_image_pixels=6), rb.ReadLimits(max_image_pixels=5)
    array, weights = save("x.npy", DEEP), save("w.safetensors", safetensors.numpy.save({"w": DEEP}))
    same, png = save("m.onnx", identity(DEEP.shape)), io.BytesIO()
    Image.new("RGB", (3, 2), "red").save(png, "PNG")
    red = np.full((2, 3, 3), [255, 0, 0])
    for read, expected in [
        (lambda limits: rb.load_npy(array, limits=limits), DEEP),
        (lambda limits: rb.load_safetensors(weights, limits=limits)["w"], DEEP),
        (lambda limits: rb.load(same, tune="off", limits=limits)(DEEP), DEEP),
        (lambda limits: rb.InferenceSession(same.read_bytes(), limits=limits).run(None, {"x": DEEP})[0], DEEP),
        (lambda limits: rb.load_image(save("a.PNG", png.getvalue()), limits=limits), red),
        (lambda limits: rb.decode_image(png.getvalue(), limits=limits), red),
    ]:
        with pytest.raises(rb.Error, match=r"the limit \(max_(rank|image_pixels)\); raise it in ReadLimits"):
            read(narrow)
        assert_array_equal(read(wide), expected)


def test_the_depth_of_a_header_can_be_raised(save):
    path = save("w.safetensors", with_header('{"__metadata__":' + "[" * 32 + "]" * 32 + "}"))
    with pytest.raises(rb.Error, match="max_nesting"):
        rb.load_safetensors(path)
    assert rb.load_safetensors(path, limits=rb.ReadLimits(max_nesting=33)) == {}


UNDER_A_CAP = """
import resource, sys, time
import rabbet
resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9))
for path in sys.argv[1:]:
    start = time.thread_time()
    try:
        rabbet.load_safetensors(path)
    except rabbet.Error as error:
        print(time.thread_time() - start, error)
"""


def test_safetensors_that_claim_too_much_cost_nothing(rabbet, save):
    files = {
        "(max_tensor_bytes)": one_tensor([1 << 40], 4 << 40),
        "(max_rank)": one_tensor([1] * 1_000_000, 4),
        "(max_nesting)": with_header('{"__metadata__":' + "[" * 1_000_000),
        "the file is cut short": one_tensor([1 << 30], 4 << 30),
        "needs 4294967296 bytes, but its offsets are 0 and 8": one_tensor([1 << 30], 8),
        "its header needs 1099511627776 bytes": with_header({}, length=1 << 40),
    }
    paths = [save(str(index), contents) for index, contents in enumerate(files.values())]
    environment = rabbet.environment | {"PYTHONPATH": str(Path(rb.__file__).parents[1]), "OMP_NUM_THREADS": "1"}
    printed = subprocess.check_output([sys.executable, "-c", UNDER_A_CAP, *paths], env=environment, text=True)
    for cause, line in zip(files, printed.splitlines(), strict=True):
        assert cause in line and float(line.split()[0]) < 1
