"""`rabbet serve` without Ray: its flags and its start."""

import socket

import onnx
import pytest

from onnx_models import identity, model, node, port, random
from rabbet import Error
from rabbet._serving import command
from rabbet._serving.engine import Engine
from rabbet._serving.flags import parse
from serving_harness import DEVICE


def test_an_engine_file_gives_the_defaults(rabbet, save, tmp_path):
    source, path = save("model.onnx", identity(["n", "length"])), str(tmp_path / "built.rabbet")
    built = rabbet("build", source, "--device", "cpu", "--precision", "f16", "--shape", "2x7", "--out", path)
    assert built.returncode == 0, built.stderr
    for words, precision, shape in (([], "f16", (2, 7)), (["--precision", "f32", "--shape", "x=1x5"], "f32", (1, 5))):
        recipe, protocol, _ = command.prepare(parse([path, *words]))
        assert (recipe.load(DEVICE)._options["precision"], recipe.shapes) == (precision, {"x": shape})
        assert protocol.name == "built" and not Engine(recipe, DEVICE).warnings


@pytest.mark.parametrize("changed", ["model.onnx", "weights"])
def test_a_replica_refuses_files_that_have_changed(tmp_path, changed):
    def write(folder, operator, seed):
        folder.mkdir(exist_ok=True)
        proto = model([node(operator, "x w")], [port("x", ["n", 4])], weights={"w": random(4, seed=seed)})
        onnx.save(proto, folder / "model.onnx", save_as_external_data=True, location="weights", size_threshold=0)

    write(tmp_path, "Add", 0)
    recipe, _, _ = command.prepare(parse([str(tmp_path / "model.onnx"), "--tune", "off"]))
    assert not Engine(recipe, DEVICE).warnings
    write(tmp_path / "new", "Mul", 1)
    (tmp_path / "new" / changed).replace(tmp_path / changed)
    with pytest.raises(Error, match=f"{changed} is not the file that the server started with"):
        Engine(recipe, DEVICE)


def test_the_program_hands_its_flags_over(rabbet):
    assert "--max-batch" in rabbet.succeeds("serve", "--help")
    assert "--replicas: 0 is not between" in rabbet.refuses("serve", "model.onnx", "--replicas", "0", status=2)


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        ("", 2, "required: MODEL; see `rabbet serve --help`"),
        ("model.onnx --port 70000", 2, "--port: 70000 is not between 0 and 65535"),
        ("model.onnx --timeout 0", 2, "positive number"),
        ("model.onnx --device tpu", 2, "but got 'tpu'"),
        ("model.onnx --port {busy}", 1, "cannot listen on 127.0.0.1, port {busy}: Address already in use"),
        ("absent.onnx --port 0", 1, "absent.onnx: cannot open"),
        ("odd.onnx --port 0", 1, "unsupported operator: Odd"),
        ("model.onnx --port 0 --shape 1x3", 1, "input 'x' expects [-1, 3, 16, 16], but got [1, 3]"),
        ("model.onnx --port 0 --device cuda:99", 1, "cuda:99"),
        ("model.onnx --port 0", 1, "install the extra rabbet[serve]"),
    ],
)
def test_a_bad_start_gets_one_line(python, save, words, status, cause):
    save("odd.onnx", model([node("Odd", "x")], [port("x")]))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        words, cause = (text.format(busy=taken.getsockname()[1]) for text in (words, cause))
        said = python(f"""import sys
from rabbet._serving.command import main
sys.stderr, sys.modules["ray"] = sys.stdout, None
print(main({words.split()}))""")
    line, returned = said.splitlines()
    assert line.startswith("rabbet: ") and cause in line and int(returned) == status
