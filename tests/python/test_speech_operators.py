"""Recurrences, Fourier transforms and loops at changing lengths. RABBET_TEST_DEVICE chooses the device."""

import os

import numpy as np
import pytest
from onnx import TensorProto, helper

import rabbet as rb
from onnx_models import model, node, port, random, reference, relative_error

DEVICE = os.environ.get("RABBET_TEST_DEVICE", "cpu")
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def results_of(loaded, *arguments):
    results = loaded(*arguments)
    return [np.asarray(each.to("cpu")) for each in (results if isinstance(results, tuple) else [results])]


def recurrent(op, size=24, ragged=True, peepholes=False, **attributes):
    directions = 2 if attributes.get("direction") == "bidirectional" else 1
    width = GATES[op] * size
    weights = {"w": random(directions, width, 8) / 3, "r": random(directions, width, size, seed=1) / size**0.5}
    weights |= {"b": random(directions, 2 * width) / 2, "p": random(directions, 3 * size) / 2}
    states = ["h", "c"][: 2 if op == "LSTM" else 1]
    inputs = [port("x", ["steps", "batch", 8]), *(port(name, [directions, "batch", size]) for name in states)]
    inputs += [port("lengths", ["batch"], np.int32)] * ragged
    names = ["x w r b", "lengths" if ragged else "", *states, *["p"] * peepholes]
    outputs = ["y", *(f"last_{name}" for name in states)]
    layer = node(op, " ".join(names), " ".join(outputs), hidden_size=size, **attributes)

    def arguments(steps, batch):
        lengths = np.random.default_rng(steps).integers(1, steps + 1, batch, np.int32)
        initial = [random(directions, batch, size, seed=seed) for seed in range(len(states))]
        return [random(steps, batch, 8), *initial, *[lengths] * ragged]

    return model([layer], inputs, [port(name) for name in outputs], weights), arguments


BOTH = {"direction": "bidirectional"}
RECURRENCES = {
    "lstm": recurrent("LSTM", ragged=False),
    "lstm_both_ways": recurrent("LSTM", 40, ragged=False, **BOTH),
    "lstm_ragged": recurrent("LSTM", 128, peepholes=True, **BOTH),
    "lstm_backward": recurrent("LSTM", 7, direction="reverse", clip=0.8, input_forget=1),
    "lstm_of_keras": recurrent("LSTM", activations=["HardSigmoid", "Tanh", "Tanh"]),
    "lstm_wide": recurrent("LSTM", 520),
    "gru": recurrent("GRU", linear_before_reset=1, **BOTH),
    "gru_resets_first": recurrent("GRU", **BOTH),
    "gru_resets_first_backward": recurrent("GRU", ragged=False, direction="reverse"),
    "rnn": recurrent("RNN", activations=["Softsign"]),
    "rnn_unlike_ways": recurrent("RNN", activations=["Tanh", "Sigmoid"], **BOTH),
}


@pytest.mark.parametrize(("precision", "tolerance"), [("f32", 2e-5), ("f16", 5e-3)])
@pytest.mark.parametrize("name", RECURRENCES)
def test_a_recurrence_gives_onnxruntimes_values_at_changing_lengths(save, name, precision, tolerance):
    proto, arguments = RECURRENCES[name]
    loaded = rb.load(save("model.onnx", proto), device=DEVICE, precision=precision, tune="off")
    for steps, batch in [(1, 1), (12, 3), (37, 9), (33, 10), (39, 9), (70, 1)]:
        given = arguments(steps, batch)
        for got, expected in zip(results_of(loaded, *given), reference(proto, *given), strict=True):
            assert relative_error(got, expected) < tolerance, (steps, batch)


@pytest.mark.parametrize("name", ["lstm_both_ways", "lstm_ragged", "gru_resets_first"])
def test_a_plan_does_not_grow_with_the_sequence_and_serves_a_range(save, name):
    proto, arguments = RECURRENCES[name]
    loaded = rb.load(save("model.onnx", proto), device=DEVICE, tune="off")
    plans = [loaded.explain(*arguments(steps, 2)) for steps in (5, 3000, 37)]
    assert len(plans[1].steps) == len(plans[0].steps) < 14
    assert "Axis 0 of argument 0 may be up to 40" in str(plans[2])


@pytest.mark.parametrize("length", [-1, 6])
def test_a_length_outside_the_sequence_is_refused(save, length):
    proto, arguments = RECURRENCES["gru"]
    loaded = rb.load(save("model.onnx", proto), device=DEVICE, tune="off")
    with pytest.raises(rb.Error, match="out of range"):
        results_of(loaded, *arguments(5, 2)[:-1], np.array([5, length], np.int32))


def test_an_empty_sequence_keeps_its_state(save):
    proto, arguments = RECURRENCES["lstm_both_ways"]
    x, h, c = arguments(1, 2)
    y, *last = results_of(rb.load(save("model.onnx", proto), device=DEVICE, tune="off"), x[:0], h, c)
    assert y.shape == (0, 2, 2, 40)
    np.testing.assert_array_equal(last, [h, c])


@pytest.mark.parametrize("length", [16000, 16001, 44100, 65537, 2 * 3 * 10007, 1 << 18])
def test_a_long_transform_is_numpys(length):
    x = random(2, length)
    bins = rb.rfft(rb.tensor(x).to(DEVICE))
    expected = np.fft.rfft(x.astype(np.float64))
    assert relative_error(np.asarray(bins.to("cpu")).astype(np.float64) @ [1, 1j], expected) < 2e-6
    assert relative_error(np.asarray(rb.irfft(bins, length).to("cpu")), x) < 4e-6


@pytest.mark.parametrize("length", [20, 45, 97, 400])
def test_a_nan_stays_in_its_row(length):
    x = random(5, length)
    x[2, 1] = np.nan
    bins = np.asarray(rb.rfft(rb.tensor(x).to(DEVICE)).to("cpu"))
    assert np.isnan(bins).any((1, 2)).tolist() == [False, False, True, False, False]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: rb.fft(random(4, 3)), r"fft: expects \[..., n, 2\]"),
        (lambda: rb.rfft(random(4, 0)), "at least one sample"),
        (lambda: rb.irfft(random(1, 2)), "n must be positive .* but is 0"),
    ],
)
def test_a_transform_names_what_it_expects(call, cause):
    with pytest.raises(rb.Error, match=cause):
        call()


def test_one_plan_takes_the_stft_of_a_range_of_lengths(save):
    window = np.hanning(400).astype(np.float32)
    weights = {"step": np.int64(160), "window": window}
    proto = model(
        [
            node("STFT", "x step window"),
        ],
        [port("x", [1, "samples", 1])],
        weights=weights,
    )
    loaded = rb.load(save("model.onnx", proto), device=DEVICE, tune="off")
    for samples in (400, 900, 3001, 2800, 2999):
        x = random(1, samples, 1)
        expected = np.fft.rfft(np.lib.stride_tricks.sliding_window_view(x[0, :, 0], 400)[::160] * window.astype(float))
        assert relative_error(results_of(loaded, x)[0][0].astype(float) @ [1, 1j], expected) < 2e-6
    assert "Axis 1 of argument 0 may be up to 3072" in str(loaded.explain(x))


def test_the_exporters_atan2_is_numpys(save):
    nodes = [
        node("Div", "im re", "slope"),
        node("Atan", "slope", "angle"),
        node("Add", "angle pi", "above"),
        node("Sub", "angle pi", "below"),
        node("Greater", "im zero", "is_above"),
        node("Less", "re zero", "is_left"),
        node("Where", "is_above above below", "left"),
        node("Where", "is_left left angle"),
    ]
    proto = model(nodes, [port("im"), port("re")], weights={"pi": np.float32(np.pi), "zero": np.float32(0)})
    im, re = np.meshgrid(*[np.float32([-2, -1e-30, 0, 0.5, np.nan])] * 2)
    expected = np.arctan2(im, re)
    np.testing.assert_allclose(results_of(rb.load(save("model.onnx", proto), device=DEVICE), im, re)[0], expected, 1e-6)


def loop_over(nodes, **weights):
    """The body has the counter `i`, the model's `x`, and a state that it turns into `next`."""
    flag, counter = (helper.make_tensor_value_info(n, t, []) for n, t in [("on", TensorProto.BOOL), ("i", 7)])
    body = helper.make_graph(nodes, "body", [counter, flag, port("state")], [flag, port("next")])
    inputs = [port("trips", [], np.int64), port("x", ["steps", 4]), port("first", [1, 4])]
    weights |= {"axis": np.int64([0]), "one": np.int64([1]), "yes": np.bool_(True)}
    return model([node("Loop", "trips yes first", body=body)], inputs, weights=weights)


COUNTED = [node("Unsqueeze", "i axis", "start"), node("Add", "start one", "stop")]
LOOPS = {
    "gathers": loop_over([node("Gather", "x i", "row"), node("Add", "state row", "next")]),
    "slices": loop_over([*COUNTED, node("Slice", "x start stop", "row"), node("Add", "state row", "next")]),
    "grows": loop_over(
        [
            *COUNTED,
            node("Gather", "x start", "row"),
            node("ReduceMean", "state", "mean", axes=[0]),
            node("Add", "mean row", "new"),
            node("Concat", "state new", "next", axis=0),
        ]
    ),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_does_not_plan_each_trip(save, name):
    loaded = rb.load(save("model.onnx", LOOPS[name]), device=DEVICE, tune="off")
    given = np.array(600), random(600, 4), random(1, 4)
    assert len(loaded.explain(*given).steps) < 300  # a growing state gets a plan for each bucket
    assert relative_error(results_of(loaded, *given)[0], reference(LOOPS[name], *given)[0]) < 1e-5


def test_eager_transforms_of_many_lengths_keep_few_tables(python):
    script = """
import numpy as np, process_memory, rabbet as rb
for n in range(100_000, 100_060):
    rb.rfft(np.ones(n, np.float32))
print(round(process_memory.peak()))
"""
    assert int(python(script)) < 300  # each length's tables take 10 MB
