"""GroupQueryAttention and RotaryEmbedding of com.microsoft, against onnxruntime."""

import os

import numpy as np
import pytest

import rabbet as rb
from decoder_models import angles, microsoft, with_microsoft
from onnx_models import model, port, random, reference, relative_error

HEADS, GROUPS, SIZE = 4, 2, 32


def load(save, nodes, inputs, outputs, weights):
    ports = [port(name, [None] * value.ndim, value.dtype) for name, value in inputs.items()]
    proto = with_microsoft(model(nodes, ports, [port(name) for name in outputs.split()], weights))
    return proto, rb.load(save("model.onnx", proto), device=os.environ.get("RABBET_TEST_DEVICE", "cpu"), tune="off")


def arguments(pasts, new, held):
    batch = len(pasts)
    given = {
        name: random(batch, new, heads * SIZE, seed=ord(name))
        for name, heads in zip("qkv", (HEADS, GROUPS, GROUPS), strict=True)
    }
    given |= {name: random(batch, GROUPS, held, SIZE, seed=len(name)) for name in ("keys", "values")}
    return given | {"lasts": np.array(pasts, np.int32) + new - 1, "total": np.array(max(pasts) + new, np.int32)}


def attention(save, is_packed=False, pairs=SIZE // 2, **attributes):
    given = packed(arguments([1], 1, 1), is_packed)
    inputs = ("q  " if is_packed else "q k v") + " keys values lasts total" + " cos sin" * ("do_rotary" in attributes)
    nodes = [microsoft("GroupQueryAttention", inputs, "y a b", num_heads=HEADS, kv_num_heads=GROUPS, **attributes)]
    return load(save, nodes, given, "y a b", angles(64, pairs))


def packed(given, is_packed):
    if is_packed:
        given["q"] = np.concatenate([given["q"], given.pop("k"), given.pop("v")], axis=2)
    return given


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"scale": 0.3, "softcap": 1.5},
        {"local_window_size": 3},
        {"do_rotary": 1, "is_packed": True},
        {"do_rotary": 1, "rotary_interleaved": 1, "pairs": 8},
    ],
    ids=str,
)
def test_attention_gives_onnxruntimes_results(save, options):
    proto, loaded = attention(save, **options)
    # A prompt, steps, a second prompt, a ragged batch, and a buffer with room to spare.
    cases = [([0, 0], 5, 0), ([9], 1, 9), ([10], 1, 10), ([11], 1, 11), ([6], 4, 6), ([12, 3], 1, 12), ([4, 7], 1, 20)]
    for pasts, new, held in cases:
        given = packed(arguments(pasts, new, held), options.get("is_packed")).values()
        expected = reference(proto, *given)
        y, *present = (np.asarray(result.to("cpu")) for result in loaded(*given))
        assert relative_error(y, expected[0]) < 1e-5, (pasts, new, held)
        for got, cache in zip(present, expected[1:], strict=True):
            assert got.shape == cache.shape
            for row, past in enumerate(pasts):
                assert relative_error(got[row, :, : past + new], cache[row, :, : past + new]) < 1e-5


@pytest.mark.parametrize(("name", "value"), [("smooth_softmax", 1), ("qk_output", 1), ("kv_cache_bit_width", 8)])
def test_an_attribute_that_is_not_implemented_is_refused_by_name(save, name, value):
    with pytest.raises(rb.Error, match=name):
        attention(save, **{name: value})[1](*arguments([1], 1, 1).values())


def test_a_length_outside_the_cache_is_an_error(save):
    given = arguments([3], 1, 3) | {"lasts": np.array([9], np.int32)}
    with pytest.raises(rb.Error, match="out of range"):
        attention(save)[1](*given.values())[0].tolist()


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("shape", [(2, 3, 2 * SIZE), (2, 2, 3, SIZE)])
@pytest.mark.parametrize("places", [[[4, 0, 9], [1, 2, 3]], [5]])
@pytest.mark.parametrize("width", [SIZE, 8])
def test_rotary_embedding_gives_onnxruntimes_results(save, interleaved, shape, places, width):
    given = {"x": random(*shape), "at": np.array(places)}
    partial = {"rotary_embedding_dim": width, "num_heads": 2} if width < SIZE else {}
    nodes = [microsoft("RotaryEmbedding", "x at cos sin", interleaved=interleaved, **partial)]
    proto, loaded = load(save, nodes, given, "y", angles(10, width // 2))
    assert relative_error(np.asarray(loaded(*given.values()).to("cpu")), reference(proto, *given.values())[0]) < 1e-6
