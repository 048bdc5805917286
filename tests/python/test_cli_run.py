"""`rabbet run`: which file goes where, what it prints and what it writes."""

import re

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper
from PIL import Image

from onnx_models import identity, model, node, port, random, reference, relative_error, residual_classifier

A, B = random(2, 3), random(2, 3, seed=1)
SCORES = np.log(np.array([[1, 5, 2, 2]], np.float32))
RANKING = ["   50.00%  crème brûlée", "   20.00%  tabby, tabby cat"]
LABELS = ["owl", "crème brûlée", "tabby, tabby cat", "🦊"]


@pytest.fixture
def subtract(save):
    nodes = [node("Sub", "a b"), node("Greater", "a b", "z")]
    return save(
        "à soustraire.ONNX",
        model(nodes, [port("a", ["n", 3]), port("b", ["n", 3])], [port("z", None, bool), port("y")]),
    )


@pytest.mark.parametrize(("precision", "bound"), [("f32", 1e-5), ("f16", 1e-2)])
def test_a_classifier_matches_onnxruntime(save, outputs_of, precision, bound):
    x = random(2, 3, 16, 16)
    (expected,) = reference(residual_classifier(), x)
    (got,) = outputs_of(save("m.onnx", residual_classifier()), save("x.npy", x), "--precision", precision)
    assert got.dtype == np.float32 and relative_error(got, expected) < bound


@pytest.mark.parametrize("words", ["{a} {b}", "b={b} a={a}", "{b} a={a}", "b={b} {a}"])
def test_files_bind_by_name_and_then_in_order(save, outputs_of, subtract, words):
    paths = {"a": save("lr=0.1/é a.NPY", A), "b": save("b.pb", numpy_helper.from_array(B).SerializeToString())}
    greater, difference = outputs_of(subtract, *[word.format(**paths) for word in words.split()])
    np.testing.assert_array_equal(greater, A > B, strict=True)
    np.testing.assert_array_equal(difference, A - B, strict=True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("{a}", "no file for input 'b': the model takes 'a' f32[n,3], 'b' f32[n,3]"),
        ("{a} {a} {a}", "too many files"),
        ("a={a} a={a}", "input 'a' is given twice"),
        ("c={a} {a}", "there is no input 'c'"),
        ("{a} absent.npy", "absent.npy: cannot open: No such file or directory"),
        ("{a} {folder}", "is a folder, not a file"),
        ("{a} {wide}", "wide.npy: input 'b' expects f32[n,3], but got [2,4]"),
        ("{a} {a} --out {a}", "cannot make the folder"),
        ("{a} {a} --top 1", "output 'z' is bool[2,3], not a row of class scores"),
    ],
)
def test_wrong_files_are_refused(rabbet, save, subtract, tmp_path, words, message):
    paths = {"a": save("a.npy", A), "wide": save("wide.npy", random(2, 4)), "folder": tmp_path}
    assert message in rabbet.refuses("run", subtract, *[word.format(**paths) for word in words.split()])


@pytest.mark.parametrize("kind", ["?", "i1", ">i2", "<i4", ">i8", "u1", "<u2", ">u4", "<u8", ">f2", ">f4", "<f8"])
def test_npy_of_every_type_and_order(save, outputs_of, kind):
    x = np.abs(random(2, 3, 4) * 20).astype(kind)
    native = x.dtype.newbyteorder("=")
    files = [save(f"{v}{order}.npy", np.asarray(x, order=order), version=(v, 0)) for v in (1, 2, 3) for order in "CF"]
    (got,) = outputs_of(save("m.onnx", identity(None, native)), *files)
    np.testing.assert_array_equal(got, np.concatenate([x.astype(native)] * 6), strict=True)


@pytest.mark.parametrize("shape", [(), (0,), (5,), (2, 0, 3)])
def test_npy_of_odd_shapes(save, outputs_of, shape):
    x = np.full(shape, 2.5, np.float32)
    np.testing.assert_array_equal(outputs_of(save("m.onnx", identity()), save("x.npy", x))[0], x, strict=True)


@pytest.mark.parametrize(("given", "wanted"), [("f8", "f4"), ("i4", "i8"), ("i8", "i4"), ("i8", "f4"), ("f8", "i8")])
def test_numbers_take_the_type_of_the_input(save, outputs_of, given, wanted):
    (got,) = outputs_of(save("m.onnx", identity([2], wanted)), save("x.npy", np.array([3, -70000], given)))
    np.testing.assert_array_equal(got, np.array([3, -70000], wanted), strict=True)


@pytest.mark.parametrize(("value", "wanted"), [(0.5, "i8"), (1 << 40, "i4"), (-1, "u8"), (2, "?"), (1e300, "f4")])
def test_numbers_that_would_change_are_refused(rabbet, save, value, wanted):
    assert "do not fit" in rabbet.refuses(
        "run", save("m.onnx", identity([1], wanted)), save("x.npy", np.array([value]))
    )


def test_bf16_is_written_as_f32(save, outputs_of):
    proto = model([node("Cast", "x", to=TensorProto.BFLOAT16)], [port("x")])
    proto.graph.output[0].type.tensor_type.elem_type = TensorProto.BFLOAT16
    (got,) = outputs_of(save("m.onnx", proto), save("x.npy", np.float32([1.5, 257])))
    np.testing.assert_array_equal(got, np.float32([1.5, 256]), strict=True)


def test_without_flags_it_prints_the_values(rabbet, save):
    printed = rabbet.succeeds("run", save("m.onnx", identity()), save("x.npy", np.float32([1.5, -2.25])))
    assert re.search(r"y: f32\[2\].*1\.5.*-2\.25", printed, re.DOTALL)


@pytest.mark.parametrize("scores", [SCORES, SCORES + 1000, np.exp(SCORES) / 10, SCORES[0], SCORES[..., None, None]])
def test_top_prints_probabilities_whether_or_not_the_model_gives_them(rabbet, save, scores):
    x = save("x.npy", scores)
    printed = rabbet.succeeds("run", save("m.onnx", identity()), x, "--top", 2)
    assert printed.splitlines() == [str(x), "   50.00%  class 1", "   20.00%  class 2"]


def test_top_prints_each_row_of_a_batch(rabbet, save):
    x = save("x.npy", np.concatenate([SCORES, SCORES[:, ::-1]]))
    printed = rabbet.succeeds("run", save("m.onnx", identity()), x, "--top", 1)
    assert printed.splitlines() == [f"{x}[0]", "   50.00%  class 1", f"{x}[1]", "   50.00%  class 2"]


def test_nan_scores_name_no_class(rabbet, save):
    x = save("x.npy", np.float32([[0, np.nan, 1]]))
    assert "NaN" in rabbet.refuses("run", save("m.onnx", identity()), x, "--top", 1)


@pytest.mark.parametrize(
    "contents",
    [
        "\n".join(LABELS).encode(),
        "\r\n".join([*LABELS, "", ""]).encode("utf-8-sig"),
        "\r".join(LABELS).encode(),
        ("\n \t" + " \n\n".join(LABELS)).encode(),
        "\r\n".join(LABELS).encode("utf-16"),
        ("\ufeff" + "\n".join(LABELS)).encode("utf-16-be"),
    ],
    ids=["plain", "bom-crlf", "cr", "blank-lines", "utf-16", "utf-16-be"],
)
def test_label_files(rabbet, save, contents):
    printed = rabbet.succeeds("run", save("m.onnx", identity()), save("x.npy", SCORES), "--labels", save("l", contents))
    assert printed.splitlines()[1:] == [*RANKING, "   20.00%  🦊", "   10.00%  owl"]


def test_labels_must_match_the_classes(rabbet, save):
    line = ["run", save("m.onnx", identity()), save("x.npy", SCORES), "--labels"]
    assert "has 5 labels, but the model scores 4 classes" in rabbet.refuses(*line, save("l", "a\nb\nc\nd\ne\n"))
    assert "line 2 is not UTF-8" in rabbet.refuses(*line, save("l", "a\ncrème\nc\nd".encode("cp1252")))
    assert "absent.txt: cannot open" in rabbet.refuses(*line, "absent.txt")
    assert "   50.00%  class 1" in rabbet.succeeds(*line, save("l", "a\n\nc\nd\n"))


@pytest.mark.parametrize("batch", ["n", 1, 4])
def test_each_image_is_classified(rabbet, save, batch):
    brightest = model([node("GlobalAveragePool", "x")], [port("x", [batch, 3, 8, 8])])
    images = [save(name, Image.new("RGB", (20, 12), name[:-4])) for name in ("blue.JPG", "red.png", "lime.png")]
    printed = rabbet.succeeds("run", save("m.onnx", brightest), *images, "--top", 1, "--labels", save("l", "R\nG\nB"))
    assert printed.splitlines()[::2] == [str(image) for image in images]
    assert [line.split()[-1] for line in printed.splitlines()[1::2]] == ["B", "R", "G"]
