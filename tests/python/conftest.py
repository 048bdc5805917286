import os
import pty
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnx_models import residual_classifier

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # or onnxruntime reports to its maker


class Program:
    """Runs the command, on the device under test unless the arguments name another."""

    def __init__(self, cache):
        self.path = Path(os.environ.get("RABBET", Path(__file__).parents[2] / "build" / "rabbet")).resolve()
        self.device = os.environ.get("RABBET_TEST_DEVICE", "cpu")
        self.environment = {"RABBET_CACHE_DIR": str(cache)} | os.environ

    def line(self, *arguments):
        words = [str(argument) for argument in arguments]
        if words and words[0] in ("run", "bench", "explain", "profile", "check", "generate"):
            for flag, value in (("--device", self.device), ("--tune", "off")):
                if flag not in words:
                    words[1:1] = [flag, value]
        return [self.path, *words]

    def __call__(self, *arguments, env=None, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "timeout": 600} | options
        return subprocess.run(self.line(*arguments), env=self.environment | (env or {}), encoding="utf-8", **options)

    def succeeds(self, *arguments, **options):
        """Its standard output."""
        done = self(*arguments, **options)
        complaints = re.sub(r"rabbet: warning: the measurements disagree.*\n", "", done.stderr)  # on a busy machine
        assert (done.returncode, complaints) == (0, ""), done.stdout
        return done.stdout

    def refuses(self, *arguments, status=1, **options):
        """Its message, which must be one line and all that it prints."""
        done = self(*arguments, **options)
        assert (done.returncode, done.stdout) == (status, ""), done.stderr
        assert done.stderr.startswith("rabbet: ") and done.stderr.count("\n") == 1, done.stderr
        return done.stderr

    def on_a_terminal(self, *arguments, **options):
        """Its standard output, and the bytes that it shows on a terminal as its standard error."""
        ours, theirs = pty.openpty()
        with os.fdopen(ours, "rb", buffering=0) as screen, os.fdopen(theirs, "wb", buffering=0) as terminal:
            done = self(*arguments, stderr=terminal, **options)
            terminal.write(b"end")
            shown = b""
            while not shown.endswith(b"end"):
                shown += screen.read(4096)
        return done.stdout, shown.removesuffix(b"end")

    def verdicts(self, folders):
        """From the name of each folder to the line that one `rabbet check` prints about it."""
        done = self("check", *folders)
        assert done.returncode in (0, 1), done.stdout[-500:] + done.stderr
        return {folder.name: line for folder, line in zip(folders, done.stdout.splitlines()[:-1], strict=True)}


@pytest.fixture(scope="session")
def rabbet(tmp_path_factory):
    return Program(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def save(tmp_path):
    """Writes a model, an array, a picture, text or bytes to a scratch file, and gives its path."""

    def write(name, contents, **options):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(contents, onnx.ModelProto):
            contents = contents.SerializeToString()
        if isinstance(contents, str):
            contents = contents.encode()
        if isinstance(contents, bytes):
            path.write_bytes(contents)
        elif isinstance(contents, np.ndarray):
            with path.open("wb") as file:
                np.lib.format.write_array(file, contents, **options)
        else:
            contents.save(path, **options)
        return path

    return write


@pytest.fixture
def outputs_of(rabbet, tmp_path):
    """The arrays that `rabbet run --out` writes."""

    def run(*arguments, **options):
        folder = tmp_path / "outputs"
        count = len(rabbet.succeeds("run", *arguments, "--out", folder, **options).splitlines())
        return [np.load(folder / f"output_{index}.npy") for index in range(count)]

    return run


@pytest.fixture
def python(tmp_path, save):
    """Runs a script, which must end quietly, in a folder that holds model.onnx. Keywords go to its environment."""
    save("model.onnx", residual_classifier())
    paths = [Path(find_spec("rabbet").origin).parents[1], Path(__file__).parent, os.environ.get("PYTHONPATH")]
    usual = {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))), "RABBET_CACHE_DIR": str(tmp_path / "cache")}

    def run(script, **settings):
        environment = os.environ | usual | {name: str(value) for name, value in settings.items()}
        command = [sys.executable, "-c", script]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=3000)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    return run
