"""ONNX's random operators, by their statistics. RABBET_TEST_DEVICE chooses the device."""

import os

import numpy as np
import pytest
from onnx import TensorProto, helper

import rabbet as rb
from onnx_models import model, node, port

COUNT = 40_000


@pytest.fixture
def load(save):
    def loaded(nodes, inputs=(), weights=None):
        proto = model(nodes, list(inputs), [helper.make_empty_tensor_value_info("y")], weights)
        function = rb.load(save("model.onnx", proto), device=os.environ.get("RABBET_TEST_DEVICE", "cpu"), tune="off")
        return lambda *arguments: np.asarray(function(*arguments).to("cpu"))

    return loaded


def test_distributions(load):
    normal = load([node("RandomNormal", "", shape=[COUNT], mean=3.0, scale=2.0, seed=1.0)])()
    assert (normal.mean(), normal.std()) == pytest.approx((3, 2), abs=0.05)
    like = [node("RandomUniformLike", "x", low=-1.0, high=5.0, dtype=TensorProto.DOUBLE, seed=1.0)]
    uniform = load(like, [port("x", [None])])(np.zeros(COUNT, np.float32))
    assert uniform.dtype == np.float64
    assert np.quantile(uniform, [0, 0.5, 1]) == pytest.approx([-1, 2, 5], abs=0.06)

    chances = np.array([0, 0.3, 1], np.float32)
    flags = load([node("Bernoulli", "x", seed=1.0)], [port("x", [None, 3])])(np.tile(chances, (COUNT, 1)))
    assert flags.mean(0) == pytest.approx(chances, rel=0.03)
    logits = np.array([[0, np.log(3), -np.inf]], np.float32)
    classes = load([node("Multinomial", "x", sample_size=COUNT, seed=1.0)], [port("x", [1, 3])])(logits)
    assert (classes.shape, classes.dtype) == ((1, COUNT), np.int32)
    assert np.bincount(classes[0], minlength=3) / COUNT == pytest.approx([0.25, 0.75, 0], rel=0.04)


def test_each_run_draws_anew_and_a_seed_repeats_the_runs(load):
    def runs(**seed):
        function = load(
            [node("RandomNormalLike", "w", "noise", **seed), node("Neg", "noise")],
            weights={"w": np.ones(4, np.float32)},
        )
        return [tuple(function()) for _ in range(3)]

    assert len(set(runs(seed=5.0) + runs(seed=6.0) + runs() + runs())) == 12
    assert runs(seed=5.0) == runs(seed=5.0)


def test_two_nodes_draw_apart_and_two_readers_share_a_draw(load):
    draws = [node("RandomUniform", "", name, shape=[100]) for name in "ab"]
    nodes = [*draws, node("Neg", "a", "minus"), node("NonZero", "b", "cut"), node("Add", "a minus", "none")]
    y = load([*nodes, node("Sub", "a b", "apart"), node("Concat", "none apart", axis=0)])()
    assert not y[:100].any()
    assert y[100:].all()
