"""What a compiled function keeps of the tensors that it captures and the numbers that it is given."""

import math
import os

import numpy as np
import pytest

import rabbet as rb

DEVICE = rb.Device(os.environ.get("RABBET_TEST_DEVICE", "cpu"))


def ones(rows):
    return rb.ones((rows, 4), device=DEVICE)


@pytest.mark.parametrize("share", [np.asarray, np.from_dlpack])
@pytest.mark.parametrize("when", ["wrapped", "before", "after"])
def test_a_write_through_shared_memory_leaves_the_captured_values(share, when):
    array = np.full((4, 4), 2, "f")
    weight = rb.from_dlpack(array) if when == "wrapped" else rb.tensor(array)
    if when == "before":
        array = share(weight)
    function = rb.compile(lambda x, gain=1: (x @ weight + weight[0]) * gain + weight[1, 1].item(), tune="off")
    out = rb.empty((1, 4), device=DEVICE)
    binding = function.bind([ones(1)], [out])
    assert function(ones(1))[0, 0].item() == 12
    if when == "after":
        array = share(weight)
    array[:] = 7
    assert weight[0, 0].item() == 7
    binding()
    assert [function(ones(rows))[0, 0].item() for rows in (1, 2)] + [out[0, 0].item()] == [12, 12, 12]
    assert function(ones(1), 2)[0, 0].item() == 22
    assert rb.compile(lambda x: x @ weight, tune="off")(ones(1))[0, 0].item() == 28


def test_a_captured_tensor_that_nobody_shares_is_not_copied():
    weight = rb.ones(1 << 22, device=DEVICE)
    function = rb.compile(lambda x: rb.take(weight, x, 0), tune="off")
    before = DEVICE.memory().in_use
    assert function(rb.tensor([5], device=DEVICE)).tolist() == weight[:1].tolist()
    assert DEVICE.memory().in_use < before + (1 << 20)


def test_a_number_reaches_the_body_as_it_is_and_shares_a_plan():
    weight, tunings = rb.ones((4, 4), device=DEVICE), []

    @rb.compile(on_progress=lambda done, total: tunings.append(done))
    def function(x, scale):
        assert type(scale) is float
        y = x @ weight * math.sqrt(scale)
        return -y if scale > 50 else y

    values = [float(value) for value in range(2, 200)]
    for value in values + values[::-1]:
        expected = 4 * math.sqrt(value) * (-1 if value > 50 else 1)
        assert function(ones(2), value)[1, 3].item() == pytest.approx(expected, rel=1e-6)
    # The first value of each branch has a plan to itself, and one more serves all its others.
    assert len({function.explain(ones(2), value).build_seconds for value in values}) <= 4


def test_each_value_keeps_its_own_number_when_a_loop_becomes_one_graph():
    weight = rb.ones((4, 4), device=DEVICE)
    function = rb.compile(lambda x, scale: rb.relu(rb.relu(x @ weight * scale) @ weight) @ weight, tune="off")
    x = ones(2)
    for value in range(1, 120):
        for _ in range(1 if value > 3 else 40):
            assert function(x, value)[0, 0].item() == 64 * value


def test_a_part_of_a_captured_tensor_is_seen_as_the_whole_was():
    weight = rb.ones((2, 4))
    array, row = np.asarray(weight), weight[1]
    function = rb.compile(lambda x, whole: x * (weight if whole else row), tune="off")
    assert function(ones(1), True)[0, 0].item() == 1
    array[:] = 7
    assert function(ones(1), False)[0, 0].item() == 1


def test_a_number_that_grows_beyond_f16_keeps_its_range():
    eye = rb.tensor(np.eye(4, dtype="f"))
    function = rb.compile(lambda x, gain: (x * gain) @ eye / gain, precision="f16", tune="off")
    assert [function(ones(1), gain)[0, 0].item() for gain in (2.0, 4.0, 2.0**20, 2.0**19)] == [1, 1, 1, 1]


@pytest.mark.parametrize("divides", [False, True])
def test_attention_takes_a_scale_that_changes(divides):
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 40, 16)).astype("f")

    def attend(q, k, v, number):
        scores = q @ rb.permute(k, (0, 2, 1))
        return rb.softmax(scores / number if divides else scores * number) @ v

    function = rb.compile(attend, device=DEVICE, precision="f16", tune="off")
    for scale in (0.125, 0.25, 0.4, -0.3, -0.2):
        arguments = q, k, v, 1 / scale if divides else scale
        weights = np.exp(q @ k.mT * scale)
        expected = weights / weights.sum(-1, keepdims=True) @ v
        np.testing.assert_allclose(function(*arguments).to("cpu"), expected, atol=1e-2)
        fused = any("attention" in step.operations for step in function.explain(*arguments).steps)
        assert fused == (DEVICE.kind == "cuda")
