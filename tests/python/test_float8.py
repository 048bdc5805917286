"""The 8-bit floats at each border and in the ordinary operations, against ml_dtypes."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import finfo, float8_e4m3fn, float8_e5m2

import rabbet as rb
from onnx_models import identity, random, write_case
from quantized_models import DEVICE, assert_same, load

NAMES = {float8_e4m3fn: "f8e4m3", float8_e5m2: "f8e5m2"}
SIMULATOR = Path(__file__).parents[2] / "build" / "simulator"


@pytest.fixture(params=NAMES, ids=NAMES.values())
def dtype(request):
    return request.param


def every(dtype):
    return np.arange(256, dtype=np.uint8).view(dtype)


def placed(array):
    return rb.tensor(array, device=DEVICE)


def fetched(tensor):
    return np.asarray(tensor.to("cpu"))


def rounded(values, dtype):
    """ml_dtypes turns what E4M3 cannot hold into NaN, where Rabbet saturates."""
    with np.errstate(all="ignore"):
        return (np.clip(values, -448, 448) if dtype == float8_e4m3fn else values).astype(dtype)


@pytest.mark.parametrize("wide", [np.float16, np.float32, np.float64])
def test_every_code_is_read(dtype, wide):
    assert_same(fetched(rb.cast(placed(every(dtype)), wide)), every(dtype).astype(np.float32).astype(wide))


def test_rounding_at_every_tie(dtype):
    values = np.unique(every(dtype)[np.isfinite(every(dtype))].astype(np.float32))
    values = np.concatenate([[2 * values[0] - values[1]], values, [2 * values[-1] - values[-2]]])
    ties = (values[:-1] + values[1:]) / 2
    special = np.array([-0.0, 1e-45, -1e-30, 3e38, -np.inf, np.inf, np.nan], np.float32)
    x = np.concatenate([values, ties, np.nextafter(ties, -np.inf), np.nextafter(ties, np.inf), special])
    for part in (x, x[::3], x[1:]):
        assert_same(fetched(rb.cast(placed(part), dtype)), rounded(part, dtype))
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)[:: 1 if DEVICE == "cpu" else 7]
    assert_same(fetched(rb.cast(placed(halves), dtype)), rounded(halves.astype(np.float32), dtype))


def test_python_takes_and_gives_them(dtype):
    array = every(dtype).reshape(16, 16)[:, ::2]
    tensor = placed(array)
    assert (tensor.dtype.name, np.dtype(tensor.dtype), tensor.dtype == dtype) == (NAMES[dtype], dtype, True)
    assert rb.zeros(1, f"torch.{dtype.__name__}").dtype is tensor.dtype
    for copy in (tensor, rb.from_dlpack(tensor), pickle.loads(pickle.dumps(tensor)), rb.clone(array)):
        assert_same(fetched(copy), array)
    np.testing.assert_array_equal(tensor.tolist(), array.astype(float))
    small = rb.tensor([1.5, -0.25, 5.9], dtype)
    assert (str(small), small[0].item()) == (f"{NAMES[dtype]}[3] on cpu: [  1.5, -0.25,     6]", 1.5)


def test_safetensors_holds_them_and_npy_does_not(dtype, tmp_path):
    rb.save_safetensors(tmp_path / "file", {"w": placed(every(dtype))})
    contents = (tmp_path / "file").read_bytes()
    header = json.loads(contents[8:-256])
    assert (header["w"]["dtype"], contents[-256:]) == (f"F8_{NAMES[dtype][2:].upper()}", every(dtype).tobytes())
    assert_same(np.asarray(rb.load_safetensors(tmp_path / "file")["w"]), every(dtype))
    with pytest.raises(rb.Error, match=f".npy has no {NAMES[dtype]}"):
        rb.save_npy(tmp_path / "file.npy", placed(every(dtype)))


def test_a_model_converts_only_what_fits(dtype, rabbet, save, outputs_of):
    proto, fitting, large = identity([2], dtype), np.array([1.01, -448]), np.array([1, 1e5])
    assert load(proto)(fitting).tolist() == [1, -448]
    assert_same(outputs_of(save("model.onnx", proto), save("x.npy", fitting))[0], np.float32([1, -448]))
    with pytest.raises(rb.Error, match="cannot hold these f64 values"):
        load(proto)(large)
    assert "do not fit" in rabbet.refuses("run", save("model.onnx", proto), save("x.npy", large))


def test_check_allows_a_neighbour_and_no_more(dtype, rabbet, tmp_path):
    x = np.array([1, -3, 0.5], dtype)
    outputs = [(x.view(np.uint8) + np.uint8(steps)).view(dtype) for steps in range(3)]
    folders = [write_case(tmp_path / str(i), identity([3], dtype), [x], [y]) for i, y in enumerate(outputs)]
    assert [line[:4] for line in rabbet.verdicts(folders).values()] == ["PASS", "PASS", "FAIL"]


OPERATIONS = {
    "transpose": lambda x: rb.contiguous(rb.transpose(x)),
    "slice": lambda x: rb.clone(x[1:, ::-3]),
    "concat": lambda x: rb.concat([x, x[:2]]),
    "pad": lambda x: rb.pad(x, [1, 0], [0, 2], value=1.5),
    "take": lambda x: rb.take(x, rb.tensor([3, 0, 3], device=x.device), 1),
    "scatter": lambda x: rb.scatter(x, rb.tensor([[3], [0]], device=x.device), x[:2], 0, mode="add"),
    "add": lambda x: x + x[0],
    "scale": lambda x: x * 300,
    "divide": lambda x: x / x[:1],
    "exp": rb.exp,
    "gelu": rb.gelu,
    "where": lambda x: rb.where(x > 0.5, x, -x),
    "compare": lambda x: x <= x[1],
    "to integers": lambda x: rb.cast(x, "i32"),
    "sum": lambda x: rb.sum(x, 1),
    "mean": lambda x: rb.mean(x, 0),
    "max": lambda x: rb.max(-rb.abs(x)),
    "argmin": lambda x: rb.argmin(x, 1),
    "cumsum": lambda x: rb.cumsum(x, 1),
    "sort": lambda x: rb.sort(x, 1),
    "softmax": rb.softmax,
    "layer_norm": rb.layer_norm,
    "matmul": lambda x: x @ rb.transpose(x),
    "conv": lambda x: rb.conv(rb.reshape(x, [1, 2, 8, 8]), rb.reshape(x[:2], [4, 2, 2, 2])),
    "max_pool": lambda x: rb.max_pool(rb.reshape(x, [1, 2, 8, 8]), 3, padding=1),
    "average_pool": lambda x: rb.average_pool(rb.reshape(x, [1, 2, 8, 8]), 2),
    "resize": lambda x: rb.resize(rb.reshape(x, [1, 2, 8, 8]), [16, 16], mode="linear"),
}


@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_an_operation_is_that_of_f32_rounded_once(dtype, operation):
    x = random(8, 16).astype(dtype)
    expected = np.asarray(operation(rb.tensor(x.astype(np.float32))))
    assert_same(fetched(operation(placed(x))), rounded(expected, dtype) if expected.dtype == np.float32 else expected)


@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_products_between_casts_survive_tuning(dtype, precision):
    x, w = (random(32, 64) * 2).round(), (random(64, 32) * 2).round()
    function = rb.compile(lambda a, b: rb.relu(rb.cast(a, dtype) @ b), device=DEVICE, precision=precision)
    expected = rounded(np.maximum(x.astype(dtype).astype(np.float32) @ w, 0), dtype)
    assert_same(fetched(function(x, w.astype(dtype))), expected)


def test_random_numbers_stay_below_one(dtype):
    values = fetched(rb.uniform([4000], dtype=dtype, seed=1, device=DEVICE)).astype(float)
    count = 2 << finfo(dtype).nmant
    assert np.unique(values).tolist() == [i / count for i in range(count)]


def test_svd_refuses_them(dtype):
    with pytest.raises(rb.Error, match=f"svd: .*{NAMES[dtype]}"):
        rb.svd(placed(np.eye(2, dtype=dtype)))


@pytest.mark.skipif(DEVICE != "cpu" or not (SIMULATOR / "libnvrtc.so.13").exists(), reason="needs the simulator")
def test_in_the_simulator(tmp_path):
    settings = {"LD_LIBRARY_PATH": str(SIMULATOR), "RABBET_TEST_DEVICE": "cuda", "RABBET_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "pytest", "-qx", __file__, "-k", "every_code or rounding or matmul"]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:]
