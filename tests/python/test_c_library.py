"""librabbet_c as other languages meet it. tests/c_api tests each function."""

import ctypes
import os
import re
import subprocess
import weakref
from pathlib import Path

import numpy as np
import onnx
import pytest

import rabbet as rb
from onnx_models import reference

EXAMPLES = Path(__file__).parents[2] / "examples"
MODEL = EXAMPLES / "classifier/model.onnx"
LIBRARY = Path(rb.c_library_dir(), "librabbet_c.so")
COMPILING = [f"-I{rb.c_include_dir()}"]
LINKING = [f"-L{rb.c_library_dir()}", f"-Wl,-rpath,{rb.c_library_dir()}"]


def build_c(program):
    strict = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Wstrict-prototypes", "-Werror"]
    source = EXAMPLES / "c/classify.c"
    subprocess.run(["gcc", *strict, *COMPILING, source, *LINKING, "-lrabbet_c", "-o", program], check=True)


def build_go(program):
    flags = {"CGO_CFLAGS": " ".join(COMPILING), "CGO_LDFLAGS": " ".join(LINKING)}
    subprocess.run(["go", "build", "-o", program, EXAMPLES / "go/classify.go"], env=os.environ | flags, check=True)


@pytest.mark.parametrize("build", [build_c, build_go])
def test_the_example_gives_onnxruntimes_score_and_reports_an_error(build, tmp_path):
    y, x = np.mgrid[-28:28, -28:28]
    ring = np.where((x * x + y * y > 100) & (x * x + y * y < 324), 2, -1).astype(np.float32)
    (scores,) = reference(onnx.load(MODEL), np.tile(ring, (1, 3, 1, 1)))

    build(program := tmp_path / "classify")
    options = {"env": os.environ | {"RABBET_CACHE_DIR": str(tmp_path)}, "capture_output": True, "text": True}
    printed = subprocess.run([program, MODEL], check=True, **options).stdout
    score = re.fullmatch(r"ring, with a score of (.+), on (cpu|cuda:0)\n", printed)[1]
    assert float(score) == pytest.approx(scores.max(), abs=1e-3)
    refused = subprocess.run([program, "absent.onnx"], **options)
    assert refused.returncode == 1 and "rabbet_model_load: absent.onnx" in refused.stderr


def test_the_library_exports_just_what_the_header_declares():
    declared = re.findall(r"\b(rabbet_\w+)\(", Path(rb.c_include_dir(), "rabbet/c_api.h").read_text())
    exported = subprocess.check_output(["nm", "-D", "--defined-only", "-j", LIBRARY], text=True)
    assert set(exported.split()) == set(declared)


def call(library, name, result, *arguments):
    function = library[name]
    function.restype = result
    return function(*arguments)


def test_an_array_goes_from_numpy_to_c_and_back_by_dlpack():
    library, python, pointer = ctypes.CDLL(LIBRARY), ctypes.pythonapi, ctypes.c_void_p
    name, used = b"dltensor_versioned", b"used_dltensor_versioned"
    array = np.arange(12, dtype=np.int16).reshape(3, 4).copy()
    alive, address = weakref.ref(array), array[1:].ctypes.data
    capsule = ctypes.py_object(array[1:, ::2].__dlpack__(max_version=(1, 0)))
    lent, tensor, back = pointer(call(python, "PyCapsule_GetPointer", pointer, capsule, name)), pointer(), pointer()
    assert call(library, "rabbet_tensor_from_dlpack", pointer, lent, None, ctypes.byref(tensor)) is None
    call(python, "PyCapsule_SetName", ctypes.c_int, capsule, used)
    assert call(library, "rabbet_tensor_to_dlpack", pointer, tensor, None, ctypes.byref(back)) is None
    call(library, "rabbet_tensor_free", None, tensor)
    del array, capsule

    class Lender:
        def __dlpack__(self, **_):
            return call(python, "PyCapsule_New", ctypes.py_object, back, name, None)

    result = np.from_dlpack(Lender())
    assert (result.tolist(), result.dtype, result.ctypes.data) == ([[4, 6], [8, 10]], np.int16, address)
    assert alive() is not None
    del result
    assert alive() is None
