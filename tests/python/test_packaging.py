"""Installs the package as users do, each time into a new environment outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

ROOT = Path(__file__).parents[2]
MODEL = ROOT / "examples/classifier/model.onnx"
BASE_LIBRARIES = ("ld-linux", "libc.", "libm.", "libdl.", "libpthread.", "librt.", "libstdc++.", "libgcc_s.", "libz.")
SHARING_CCACHE = {"CXX": os.environ.get("CXX", "c++")}
SCRIPT = """
import sys, numpy, rabbet
assert rabbet.__file__.startswith(sys.prefix), rabbet.__file__
numpy.save("y.npy", rabbet.load(sys.argv[1], device="cpu", tune="off")(numpy.load("x.npy")))
"""


def output_of(*command, **options):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | options.pop("env", {})
    done = subprocess.run(command, capture_output=True, text=True, env=environment, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="module")
def built():
    output_of(ROOT / "dev", "wheel")
    return {suffix: max((ROOT / "dist").glob(f"*.{suffix}"), key=os.path.getmtime) for suffix in ("whl", "tar.gz")}


@pytest.mark.slow
@pytest.mark.parametrize("source", ["whl", "tar.gz", "git"])
def test_pip_installs_a_package_and_a_command_that_run_a_model(source, built, tmp_path):
    environment = tmp_path / "new environment"
    output_of(sys.executable, "-m", "venv", environment)
    output_of(environment / "bin/pip", "install", built.get(source, f"git+{ROOT.as_uri()}"), env=SHARING_CCACHE)

    x = np.random.default_rng(1).random((2, 3, 56, 56), np.float32)
    np.save(tmp_path / "x.npy", x)
    session = onnxruntime.InferenceSession(MODEL)
    (expected,) = session.run(None, {session.get_inputs()[0].name: x})
    output_of(environment / "bin/python", "-c", SCRIPT, MODEL, cwd=tmp_path)
    output_of(environment / "bin/rabbet", "run", MODEL, "x.npy", "--out", ".", "--device", "cpu", cwd=tmp_path)
    for name in ("y.npy", "output_0.npy"):
        np.testing.assert_allclose(np.load(tmp_path / name), expected, rtol=1e-4, atol=1e-4)

    if source == "whl":
        assert built[source].stat().st_size < 30e6
        (package,) = environment.glob("lib/*/site-packages/rabbet")
        needed = output_of("ldd", package / "bin/rabbet", *package.glob("_core*.so")).splitlines()
        foreign = [line.split()[0] for line in needed if "=>" in line and str(environment) not in line]
        assert foreign and [name for name in foreign if not name.startswith(BASE_LIBRARIES)] == []


def test_nvidias_wheels_go_before_the_systems_libraries(tmp_path):
    simulator = ROOT / "build/simulator"
    if not simulator.exists():
        pytest.skip("this build has no CUDA back end")
    # The simulator's driver stands for a library that only a wheel has.
    (tmp_path / "nvidia/cu13").mkdir(parents=True)
    (tmp_path / "nvidia/cu13/lib").symlink_to(simulator)
    script = "import rabbet; rabbet.Device('cuda'); print(open('/proc/self/maps').read())"
    paths = os.pathsep.join(map(str, (ROOT / "build/python", tmp_path)))
    mapped = output_of(sys.executable, "-c", script, env={"PYTHONPATH": paths})
    assert {line.split()[-1] for line in mapped.splitlines() if "libcuda.so" in line} == {
        f"{simulator.resolve()}/libcuda.so.1"
    }
