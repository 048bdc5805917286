"""Drivers, cards and libraries as users' machines have them, played by the simulator and by stand-ins."""

import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SIMULATOR = ROOT / "build" / "simulator"
pytestmark = pytest.mark.skipif(not (SIMULATOR / "libnvrtc.so.13").exists(), reason="needs the simulator of CUDA 13")

START = """
import sys, warnings
sys.path.insert(0, "site")
import rabbet
def auto():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        device = rabbet.Device("auto")
    print(device, rabbet.relu(rabbet.tensor([-1, 2], "f32", device)).tolist(), *[str(w.message) for w in caught])
def backend(name):
    print(next((entry.available, entry.detail) for entry in rabbet.backends() if entry.name == name))
def loaded():
    print(*sorted({line.split("/")[-1].strip() for line in open("/proc/self/maps") if "/site/" in line}))
"""


@pytest.fixture
def machine(python, tmp_path):
    """Runs a script under the simulated driver. Only the libraries in site/ and the system's are there."""
    (tmp_path / "driver").mkdir()
    shutil.copy(SIMULATOR / "libcuda.so.1", tmp_path / "driver")

    def run(script, **simulated):
        settings = {f"RABBET_SIMULATOR_{name.upper()}": value for name, value in simulated.items()}
        return python(START + script, LD_LIBRARY_PATH=tmp_path / "driver", RABBET_CUDA_ROOTS="", **settings)

    return run


@pytest.fixture
def install(tmp_path):
    """Puts a library where its wheel would: a copy of a stand-in, or one whose functions return the given numbers."""

    def put(path, copy_of=None, **functions):
        file = tmp_path / "site/nvidia" / path
        file.parent.mkdir(parents=True, exist_ok=True)
        if copy_of:
            shutil.copy(SIMULATOR / copy_of, file)
            return
        source = "".join(f"long {name}() {{ return {value}; }}" for name, value in functions.items())
        command = ["c++", "-xc", "-shared", "-fPIC", f"-Wl,-soname,{file.name}", "-o", file, "-"]
        subprocess.run(command, input=source, text=True, check=True)

    return put


@pytest.mark.parametrize("driver", [12000, 12040, 12080])
def test_a_cuda_12_driver_runs_with_the_wheels_of_cuda_12(machine, install, driver):
    install("cuda_nvrtc/lib/libnvrtc.so.12", "libnvrtc.so.13")
    install("cublas/lib/libcublasLt.so.12", cublasLtGetVersion=120804)
    install("cu13/lib/libcublasLt.so.13", cublasLtGetVersion=130100)
    timed = 'rabbet.compile(lambda x: x * x, tune="full", libraries=False)(rabbet.ones(8, "f16", "cuda"))'
    assert machine(f"auto(); backend('cublaslt'); {timed}", driver=driver) == "cuda:0 [0.0, 2.0]\n(True, '12.8.4')\n"


@pytest.mark.parametrize(
    ("simulated", "reason"),
    [
        ({"driver": 11080}, r"supports CUDA 11\.8.*Install driver 525"),
        ({"driver": 12040}, r"NVRTC .* was not found.*rabbet\[cuda12\]"),
        ({"arch": 70}, r"no longer compiles for sm_70.*rabbet\[cuda12\]"),
        ({"init": 803}, "library and its kernel module differ"),
    ],
)
def test_auto_says_why_it_passes_over_a_gpu(machine, install, rabbet, tmp_path, simulated, reason):
    install("cu13/lib/libnvrtc.so.13", "libnvrtc.so.13")
    assert re.match(rf"cpu \[0.0, 2.0\] .* is not used: .*{reason}", machine("auto()", **simulated))
    settings = {f"RABBET_SIMULATOR_{name.upper()}": str(value) for name, value in simulated.items()}
    settings |= {"LD_LIBRARY_PATH": str(tmp_path / "driver"), "RABBET_CUDA_ROOTS": ""}
    done = rabbet("explain", tmp_path / "model.onnx", "--device", "auto", env=settings)
    assert done.returncode == 0 and re.fullmatch(rf"rabbet: warning: .*{reason}.*\n", done.stderr)
    assert re.search(reason, rabbet("explain", tmp_path / "model.onnx", "--device", "cuda", env=settings).stderr)


def test_a_driver_with_no_gpu_is_no_news(machine):
    assert machine("auto()", init=100) == "cpu [0.0, 2.0]\n"


def test_a_card_newer_than_nvrtc_gets_ptx(machine):
    """The real NVRTC: the simulator could not run a cubin."""
    assert machine("auto()", arch=190, driver=19000) == "cuda:0 [0.0, 2.0]\n"


@pytest.mark.parametrize("major", [12, 13])
def test_either_kind_of_torchs_cudnn_is_used_with_its_own_libraries(machine, install, save, major):
    save("site/torch/__init__.py", "")
    save("site/torch/version.py", f"cuda: Optional[str] = '{major}.8'\n")
    install("cudnn/lib/libcudnn.so.9", cudnnGetVersion=91002, cudnnGetCudartVersion=major * 1000 + 80)
    for release, products, compiler in ((12, "cublas", "cuda_nvrtc"), (13, "cu13", "cu13")):
        install(f"{products}/lib/libcublasLt.so.{release}", cublasLtGetVersion=release * 10000)
        install(f"{compiler}/lib/libnvrtc.so.{release}", "libnvrtc.so.13")
    status, files = machine("backend('cudnn'); loaded()").splitlines()
    assert status == f"(True, '9.10.2 for CUDA {major}')"
    assert files == f"libcublasLt.so.{major} libcudnn.so.9 libnvrtc.so.{major}"


def test_nvrtc_finds_its_builtins_when_another_library_loaded_it(machine, install):
    functions = dict.fromkeys(["nvrtcVersion", "nvrtcGetNumSupportedArchs", "nvrtcGetSupportedArchs"], 0)
    install("cu13/lib/libnvrtc.so.13", **functions)
    install("cu13/lib/libnvrtc-builtins.so.13.0", nothing=0)
    script = "import ctypes; ctypes.CDLL('site/nvidia/cu13/lib/libnvrtc.so.13'); rabbet.backends(); loaded()"
    assert "libnvrtc-builtins.so.13.0" in machine(script)


def test_a_convolution_without_a_usable_cudnn_says_so(machine, install):
    install("cuda_nvrtc/lib/libnvrtc.so.12", "libnvrtc.so.13")
    install("cudnn/lib/libcudnn.so.9", cudnnGetVersion=91900, cudnnGetCudartVersion=13000)
    printed = machine(
        """
x, w = rabbet.ones((1, 20, 3, 3), device="cuda"), rabbet.ones((20, 20, 3, 3), device="cuda")
with warnings.catch_warnings(record=True) as caught:
    print(rabbet.compile(lambda x: rabbet.conv(x, w))(x)[0, 0].item(), caught[0].message, caught[0].filename)
""",
        driver=12080,
    )
    assert re.match(r"180.0 conv runs on a slow fallback .* built for CUDA 13.*nvidia-cudnn-cu12.* <string>", printed)


def test_no_extra_can_overwrite_torchs_cudnn():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert "cudnn" not in str([project["dependencies"], project["optional-dependencies"]])


@pytest.mark.parametrize(
    ("options", "precision", "expected"),
    [({}, None, False), ({"use_tf32": 0}, None, False), ({"use_tf32": "1"}, None, True), ({}, "tf32", True)],
)
def test_the_stand_in_honours_use_tf32(machine, install, options, precision, expected):
    install("cu13/lib/libnvrtc.so.13", "libnvrtc.so.13")
    printed = machine(f"""
providers = [("CUDAExecutionProvider", {options})]
model = rabbet.InferenceSession("model.onnx", providers=providers, precision={precision!r})._model
print(any(step.work.tf32 for step in model.predict(rabbet.TensorSpec((1, 3, 16, 16)), target="sm_90").steps))
""")
    assert printed == f"{expected}\n"
