"""The forms that calibration data may take, and the command that takes it."""

import json
import signal
import subprocess
import sys
import time

import numpy as np
import onnx
import pytest
from PIL import Image

import rabbet as rb
from onnx_models import model, node, port, random, residual_classifier
from rabbet._quantization.images import image_argument
from test_quantize import perceptron, rounded_values

X = random(6, 8)


@pytest.fixture
def written(save, tmp_path):
    """The bytes of the int8 model."""

    def run(proto, data):
        rb.quantize(save("in.onnx", proto), data, to="int8", out=tmp_path / "out.onnx", measure=False, device="cpu")
        return (tmp_path / "out.onnx").read_bytes()

    return run


def two_inputs():
    nodes = [node("Gather", "table ids", "words"), node("Mul", "words gains", "x"), node("MatMul", "x w")]
    inputs = [port("ids", ["n"], np.int64), port("gains", ["n", 8])]
    return model(nodes, inputs, [port("y", ["n", 4])], {"table": random(9, 8), "w": random(8, 4)})


def photo(seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (23, 37, 3), np.uint8))


@pytest.mark.parametrize("rows", ["n", 1, 3])
def test_every_form_of_the_same_data_gives_the_same_file(written, save, tmp_path, rows):
    proto = perceptron(random(8, 4), rows=rows)
    for index, row in enumerate(X):
        save(f"rows/below/{index}.npy", row)
    save("rows/.hidden.npy", X * 9)
    save("rows/notes.txt", "")
    np.savez(tmp_path / "all.npz", x0=X)
    files = [save("all.npy", np.asfortranarray(X.astype(">f8"))), tmp_path / "all.npz", str(tmp_path / "rows")]
    forms = [*files, list(X), [{"x0": X[:1]}, (rb.tensor(X[1:]),)], ({"x0": row} for row in X), {"x0": files[2]}]
    assert {written(proto, data) for data in forms} == {written(proto, X)}


def test_a_last_batch_is_filled_with_its_own_rows(written):
    proto = perceptron(random(8, 4), rows=4)
    assert written(proto, X) == written(proto, [X[:4], X[[4, 5, 4, 5]]])


def test_rows_that_depend_on_each_other_are_not_cut_apart(written):
    proto = model([node("CumSum", "x axis", "s"), node("MatMul", "s w")], [port("x", ["time", 8])])
    proto.graph.initializer.extend(map(onnx.numpy_helper.from_array, [np.array(0), random(8, 4)], ["axis", "w"]))
    scale, _ = rounded_values(onnx.load_from_string(written(proto, np.ones((100, 8)))))["s"]
    assert scale * 255 == pytest.approx(100, rel=0.02)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "int8 needs calibration data"),
        (iter([]), "int8 needs calibration data"),
        ("absent", "absent: no such file or folder"),
        ([X, X * np.nan], r"data\[1\]: holds NaN or an infinity for input 'x0'"),
        (X.astype(float) * 1e300, "float64 values that do not fit"),
        (X * 0 + 3e38, "the float model gives NaN or an infinity in 'x1'"),
        (X[:0], "is empty"),
        (X[:, :5], r"the shape \[\d, 5\] does not fit"),
        (X.astype(str), "not numbers"),
        ({"x": X}, "there is no input 'x'"),
    ],
)
def test_bad_data_is_named(written, data, message):
    with pytest.raises(rb.Error, match=message):
        written(perceptron(random(8, 8) ** 2 + 1, random(8, 4)), data)


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.pb", "a.png"])
@pytest.mark.parametrize("contents", [b"", b"\x93NUMPY\x01"])
def test_a_damaged_file_is_named(written, save, name, contents):
    with pytest.raises(rb.Error, match=name):
        written(residual_classifier(), save(name, contents))


@pytest.mark.parametrize(
    ("shape", "dtype", "flags", "options"),
    [
        (["n", 3, "h", "w"], np.float32, "", {}),
        ([1, "h", "w", 3], np.float32, "--size 9x5 --stretch --bgr", {"size": (9, 5), "stretch": True, "bgr": True}),
        ([3, 8, 8], np.float32, "--white 255 --mean 9 --std 1,2,3", {"white": 255, "mean": [9], "std": [1, 2, 3]}),
        (["n", 6, 7], np.float32, "--crop 1 --resample nearest", {"crop": 1, "resample": "nearest"}),
        ([1, 8, 8, 1], np.uint8, "--resample cubic", {"resample": "cubic"}),
    ],
)
def test_images_are_read_as_run_reads_them(save, outputs_of, shape, dtype, flags, options):
    proto = model([node("Identity", "x")], [port("x", shape, dtype)], [port("y", shape, dtype)])
    path, picture = save("m.onnx", proto), save("a.png", photo())
    (expected,) = outputs_of(path, picture, *flags.split())
    np.testing.assert_array_equal(image_argument(rb.load_image(picture), rb.load(path).inputs[0], options), expected)


def test_memory_does_not_grow_with_the_data(python):
    script = """
import numpy as np, rabbet
from onnx_models import random
from process_memory import peak
from test_quantize import perceptron
open("wide.onnx", "wb").write(perceptron(random(1 << 16, 1)).SerializeToString())
for count in (5, 60):
    rabbet.quantize("wide.onnx", (np.ones((4, 1 << 16), "f") for _ in range(count)), to="fp8", out="q", device="cpu")
    print(peak())
"""
    few, many = map(float, python(script).split())
    assert many - few < 20  # the data grew by 58 MB


def test_without_onnx_the_error_says_how_to_install_it(python):
    script = """
import sys, pytest
sys.modules["onnx"] = None
import rabbet
with pytest.raises(ImportError, match=r"pip install 'rabbet\\[onnx\\]'"):
    rabbet.quantize("model.onnx", to="int4", out="out.onnx")
"""
    python(script)


def test_the_command_passes_its_flags_on_and_shows_progress(rabbet, save, tmp_path):
    path, out = save("m.onnx", residual_classifier()), tmp_path / "a b;$c.onnx"
    (folder,) = {save(f"photos/{seed}.png", photo(seed)).parent for seed in range(3)}
    save("json.py", "raise SystemExit('a module was taken from the current folder')")
    flags = "--to int8 --keep st* --max-error 0.5 --json --crop 1 --resample cubic --bgr --mean 0 --std 2 --device cpu"
    text, shown = rabbet.on_a_terminal("quantize", path, folder, "--out", out, *flags.split(), cwd=tmp_path)
    images = {"crop": 1, "resample": "cubic", "bgr": True, "mean": [0], "std": [2]}
    report = rb.quantize(path, folder, to="int8", out=tmp_path / "q.onnx", keep=["stem"], images=images, device="cpu")
    assert out.read_bytes() == (tmp_path / "q.onnx").read_bytes()
    assert json.loads(text) == vars(report) | {"out": str(out)}
    assert b"calibrating [########                ] 1/3" in shown and shown.endswith(b"\r\033[K")


def test_the_command_takes_several_inputs(rabbet, written, save, tmp_path):
    data = {"ids": np.arange(6), "gains": X}
    expected = written(two_inputs(), data)
    np.savez(tmp_path / "all.npz", **data)
    for name, values in data.items():
        save(f"{name}.npy", values)
        save(f"{name}/0.npy", values[:2])
        save(f"{name}/1.npy", values[2:])
    start = ["quantize", "in.onnx", "--to", "int8", "--out", "q.onnx", "--no-measure", "--device", "cpu"]
    for words in ("all.npz", "gains=gains.npy ids.npy", "ids gains"):
        assert "1 of 1 layers in int8" in rabbet.succeeds(*start, *words.split(), cwd=tmp_path)
        assert (tmp_path / "q.onnx").read_bytes() == expected
    assert "has nothing for input 'gains'" in rabbet.refuses(*start, "ids.npy", cwd=tmp_path)


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("x.npy --to int8 --out link.onnx", 1, "is also an input"),
        ("x.npy --to int8 --out x.npy", 1, "is also an input"),
        ("--to int4 --out absent/q.onnx", 1, "absent/q.onnx: cannot write"),
        ("--to int4 --out .", 1, "not a regular file"),
        ("--to fp8 --out old.onnx", 1, "fp8 needs calibration data"),
        ("--to int3 --out q.onnx", 2, "--to"),
        ("--to int4 --out q.onnx --max-error 0", 2, "positive"),
    ],
)
def test_the_command_refuses_and_changes_nothing(rabbet, save, tmp_path, words, status, message):
    (tmp_path / "link.onnx").symlink_to(save("m.onnx", perceptron(random(8, 4))))
    save("x.npy", X)
    save("old.onnx", "old")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    assert message in rabbet.refuses("quantize", "m.onnx", *words.split(), status=status, cwd=tmp_path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_the_command_says_what_it_lacks(rabbet, save, tmp_path):
    words = ["quantize", "m.onnx", "--to", "int4", "--out", "q.onnx"]
    assert "RABBET_PYTHON" in rabbet.refuses(*words, env={"RABBET_PYTHON": str(tmp_path / "absent")})
    broken = save("modules/numpy.py", "raise ImportError('no numpy')").parent
    assert "[onnx] extra" in rabbet.refuses(*words, env={"RABBET_PYTHON": sys.executable, "PYTHONPATH": str(broken)})


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_command_leaves_nothing(rabbet, save, tmp_path, number):
    files = {save("m.onnx", perceptron(random(64, 64))), save("x.npy", random(1 << 16, 64))}
    line = rabbet.line("quantize", "m.onnx", "x.npy", "--to", "int8", "--out", "q.onnx", "--device", "cpu")
    with subprocess.Popen(line, cwd=tmp_path, env=rabbet.environment, stderr=subprocess.PIPE) as process:
        while process.poll() is None and not any(tmp_path.glob(".rabbet-*/*")):
            time.sleep(0.01)
        process.send_signal(number)
        assert (process.stderr.read(), process.wait()) == (b"", -number)
    assert set(tmp_path.iterdir()) == files
