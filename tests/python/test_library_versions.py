"""The source compiles against other versions of its libraries than the system's."""

import json
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("micromamba"), reason="`./dev test --full` brings micromamba")
@pytest.mark.parametrize(("package", "folder"), [("libcudnn-dev=9.10", "cuda/cudnn"), ("eigen=5.0", "cpu/eigen")])
def test_a_provider_compiles_with(package, folder, tmp_path):
    prefix, build = tmp_path / "prefix", tmp_path / "build"
    run("micromamba", "create", "-qy", "-p", prefix, "--override-channels", "-c", "conda-forge", "--no-deps", package)
    run("cmake", "-GNinja", "-S", ROOT, "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}", "-DRABBET_TESTS=OFF")
    entries = json.loads((build / "compile_commands.json").read_text())
    commands = [entry["command"] for entry in entries if f"src/backends/{folder}/" in entry["file"]]
    if not commands:
        pytest.skip("this machine has no CUDA headers")
    for command in commands:
        assert str(prefix) in command
        compiler, *flags = shlex.split(command)
        # First, since a toolkit's folder may hold another cuDNN.
        run(compiler, "-isystem", prefix / "include", *flags, "-fsyntax-only", "-Werror", cwd=build)
