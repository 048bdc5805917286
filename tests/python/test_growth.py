"""Memory stays flat as shapes and numbers change: within twice the largest call's need, plus 200 MB.

RABBET_TEST_GROWTH multiplies the number of calls. Run with -s to see the figures.
"""

import os

import numpy as np
import pytest

from onnx_models import model, node, port, random

DEVICE = os.environ.get("RABBET_TEST_DEVICE", "cpu")
SCALE = int(os.environ.get("RABBET_TEST_GROWTH", "1"))


@pytest.fixture
def check_flat(python):
    def check(setup, values, largest, device=DEVICE):
        """`setup` defines call(value). The need is that of an untuned call, without the autotuner's scratch memory."""

        def megabytes(some, tune):
            printed = python(f"""
import numpy as np, rabbet
from process_memory import resident
device = rabbet.Device({device!r})
held = resident if device.kind == "cpu" else lambda: device.memory().reserved / 1e6
before = most = held()
tune = {tune!r}
{setup}
for value in {some}:
    call(value)
    most = max(most, held())
print(most - before)
""")
            return float(printed)

        need, held = megabytes([largest], "off"), megabytes(values, "quick")
        print(f"one call needs {need:.0f} MB, and all hold {held:.0f} MB")
        assert held <= 2 * need + 200

    return check


def test_rising_batches(check_flat, save):
    nodes = [node("Conv", "x up", "a"), node("Relu", "a", "b"), node("Conv", "b mix", "c"), node("Add", "c b", "d")]
    nodes += [node("Conv", "d mix", "e"), node("MaxPool", "e", "f", kernel_shape=[2, 2]), node("Conv", "f down")]
    weights = {"up": random(8, 3, 1, 1), "mix": random(8, 8, 1, 1), "down": random(3, 8, 1, 1)}
    save("net.onnx", model(nodes, [port("x", ["n", 3, 96, 96])], weights=weights))
    setup = """
net = rabbet.load("net.onnx", device=device, tune=tune)
def call(rows):
    for _ in range(1 if device.kind == "cpu" else 2):  # the second records a graph
        net(rabbet.ones((rows, 3, 96, 96), device=device))
"""
    check_flat(setup, f"range(1, {160 * SCALE + 1})", 160 * SCALE)


@pytest.mark.parametrize("kind", ["float", "int", "np.float32"])
def test_a_number_that_changes(check_flat, kind):
    setup = f"""
weight = rabbet.ones((1536, 1536), device=device)
scaled = rabbet.compile(lambda x, scale: x @ weight * scale + rabbet.tensor([1], "f32"), tune=tune)
def call(value):
    assert scaled(rabbet.ones((1, 1536), device=device), {kind}(value))[0, 7].item() == 1536 * value + 1
"""
    count = 1000 * SCALE
    check_flat(setup, f"range({count})", count)


def test_a_number_that_changes_beside_weights_that_the_body_makes(check_flat):
    setup = """
weight = np.ones((1024, 1024), "f")
scaled = rabbet.compile(lambda x, scale: x @ rabbet.tensor(weight, device=device) * scale, tune=tune)
def call(value):
    assert scaled(rabbet.ones((1, 1024), device=device), value + 0.5)[0, 7].item() == 1024 * (value + 0.5)
"""
    check_flat(setup, "range(200)", 200)


def test_constants_that_depend_on_the_length(check_flat):
    setup = """
blur = rabbet.compile(lambda x: x @ rabbet.cos(rabbet.outer(*[rabbet.arange(x.size, dtype="f32")] * 2)), tune=tune)
def call(length):
    blur(rabbet.ones((1, length), device=device))
"""
    check_flat(setup, "range(1500, 1540)", 1540)


@pytest.mark.parametrize("order", ["rising", "random"])
@pytest.mark.parametrize("providers", [[], ["onednn"]])
def test_long_sounds_of_many_lengths(check_flat, rabbet, save, order, providers):
    if providers and "onednn" not in rabbet.succeeds("devices"):
        pytest.skip("built without oneDNN")
    nodes, weights = [], {}
    for i in range(4):
        weights |= {f"w{i}": random(32, 32, 7, seed=i) / 15, f"b{i}": random(32, seed=i)}
        nodes += [node("Conv", f"x{i} w{i} b{i}", f"c{i}", pads=[3, 3]), node("LeakyRelu", f"c{i}", f"x{i + 1}")]
    save("net.onnx", model(nodes, [port("x0", [1, 32, "n"])], [port("x4")], weights))
    setup = f"""
net = rabbet.load("net.onnx", device="cpu", tune=tune, providers={providers})
def call(length):
    net(rabbet.ones((1, 32, length)))
"""
    lengths = 50_000 + 7 * np.arange((20 if providers else 80) * SCALE)
    if order == "random":
        np.random.default_rng(0).shuffle(lengths)
    check_flat(setup, lengths.tolist(), int(lengths.max()), "cpu")
