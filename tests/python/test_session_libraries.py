"""Published libraries, unchanged, on onnxruntime and on the stand-in. The calls are in library_calls.py."""

import functools
import os
import site
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from onnx_models import relative_error

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
NO_TELEMETRY = {"ANONYMIZED_TELEMETRY": "False", "HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}
TOLERANCE = 1e-4


@pytest.fixture(scope="module")
def interpreter():
    """Of an environment that adds the libraries to this one. It is kept for the next time."""
    folder, wanted = ROOT / "build/libraries", ROOT / "requirements/libraries.txt"
    python, installed = folder / "bin/python", folder / "installed.txt"
    if not installed.exists() or installed.read_text() != wanted.read_text():
        subprocess.run([sys.executable, "-m", "venv", "--clear", "--without-pip", folder], check=True)
        (packages,) = folder.glob("lib/*/site-packages")
        (packages / "parent.pth").write_text("\n".join(site.getsitepackages()))
        subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", "-r", wanted], check=True)
        installed.write_text(wanted.read_text())
    return python


@pytest.fixture(scope="module")
def results(interpreter, tmp_path_factory):
    folder = tmp_path_factory.mktemp("libraries")
    paths = {"PYTHONPATH": str(Path(find_spec("rabbet").origin).parents[1]), "RABBET_CACHE_DIR": str(folder / "cache")}

    @functools.cache
    def run(engine, call):
        command = [interpreter, Path(__file__).with_name("library_calls.py"), engine, call]
        environment = os.environ | NO_TELEMETRY | paths
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=1800)
        assert done.returncode == 0, done.stderr[-3000:]
        return dict(np.load(folder / f"{engine}-{call}.npz"))

    run("onnxruntime", "piper")  # the speech that the voice detectors hear
    return run


# What shows that a call did its job, so that two empty answers cannot agree.
SENSIBLE = {
    "chromadb": lambda got: got["ids"][0, 0] == "rates",
    "fastembed": lambda got: (got["embeddings"][1:] @ got["embeddings"][0]).argmax() == 0,
    "faster_whisper": lambda got: len(got["spans"]) == 2,
    "magika": lambda got: got["labels"].tolist() == ["markdown", "shell", "cpp", "python"],
    "nudenet": lambda got: "FACE_FEMALE" in got["class"],
    "optimum": lambda got: got["bound 2"].shape[::2] == (3, 384),
    "optimum_decoder": lambda got: len(got["logits"]) == 8,
    "piper": lambda got: len(got) == 2 and len(got["sentence 1"]) > 20_000,
    "rapidocr": lambda got: got["lines"].tolist() == ["Platform 9", "Departure 14:35"],
    "sentence_transformers": lambda got: got["embeddings"].shape == (3, 384),
    "silero_vad": lambda got: len(got["spans"]) == 2,
}


@pytest.mark.parametrize(("call", "engine"), [*((call, "rabbet-alone") for call in SENSIBLE), ("optimum", "rabbet")])
def test_a_library_gives_its_usual_results(results, call, engine):
    expected, got = results("onnxruntime", call), results(engine, call)
    assert SENSIBLE[call](got), got
    assert got.keys() == expected.keys()
    for name, array in got.items():
        if array.dtype.kind == "f":
            assert relative_error(array, expected[name]) < TOLERANCE, name
        else:
            np.testing.assert_array_equal(array, expected[name], strict=True)
