"""`rabbet run MODEL FOLDER`: the table, and what a bad file costs."""

import csv
import io
import json
import os
import re
import resource
import signal
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from onnx_models import identity, model, node, port, random, reference, residual_classifier

EXAMPLE = Path(__file__).parents[2] / "examples" / "classifier"


def from_csv(text):
    return list(csv.DictReader(io.StringIO(text, newline=""), strict=True))


def from_jsonl(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "in"


def test_the_example_images_get_their_labels_on_all_devices(rabbet, tmp_path):
    table = tmp_path / "scores.csv"
    flags = ["--device", "all", "--top", 2, "--labels", EXAMPLE / "labels.txt", "--batch", 3, "--out", table]
    assert rabbet.succeeds("run", EXAMPLE / "model.onnx", EXAMPLE / "images", *flags) == f"{table}: 8 files scored\n"
    rows = from_csv(table.read_text())
    assert ",".join(rows[0]) == "file,row,class_1,label_1,probability_1,class_2,label_2,probability_2,error"
    images = sorted((EXAMPLE / "images").iterdir())
    assert [(row["file"], row["label_1"], row["error"]) for row in rows] == [(i.name, i.stem, "") for i in images]
    assert list(tmp_path.iterdir()) == [table]


@pytest.mark.parametrize("batch", [1, 4, 100])
def test_arrays_match_onnxruntime_in_order_however_they_are_batched(rabbet, save, folder, batch):
    expected = []
    for index in range(23):
        x = random(1 + index % 3, 3, 16, 16, seed=index)
        name = f"{index // 10}/{index % 10}.npy"
        save(f"in/{name}", x[0] if index % 6 == 0 else x)
        expected += [(name, row, y) for row, y in enumerate(reference(residual_classifier(), x)[0])]
    rows = from_csv(rabbet.succeeds("run", save("m.onnx", residual_classifier()), folder, "--batch", batch))
    assert [(row["file"], int(row["row"])) for row in rows] == [(name, row) for name, row, _ in expected]
    got = [[float(row[f"y[{k}]"]) for k in range(10)] for row in rows]
    np.testing.assert_allclose(got, [y for _, _, y in expected], rtol=1e-4, atol=1e-4)


def test_an_image_classifiers_files_are_batched(rabbet, save, folder):
    if "onednn" not in rabbet.succeeds("devices"):
        pytest.skip("it takes oneDNN's log to show the calls")
    for index in range(5):
        save(f"in/{index}.npy", random(3, 16, 16, seed=index))
    flags = ["--batch", 3, "--device", "cpu", "--providers", "onednn", "--out", folder.parent / "scores.csv"]
    log = rabbet.succeeds("run", save("m.onnx", residual_classifier()), folder, *flags, env={"ONEDNN_VERBOSE": "1"})
    assert set(re.findall(r"exec,cpu,convolution.*,mb(\d+)_", log)) == {"3", "2"}


def test_outputs_without_a_row_for_each_file_are_not_mixed(rabbet, save, folder):
    for index in range(3):
        save(f"in/{index}.npy", np.full((2, 2), index, np.float32))
    total = save("m.onnx", model([node("ReduceSum", "x", keepdims=0)], [port("x", ["n", 2])]))
    lines = from_jsonl(rabbet.succeeds("run", total, folder, "--format", "jsonl", "--batch", 8))
    assert [line["outputs"]["y"] for line in lines] == [0, 4, 8]


def test_an_image_gets_one_line_from_a_fixed_batch(rabbet, save, folder):
    save("in/a.PNG", Image.new("RGB", (4, 4), (10, 20, 30)))
    pixels = save("m.onnx", identity([2, 2, 2, 3], np.uint8))
    assert from_jsonl(rabbet.succeeds("run", pixels, folder, "--format", "jsonl")) == [
        {"file": "a.PNG", "row": 0, "outputs": {"y": [[[10, 20, 30]] * 2] * 2}}
    ]


@pytest.mark.parametrize(("name", "parse"), [("t.csv", from_csv), ("t.jsonl", from_jsonl)])
def test_bad_files_lose_nothing_else(rabbet, save, folder, tmp_path, name, parse):
    weights = {"table": np.log(np.array([[1, 3], [4, 1], [np.nan, 1]], np.float32))}
    lookup = model([node("Gather", "table x")], [port("x", ["n", 1], np.int64)], weights=weights)
    save("in/a.npy", b"not an array")
    for stem, index in {"b": 0, "c": 7, "d": 1, "e": 2}.items():
        save(f"in/{stem}.npy", np.array([index]))
    save("in/f.npy", np.zeros((1, 2), np.int64))
    save("in/g.npy", np.zeros((0, 1), np.int64))
    (folder / "h.npy").symlink_to("absent")
    os.mkfifo(folder / "i.npy")
    (folder / "loop").symlink_to(".")
    save("in/notes.txt", "skipped, and counted")
    save("in/.hidden.npy", "skipped")

    done = rabbet("run", save("m.onnx", lookup), folder, "--top", 1, "--out", tmp_path / name)
    assert (done.returncode, done.stdout) == (1, f"{tmp_path / name}: 2 files scored\n")
    rows = {row["file"][0]: row for row in parse((tmp_path / name).read_text())}
    assert "".join(rows) == "abcdefghi"
    for stem, index, chance in (("b", 1, 0.75), ("d", 0, 0.8)):
        row = rows.pop(stem)
        top = row["top"][0] if "top" in row else {"class": row["class_1"], "probability": row["probability_1"]}
        assert (int(top["class"]), float(top["probability"])) == (index, pytest.approx(chance, abs=1e-5))
    causes = {"c": "index", "e": "NaN", "f": "expects i64[n,1]", "g": "no values", "h": "cannot open", "i": "regular"}
    assert all(cause in rows[stem]["error"] for stem, cause in causes.items()), rows
    assert done.stderr.splitlines() == [
        *(f"rabbet: {folder / row['file']}: {row['error']}" for row in rows.values()),
        "rabbet: skipped 1 file of another kind than JPEG, PNG or .npy",
        "rabbet: 7 of 9 files could not be scored",
    ]


def test_names_and_labels_stay_text(rabbet, save, folder):
    names = [" =1.npy", "-2.npy", "=SUM(A1).npy", "@a.npy", 'q"uo,te\n.npy', "é🦊.npy"]
    for name in names:
        save(f"in/{name}", np.array([2, 1], np.float32))
    words = ["run", save("m.onnx", identity(["n", 2])), folder, "--labels", save("labels.txt", '+1+1\n"007", b')]
    rows = from_csv(rabbet.succeeds(*words))
    assert [row["file"] for row in rows] == ["'" + name for name in names[:4]] + names[4:]
    assert (rows[0]["label_1"], rows[0]["label_2"]) == ("'+1+1", '"007", b')
    lines = from_jsonl(rabbet.succeeds(*words, "--format", "jsonl"))
    assert [line["file"] for line in lines] == names
    assert [top["label"] for top in lines[0]["top"]] == ["+1+1", '"007", b']


@pytest.mark.parametrize(
    ("values", "in_csv", "in_json"),
    [
        (np.array([0.1, -np.inf, np.nan], np.float32), "0.1,-inf,nan", [0.1, None, None]),
        (np.array([1 / 3]), "0.3333333333333333", [1 / 3]),
        (np.array([2**64 - 1], np.uint64), "18446744073709551615", [2**64 - 1]),
        (np.array([-(2**62) - 1]), "-4611686018427387905", [-(2**62) - 1]),
        (np.array([True, False]), "true,false", [True, False]),
    ],
)
def test_values_keep_every_digit(rabbet, save, folder, values, in_csv, in_json):
    save("in/a.npy", values)
    same = save("m.onnx", identity(["n", len(values)], values.dtype))
    assert rabbet.succeeds("run", same, folder).splitlines()[1] == f'"a.npy",0,{in_csv},'
    assert from_jsonl(rabbet.succeeds("run", same, folder, "--format", "jsonl"))[0]["outputs"] == {"y": in_json}


def test_json_lines_give_an_f32_its_fewest_digits(rabbet, save, folder):
    values = np.random.default_rng(0).uniform(0.01, 1, 20_000).astype(np.float32)
    save("in/a.npy", values)
    text = rabbet.succeeds(
        "run", save("m.onnx", identity(["n", len(values)], values.dtype)), folder, "--format", "jsonl"
    )
    assert json.loads(text, parse_float=str)["outputs"]["y"] == [np.format_float_positional(one) for one in values]


def test_sizes_may_vary_in_json_lines_but_not_in_csv(rabbet, save, folder):
    for name, size in {"a": 2, "b": 3, "c": 2}.items():
        save(f"in/{name}.npy", np.ones(size, np.float32))
    same = save("m.onnx", identity(["n", "length"]))
    lines = from_jsonl(rabbet.succeeds("run", same, folder, "--format", "jsonl"))
    assert [len(line["outputs"]["y"]) for line in lines] == [2, 3, 2]
    done = rabbet("run", same, folder)
    assert done.returncode == 1
    assert ["use --format jsonl" in row["error"] for row in from_csv(done.stdout)] == [False, True, False]


def test_a_run_that_fails_leaves_the_old_table(rabbet, save, folder):
    def fill_the_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    save("in/a.npy", random(20, 4))
    table = save("out/t.csv", "old")
    words = ["run", save("m.onnx", identity(["n", 4])), folder, "--out", table]
    assert "has 2 labels, but the model scores 4" in rabbet.refuses(*words, "--labels", save("labels.txt", "a\nb"))
    assert "t.csv: cannot write: File too large" in rabbet.refuses(*words, preexec_fn=fill_the_disk)
    assert list(table.parent.iterdir()) == [table] and table.read_text() == "old"


def test_what_cannot_be_scored_is_refused(rabbet, save, folder, tmp_path):
    array = save("in/a.npy", random(1, 4))
    same = save("m.onnx", identity(["n", 4]))
    two = save("two.onnx", model([node("Add", "a b")], [port("a"), port("b")]))
    assert "a model with one input, but this has 2" in rabbet.refuses("run", two, folder)
    assert "no .jpg, .jpeg, .png or .npy file" in rabbet.refuses("run", same, save("none/a.txt", "").parent)
    assert "end it in .csv or .jsonl" in rabbet.refuses("run", same, folder, "--out", tmp_path / "t.xlsx", status=2)
    assert "cannot write" in rabbet.refuses("run", same, folder, "--out", tmp_path / "absent" / "t.csv")
    assert "is a folder" in rabbet.refuses("run", same, folder, "--out", folder, "--format", "csv")
    assert "need one folder" in rabbet.refuses("run", same, array, "--batch", 2, status=2)
    assert "at least 1" in rabbet.refuses("run", same, folder, "--batch", 0, status=2)


def test_progress_shows_on_a_terminal_and_is_erased(rabbet, save, folder):
    for index in range(3):
        save(f"in/{index}.npy", random(4))
    table, shown = rabbet.on_a_terminal("run", save("m.onnx", identity(["n", 4])), folder, "--batch", 1)
    assert len(from_csv(table)) == 3
    assert b"scoring [" in shown and b"] 2/3" in shown and shown.endswith(b"\r\033[K")
