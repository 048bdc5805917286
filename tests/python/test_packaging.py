"""Installs the package as users do, each time into a new environment outside the checkout."""

import os
import subprocess
import sys
import sysconfig
import zipfile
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
PLUGIN = """
import sys, numpy, onnxruntime
onnxruntime.register_execution_provider_library("rabbet", sys.argv[1])
options = onnxruntime.SessionOptions()
options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
options.add_provider_for_devices([d for d in onnxruntime.get_ep_devices() if d.ep_vendor == "Rabbet"], {})
session = onnxruntime.InferenceSession(sys.argv[2], options)
numpy.save("z.npy", session.run(None, {session.get_inputs()[0].name: numpy.load("x.npy")})[0])
"""
BESIDE_ANOTHER = """
import {}, {}, pytest
with pytest.raises(rabbet.Error, match="absent.onnx"):
    rabbet.load("absent.onnx")
model = rabbet.load({model!r}, device="cpu", tune="off")
import numpy
assert numpy.isfinite(model(numpy.ones((1, 3, 56, 56), "f"))).all()
"""


def output_of(*command, **options):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | options.pop("env", {})
    done = subprocess.run(command, capture_output=True, text=True, env=environment, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="module")
def built():
    output_of(ROOT / "dev", "wheel", sysconfig.get_python_version())
    return {suffix: max((ROOT / "dist").glob(f"*.{suffix}"), key=os.path.getmtime) for suffix in ("whl", "tar.gz")}


@pytest.fixture(scope="module")
def unpacked(built, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    with zipfile.ZipFile(built["whl"]) as wheel:
        wheel.extractall(folder)
    return folder


@pytest.mark.slow
def test_the_wheels_command_runs_on_glibc_2_28(built, unpacked):
    assert built["whl"].name.endswith("-manylinux_2_28_x86_64.whl")
    old = ROOT / "build-wheel/tools/x86_64-conda-linux-gnu/sysroot/lib64"
    # The sysroot has no libstdc++, libgcc or zlib. auditwheel checks which versions of those are asked for.
    loader = (old / "ld-linux-x86-64.so.2", "--library-path", f"{old}:{ROOT}/build-wheel/tools/lib")
    image = min(MODEL.parent.glob("images/*"))
    assert output_of(*loader, unpacked / "rabbet/bin/rabbet", "run", MODEL, image, "--device", "cpu", "--tune", "off")


@pytest.mark.slow
def test_the_wheel_keeps_its_symbols_to_itself_and_names_its_libraries_licences(unpacked):
    exported = output_of("nm", "-D", "--defined-only", "-j", *unpacked.glob("rabbet/_core*.so"))
    assert exported.split() == ["PyInit__core"]
    carried = {file.name.partition("-")[0] for file in (unpacked / "rabbet.libs").iterdir()}
    assert carried == {"libdnnl", "libgomp", "libjpeg", "libpng16"}
    (notices,) = unpacked.glob("*.dist-info/licenses/NOTICES")
    for name in ("oneDNN", "libgomp", "libstdc++", "libjpeg-turbo", "libpng"):
        assert name in notices.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("other", ["onnxruntime", "torch"])
@pytest.mark.parametrize("order", [1, -1])
def test_the_wheel_runs_and_throws_beside(other, order, unpacked):
    pytest.importorskip(other)
    script = BESIDE_ANOTHER.format(*["rabbet", other][::order], model=str(MODEL))
    output_of(sys.executable, "-c", script, env={"PYTHONPATH": str(unpacked)})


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

    (package,) = environment.glob("lib/*/site-packages/rabbet")
    assert (package / "include/rabbet/c_api.h").is_file()
    output_of(sys.executable, "-c", PLUGIN, package / "lib/librabbet_onnxruntime.so", MODEL, cwd=tmp_path)
    np.testing.assert_allclose(np.load(tmp_path / "z.npy"), expected, rtol=1e-4, atol=1e-4)

    if source == "whl":
        assert built[source].stat().st_size < 30e6
        needed = output_of("ldd", package / "bin/rabbet", *package.rglob("*.so")).splitlines()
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
