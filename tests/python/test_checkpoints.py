"""Saving a tree and resuming from it."""

import dataclasses
import json
import resource
import signal
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import rabbet as rb
from rabbet import optim

VERSION_1 = Path(__file__).with_name("checkpoint_1.safetensors")


def fresh(seed=0, kind=optim.AdamW, rate=0.01):
    params = {"kernel": rb.channels_last(rb.normal((4, 2, 3, 3), seed)), "bias": rb.normal((4, 1, 1), seed, "bf16")}
    return {"params": params, "optimizer": kind(params, optim.WarmUp(2, optim.Cosine(rate, 9))), "epoch": 0}


@rb.compile
def step(params, optimizer, x):
    def loss_of(p):
        return rb.mean(rb.square(rb.dropout(rb.conv(x, p["kernel"]) + p["bias"], 0.25, optimizer.step)))

    optimizer.update(params, rb.grad(loss_of)(params))


def train(run, epochs):
    while run["epoch"] < epochs:
        step(run["params"], run["optimizer"], rb.normal((2, 2, 5, 5), run["epoch"]))
        run["epoch"] += 1
    return run


def snapshot(run):
    arrays = {path: rb.cast(array, "f64").numpy().tobytes() for path, array in rb.named_arrays(run)}
    return arrays, repr(run.get("optimizer")), run.get("epoch")


@pytest.mark.parametrize("kind", [optim.SGD, optim.AdaGrad, optim.RMSProp, optim.Adam, optim.AdamW])
def test_resuming_continues_bit_for_bit(tmp_path, kind):
    optim.save(tmp_path / "run", train(fresh(0, kind), 3))
    resumed = fresh(1, kind, rate=0.5)
    optim.load(tmp_path / "run", resumed)
    assert resumed["epoch"] == 3
    assert resumed["params"]["kernel"].strides == (18, 1, 6, 2)
    assert snapshot(train(resumed, 7)) == snapshot(train(fresh(0, kind), 7)) != snapshot(train(fresh(0, kind), 6))


def test_a_file_of_version_1_loads():
    params = {"w": rb.zeros(2)}
    run = {"params": params, "optimizer": optim.SGD(params, optim.Step(1, 1), momentum=0.1), "epoch": 0}
    optim.load(VERSION_1, run)
    optimizer = run["optimizer"]
    assert (params["w"].tolist(), optimizer.state["momentum"]["w"].tolist()) == ([0.5, 1.0], [1, 2])
    assert (optimizer.step.item(), optimizer.rate, optimizer.momentum) == (1, optim.Step(0.5, 10, 0.25), 0.9)
    assert run["epoch"] == 3


class Best(NamedTuple):
    loss: float
    weights: np.ndarray


@dataclasses.dataclass
class Progress:
    best: Best
    notes: list


def test_plain_values_come_back_wherever_they_are(tmp_path):
    saved = Progress(Best(float("inf"), np.arange(3)), ["ü", None, 2**70, True, np.float32(0.1), np.ones(0)])
    optim.save(tmp_path / "run", saved)
    weights = np.zeros(3, np.int64)
    loaded = Progress(Best(0.0, weights), ["", 1, 0, 1, np.float32(0), np.ones(0)])
    optim.load(tmp_path / "run", loaded)
    assert repr(loaded) == repr(saved)
    assert loaded.best.weights is weights


def test_a_part_loads_on_request(tmp_path):
    optim.save(tmp_path / "run", fresh(0))
    part = {"params": fresh(1)["params"]}
    with pytest.raises(rb.Error, match=r"has the array 'optimizer.*partial=True"):
        optim.load(tmp_path / "run", part)
    optim.load(tmp_path / "run", part, partial=True)
    assert snapshot(part) == snapshot({"params": fresh(0)["params"]})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda run: run.update(more=rb.ones(1)), "has no array 'more'"),
        (lambda run: run.update(best=0.5), "has no value 'best'"),
        (lambda run: run["params"].update(bias=rb.ones(4, "bf16")), r"bf16\[4, 1, 1\] in the file, but bf16\[4\]"),
        (lambda run: run["params"].update(bias=rb.ones((4, 1, 1))), r"but f32\[4, 1, 1\] in the tree"),
        (lambda run: run.update(optimizer=fresh(1, optim.Adam)["optimizer"]), "is AdamW in the file, but Adam"),
    ],
)
def test_another_tree_is_refused_unchanged(tmp_path, change, message):
    optim.save(tmp_path / "run", train(fresh(), 1))
    change(run := fresh(1))
    before = snapshot(run)
    with pytest.raises(rb.Error, match=message):
        optim.load(tmp_path / "run", run)
    assert snapshot(run) == before


def test_damage_anywhere_is_refused_with_nothing_changed(tmp_path):
    path = tmp_path / "run"
    optim.save(path, {"a": rb.ones(2), "b": rb.ones((1, 2), "i16"), "epoch": 3})
    whole = path.read_bytes()
    run = {"a": rb.zeros(2), "b": rb.zeros((1, 2), "i16"), "epoch": 0}
    before = snapshot(run)
    for i in range(len(whole)):
        for damaged in whole[:i], whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :]:
            path.write_bytes(damaged)
            with pytest.raises(rb.Error, match=str(path)):
                optim.load(path, run)
    assert snapshot(run) == before


def test_other_files_are_named(tmp_path):
    rb.save_safetensors(tmp_path / "plain", {"w": rb.ones(1)})
    with pytest.raises(rb.Error, match="not a checkpoint"):
        optim.load(tmp_path / "plain", {"w": rb.ones(1)})
    text = json.dumps({"version": 2}).encode()
    manifest = np.frombuffer(text + zlib.crc32(text).to_bytes(4, "little"), np.uint8)
    rb.save_safetensors(tmp_path / "newer", {"__checkpoint__": manifest})
    with pytest.raises(rb.Error, match="of version 2"):
        optim.load(tmp_path / "newer", {"w": rb.ones(1)})


def test_a_failed_save_leaves_the_old_file(tmp_path):
    path = tmp_path / "run"
    optim.save(path, {"w": rb.ones(1)})
    old = path.read_bytes()
    with pytest.raises(TypeError, match="'seen' is a set"):
        optim.save(path, {"w": rb.ones(1), "seen": set()})
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(rb.Error, match="too large"):
            optim.save(path, {"w": rb.ones(4096)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert path.read_bytes() == old
    assert list(tmp_path.iterdir()) == [path]


def test_different_values_are_not_loaded_into_the_same_memory(tmp_path):
    path, shared = tmp_path / "run.safetensors", rb.zeros((2,))
    rb.optim.save(path, {"last": rb.ones((2,)), "best": rb.full((2,), 7.0)})
    with pytest.raises(rb.Error, match="'last' and 'best' differ in the file, but share memory"):
        rb.optim.load(path, {"last": shared, "best": shared})
    assert shared.numpy().tolist() == [0, 0]
    rb.optim.save(path, {"last": rb.ones((2,)), "best": rb.ones((2,))})
    rb.optim.load(path, {"last": shared, "best": shared})
    assert shared.numpy().tolist() == [1, 1]
