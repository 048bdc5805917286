"""The package in fresh processes: beside other libraries, at the interpreter's end, in its manual and its stubs."""

import importlib.util
import os
import re
from pathlib import Path

import numpy as np
import pytest

import rabbet as rb
from onnx_models import random, reference, residual_classifier

DEVICE = os.environ.get("RABBET_TEST_DEVICE", "cpu")
needs_torch = pytest.mark.skipif(importlib.util.find_spec("torch") is None, reason="needs torch")


def test_the_interpreter_ends_quietly(python):
    printed = python(f"""
import threading, time, numpy, rabbet
x = numpy.ones((64, 64), "f")
def spin():
    while True:
        rabbet.matmul(x, x)
threading.Thread(target=spin, daemon=True).start()
cycle = rabbet.compile(lambda a: a + len([cycle]), tune="off")
kept = rabbet.from_dlpack(x), numpy.from_dlpack(cycle(x)), cycle(x).__dlpack__()
group, worker = rabbet.DeviceGroup([{DEVICE!r}]), rabbet.Worker({DEVICE!r})
late = rabbet.compile(lambda a: time.sleep(0.2) or -a, tune="off")
group.submit(late, x)
worker.submit(lambda device: print(late(x)[0, 0].item()))
""")
    assert printed == "-1.0\n"


@pytest.mark.parametrize("first", ["", pytest.param("import torch", marks=[pytest.mark.slow, needs_torch])])
def test_a_forked_child_computes_after_its_parent_did(monkeypatch, request, first):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    printed = request.getfixturevalue("python")(f"""
{first}
import multiprocessing, numpy, rabbet
def product(value):
    return rabbet.matmul(rabbet.full((512, 512), value), rabbet.ones((512, 512)))[0, :2]
product(1)
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.apply_async(product, [2]).get(60).tolist(), product(3).tolist())
""")
    assert printed == "[1024.0, 1024.0] [1536.0, 1536.0]\n"


def examples(with_torch):
    page = (Path(__file__).parents[2] / "docs" / "python.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert len(blocks) >= 4
    return "\n".join(block for block in blocks if with_torch or "import torch" not in block)


@pytest.mark.parametrize("with_torch", [False, pytest.param(True, marks=[pytest.mark.slow, needs_torch])])
def test_the_manuals_examples_run(python, with_torch):
    python(examples(with_torch))


def test_the_stub_matches_the_module(python):
    """To renew it: python -m nanobind.stubgen -m rabbet._core -o python/rabbet/_core.pyi"""
    pytest.importorskip("nanobind")
    generated = python("""
import rabbet, nanobind.stubgen
stubs = nanobind.stubgen.StubGen(rabbet._core)
stubs.put(rabbet._core)
print(stubs.get(), end="")
""")
    assert generated == Path(rb.__file__).with_name("_core.pyi").read_text()


USES = {
    "rabbet": f"import rabbet; np.save('y.npy', rabbet.load('model.onnx', device={DEVICE!r})(x))",
    "torch": f"""import torch
ones = torch.ones(8, 3, 16, 16, device={DEVICE!r})
assert torch.nn.functional.conv2d(ones, ones).mean() == 3 * 16 * 16""",
    "onnx": "import onnx; onnx.checker.check_model('model.onnx', full_check=True)",
    "onnxruntime": """import onnxruntime
onnxruntime.set_default_logger_severity(3)
assert onnxruntime.InferenceSession('model.onnx', providers=['CPUExecutionProvider']).run(None, {'x': x})[0].any()""",
}


@pytest.mark.slow
@pytest.mark.parametrize("other", [pytest.param("torch", marks=needs_torch), "onnx", "onnxruntime"])
@pytest.mark.parametrize("rabbet_first", [True, False])
def test_it_works_before_and_after(python, save, tmp_path, other, rabbet_first):
    x = random(2, 3, 16, 16)
    save("x.npy", x)
    order = ["rabbet", other] if rabbet_first else [other, "rabbet"]
    python("\n".join(["import numpy as np; x = np.load('x.npy')", *[USES[name] for name in order * 2]]))
    np.testing.assert_allclose(
        np.load(tmp_path / "y.npy"), reference(residual_classifier(), x)[0], rtol=1e-4, atol=1e-4
    )


@pytest.mark.slow
@needs_torch
def test_torchs_cpu_tensors_cross_with_no_copy(python):
    python("""
import torch, rabbet
for dtype in torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, torch.bool:
    x = torch.arange(12).reshape(3, 4).to(dtype).T[1:]
    taken = rabbet.from_dlpack(x)
    back = torch.from_dlpack(taken)
    assert (taken.tolist(), taken.dtype) == (x.tolist(), rabbet.zeros(1, dtype).dtype)
    assert (back.data_ptr(), back.stride(), back.dtype) == (x.data_ptr(), x.stride(), dtype)
    assert torch.equal(torch.from_dlpack(taken[::-1]).float(), x.float().flip(0))
assert rabbet.negative(torch.ones(2, requires_grad=True)).tolist() == [-1, -1]
assert rabbet.negative(torch.empty(0, 3)).shape == (0, 3)
""")
