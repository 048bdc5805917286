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
