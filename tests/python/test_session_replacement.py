"""`rabbet.replace_onnxruntime`, in fresh processes with and without the real package."""

from pathlib import Path

import numpy as np
import pytest

from onnx_models import TOLERANCES, random, reference, relative_error, residual_classifier

# Leaves NumPy as the only installed package.
UNINSTALL = """
import importlib.metadata, importlib.util, os, sys, numpy
sys.path[:] = [entry for entry in sys.path if not os.path.exists(os.path.join(entry, "onnxruntime"))]
assert importlib.util.find_spec("onnxruntime") is None
assert not list(importlib.metadata.distributions(name="onnxruntime"))
"""

LIBRARY = """
import importlib.metadata, importlib.util
import numpy as np
import onnxruntime as ort
import onnxruntime.capi.onnxruntime_inference_collection
from onnxruntime.capi import _pybind_state
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

assert importlib.util.find_spec("onnxruntime") is not None
assert ort.__version__ == importlib.metadata.version("onnxruntime") == importlib.metadata.version("onnxruntime_gpu")
assert "onnxruntime" in importlib.metadata.packages_distributions()["onnxruntime"]
assert _pybind_state.get_available_providers() == ort.get_available_providers()
ort.disable_telemetry_events()
session = ort.InferenceSession("model.onnx", ort.SessionOptions())
assert isinstance(session, rabbet.InferenceSession)
assert isinstance(session, onnxruntime.capi.onnxruntime_inference_collection.InferenceSession)
np.save("y.npy", session.run(None, {"x": np.load("x.npy")})[0])
for outputs, shape in (["nothing"], (1, 3, 16, 16)), (None, (1, 2)):
    try:
        session.run(outputs, {"x": np.zeros(shape, np.float32)})
    except InvalidArgument:
        print("refused")
assert "onnxruntime_pybind11_state" not in open("/proc/self/maps").read()
"""


@pytest.mark.parametrize(("start", "precision"), [("", "f32"), (UNINSTALL, "f16")], ids=["installed", "absent"])
def test_a_library_gets_rabbet_with_the_given_options(python, save, tmp_path, start, precision):
    x = random(2, 3, 16, 16)
    save("x.npy", x)
    calls = f"import rabbet; rabbet.replace_onnxruntime(); rabbet.replace_onnxruntime({precision=!r}, tune='off')"
    assert python(f"{start}\n{calls}\n{LIBRARY}") == "refused\n" * 2
    error = relative_error(np.load(tmp_path / "y.npy"), reference(residual_classifier(), x)[0])
    assert (precision == "f32" or error > 1e-5) and error < TOLERANCES[precision]


def test_optimums_helper_is_there_without_the_package(python):
    script = """
import rabbet; rabbet.replace_onnxruntime()
from onnxruntime.transformers.io_binding_helper import TypeHelper
print(*(numpy.dtype(TypeHelper.ort_type_to_numpy_type(f"tensor({name})")) for name in ("float", "int64", "bool")))
try:
    import onnxruntime.quantization
except ModuleNotFoundError as error:
    print(error.name)
"""
    assert python(UNINSTALL + script) == "float32 int64 bool\nonnxruntime.quantization\n"


def test_an_installed_package_keeps_serving_its_tools(python):
    script = (
        "import rabbet; rabbet.replace_onnxruntime(); import onnxruntime.quantization as tools; print(tools.__file__)"
    )
    assert Path(python(script)).parts[-3:-1] == ("onnxruntime", "quantization")


def test_it_is_too_late_after_the_real_import(python):
    script = """
import onnxruntime, rabbet, sys
try:
    rabbet.replace_onnxruntime()
except rabbet.Error as error:
    print(error)
assert sys.modules["onnxruntime"] is onnxruntime
"""
    assert "imported already" in python(script)
