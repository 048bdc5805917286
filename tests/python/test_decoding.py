"""The plain loop and `generate`, against onnxruntime. RABBET_TEST_DEVICE chooses the device."""

import copy
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import decoder_models
import rabbet as rb
from decoder_models import VOCABULARY, WIDTH, Loop, onnxruntimes_loop, prompt
from onnx_models import port, random, relative_error, residual_classifier

DEVICE = os.environ.get("RABBET_TEST_DEVICE", "cpu")


class Decoder:
    def __init__(self, path, **others):
        self.path, self.others = path, others
        self.model = rb.load(path, device=DEVICE, tune="off")

    def loop(self):
        theirs = onnxruntimes_loop(self.path, **self.others)
        return Loop(self.model, theirs.ports, **self.others), theirs

    def expected(self, ids, count):
        return onnxruntimes_loop(self.path, **self.others).greedy(ids, count)

    def generate(self, ids, count, **options):
        return self.model.generate(ids, max_new_tokens=count, **self.others, **options).tolist()


@pytest.fixture(scope="module")
def decoders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoders")
    made = {}
    for name in ("optimum", "genai", "merged"):
        (folder / name).write_bytes(getattr(decoder_models, name)().SerializeToString())
        others = {"encoder_hidden_states": random(1, 11, WIDTH)} if name == "merged" else {}
        made[name] = Decoder(folder / name, **others)
    return made


@pytest.fixture(params=["optimum", "genai", "merged"])
def each(decoders, request):
    return decoders[request.param]


@pytest.fixture
def plain(decoders):
    return decoders["optimum"]


def test_the_plain_loop_gives_onnxruntimes_logits_across_a_buckets_border(each):
    ours, theirs = each.loop()
    for ids in [prompt(250), *(prompt(1, seed) for seed in range(12))]:
        assert relative_error(ours.step(ids), theirs.step(ids)) < 1e-4
    for got, expected in zip(ours.past, theirs.past, strict=True):
        assert relative_error(np.asarray(got.to("cpu")), expected) < 1e-4


@pytest.mark.parametrize("name", ["optimum", "genai"])
def test_one_plan_serves_a_step_at_any_length_and_appends(decoders, name):
    ours, _ = decoders[name].loop()
    ours.step(prompt(20))
    plan = decoders[name].model.explain(*ours.arguments(prompt(1)))
    (axis,) = plan.free_axes
    assert (axis.axis, axis.capacity, axis.pinned_by) == (2, 255, "")
    assert sum(step.operations.count("append") for step in plan.steps) == len(ours.past)


def test_an_old_cache_can_be_kept_forked_rewound_and_written(plain):
    loops = plain.loop()

    def check(pair, seed):
        assert relative_error(*(loop.step(prompt(1, seed)) for loop in pair)) < 1e-4

    for loop in loops:
        loop.greedy(prompt(9), 3)
    forks = [copy.copy(loop) for loop in loops]
    for seed in range(3):
        check(loops, seed)
        check(forks, seed + 10)

    kept = [copy.copy(loop) for loop in loops]
    check(loops, 4)
    for loop in kept:
        loop.past[0][:, :, 2] = 5
    check(loops, 5)
    check(kept, 6)

    for loop in loops:
        loop.past = [part[:, :, :7] for part in loop.past]
    check(loops, 7)
    check(loops, 8)


def test_greedy_tokens_are_onnxruntimes(each):
    for length in (1, 6, 245):
        expected = each.expected(prompt(length), 20)
        assert len(set(expected)) > 4, "a text that only repeats itself would hide a broken cache"
        assert each.generate(prompt(length), 20) == [expected]


@pytest.mark.parametrize("name", ["optimum", "genai"])
def test_int4_weights_stay_packed_and_give_onnxruntimes_logits(decoders, name, tmp_path):
    rb.quantize(decoders[name].path, to="int4", out=tmp_path / "int4.onnx", device="cpu")
    decoder = Decoder(tmp_path / "int4.onnx")
    ours, theirs = decoder.loop()
    for ids in [prompt(70), prompt(9), prompt(1, 1), prompt(1, 2)]:
        assert relative_error(ours.step(ids), theirs.step(ids)) < 1e-4
    steps = decoder.model.explain(*ours.arguments(prompt(1))).steps
    assert sum(step.operations.count("packed_matmul") for step in steps) == 2 * decoder_models.LAYERS + 1
    assert decoder.generate(prompt(6), 8) == [decoder.expected(prompt(6), 8)]


def test_a_stream_gives_the_same_tokens_and_may_be_left(plain):
    expected = plain.expected(prompt(5), 8)
    assert [step.tolist() for step in plain.model.generate_stream(prompt(5), max_new_tokens=8)] == [
        [t] for t in expected
    ]
    assert next(plain.model.generate_stream(prompt(5))).tolist() == expected[:1]
    assert plain.generate(prompt(5)[0].tolist(), 8) == [expected]
    assert plain.generate(prompt(5), 0) == [[]]


@pytest.mark.parametrize("name", ["optimum", "genai"])
def test_rows_padded_on_the_left_give_what_they_give_alone(decoders, name):
    rows = [prompt(length, length) for length in (3, 11, 7)]
    ids = np.concatenate([np.pad(row, [(0, 0), (11 - row.size, 0)]) for row in rows])
    got = decoders[name].generate(ids, 10, attention_mask=ids > 0)
    assert got == decoders[name].generate(np.where(ids > 0, ids, -100), 10, attention_mask=ids > 0)
    assert got == [decoders[name].expected(row, 10) for row in rows]


def test_a_row_ends_with_its_first_stop_token(plain):
    rows = [prompt(5, seed) for seed in (1, 2)]
    free = [plain.expected(row, 30) for row in rows]
    stops = [free[0][2], free[1][6]]
    ended = [row[: 1 + min(row.index(stop) for stop in stops if stop in row)] for row in free]
    longest = max(map(len, ended))
    assert longest > min(map(len, ended))
    got = plain.generate(np.concatenate(rows), 30, stop_tokens=stops, pad_token=VOCABULARY)
    assert got == [row + [VOCABULARY] * (longest - len(row)) for row in ended]


@pytest.mark.parametrize(("top_k", "top_p"), [(None, None), (5, None), (None, 0.6), (9, 0.7)])
def test_draws_follow_the_truncated_distribution(plain, top_k, top_p):
    temperature, count = 20, 4000
    logits = plain.loop()[1].step(prompt(3)).astype(np.float64) / temperature
    order = np.argsort(-logits)[:top_k]
    shares = np.exp(logits[order]) / np.exp(logits[order]).sum()
    kept = 1 + np.searchsorted(np.cumsum(shares), top_p) if top_p else len(order)
    expected = np.zeros(VOCABULARY)
    expected[order[:kept]] = count * shares[:kept] / shares[:kept].sum()

    ids = prompt(3).repeat(count, axis=0)
    drawn = plain.generate(ids, 1, temperature=temperature, top_k=top_k, top_p=top_p, seed=1)
    counts = np.bincount(np.ravel(drawn), minlength=VOCABULARY)
    assert not counts[expected == 0].any()
    assert (abs(counts - expected) <= 4.5 * np.sqrt(expected) + 1).all()


def test_a_seed_repeats_a_text(plain):
    def text(**options):
        return plain.generate(prompt(4), 16, temperature=30, **options)

    assert text(seed=7) == text(seed=7) != text(seed=8)
    assert text() != text()
    assert text(top_k=1) == text(top_p=1e-9) == [plain.expected(prompt(4), 16)]


def test_sampling_passes_a_finite_check(decoders):
    with rb.finite_check():
        assert decoders["genai"].generate(prompt(1), 2, temperature=1, top_k=1) == [
            decoders["genai"].expected(prompt(1), 2)
        ]


def test_threads_share_a_decoder(plain):
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(lambda length: plain.generate(prompt(length), 12)[0], range(3, 11)))
    assert got == [plain.expected(prompt(length), 12) for length in range(3, 11)]


def test_ports_with_other_names_are_named(plain, save):
    proto = decoder_models.optimum()
    ports = [each.name for each in [*proto.graph.input, *proto.graph.output]]
    new = {name: f"port{index}" for index, name in enumerate(ports)}
    for each in [*proto.graph.input, *proto.graph.output]:
        each.name = new[each.name]
    for each in proto.graph.node:
        each.input[:], each.output[:] = ([new.get(name, name) for name in names] for names in (each.input, each.output))
    model = rb.load(save("model.onnx", proto), device=DEVICE, tune="off")
    with pytest.raises(rb.Error, match="no decoder"):
        model.generate(prompt(4))
    names = {"ids": "port0", "mask": "port1", "positions": "port2", "logits": "port7"}
    names["cache"] = {f"port{3 + index}": f"port{8 + index}" for index in range(4)}
    assert model.generate(prompt(4), max_new_tokens=6, names=names).tolist() == [plain.expected(prompt(4), 6)]


def test_cache_position_counts_the_places_in_the_cache(plain, save):
    proto = decoder_models.optimum()
    proto.graph.input[2].CopyFrom(port("cache_position", ["new"], np.int64))
    next(each for each in proto.graph.node if "position_ids" in each.input).input[1] = "cache_position"
    model = rb.load(save("model.onnx", proto), device=DEVICE, tune="off")
    assert model.generate(prompt(9), max_new_tokens=12).tolist() == [plain.expected(prompt(9), 12)]


def test_the_last_position_is_used_and_the_next_refused(each):
    assert each.generate(prompt(698), 3) == [each.expected(prompt(698), 3)]
    with pytest.raises(rb.Error, match="701 tokens are past the model's 700 positions"):
        each.generate(prompt(701), 1)
    with pytest.raises(rb.Error, match="leave room for 3"):
        each.generate(prompt(698), 4)


@pytest.mark.parametrize(
    ("ids", "options", "cause"),
    [
        ([[1.5]], {}, "should be integers"),
        (np.zeros((1, 0), np.int64), {}, "at least one token"),
        ([[-3]], {}, "token id -3"),
        ([[VOCABULARY]], {}, "out of range"),
        ([[1, 2]], {"attention_mask": [[1, 0]]}, "pad prompts on the left"),
        ([[1, 2]], {"attention_mask": [[1]]}, "attention_mask is"),
        ([[1]], {"temperature": -1}, "temperature"),
        ([[1]], {"top_p": 0}, "top_p"),
        ([[1]], {"max_new_tokens": 2.5}, "whole number"),
        ([[1]], {"do_sample": True}, "unknown option 'do_sample'"),
    ],
)
def test_a_bad_request_is_refused_and_harms_nothing(plain, ids, options, cause):
    with pytest.raises((rb.Error, TypeError), match=cause):
        plain.model.generate(ids, **options)
    assert plain.generate(prompt(4), 3) == [plain.expected(prompt(4), 3)]


def test_what_is_missing_or_misshapen_is_named(decoders, plain, save):
    with pytest.raises(rb.Error, match="no decoder"):
        rb.load(save("classifier.onnx", residual_classifier())).generate([[1]])
    with pytest.raises(rb.Error, match="'encoder_hidden_states' is missing"):
        decoders["merged"].model.generate([[1]])
    ours, _ = plain.loop()
    ours.greedy(prompt(5), 3)
    ours.past[1] = ours.past[1][:, :1]
    with pytest.raises(rb.Error, match=r"past_key_values\.0\.value"):
        ours.step(prompt(1))


def test_memory_is_flat_over_many_generations(plain):
    def used_after(count):
        for length in range(count):
            plain.generate(prompt(20 + length % 10), 8)
        plain.model.device.synchronize()
        return plain.model.device.memory().in_use

    first = used_after(20)
    assert used_after(100) < first + 50_000, "less than one generation's cache"


@pytest.mark.parametrize("streams", [False, True])
def test_running_out_of_memory_leaves_the_model_usable(python, plain, streams):
    """At row 257 each of 64 rows needs a cache of twice the size."""
    script = f"""
import numpy as np, rabbet as rb
from decoder_models import prompt
model = rb.load({str(plain.path)!r}, device={DEVICE!r}, tune="off")
device, ids = model.device, prompt(250).repeat(64, axis=0)
steps = model.generate_stream(ids, max_new_tokens=12)
tokens = [next(steps).tolist()[0] for _ in range(3)]
device.synchronize(), device.trim_memory()
limit, hoard = device.memory().limit, []
device.set_memory_limit(device.memory().reserved)
try:
    while True:
        hoard.append(rb.empty(1 << 20, "u8", device))
except rb.OutOfMemory:
    pass
try:
    for step in steps:
        tokens.append(step.tolist()[0])
except rb.OutOfMemory:
    del hoard
    device.set_memory_limit(limit)
    if not {streams}:
        tokens, steps = [], model.generate_stream(ids, max_new_tokens=12)
    print(tokens + [step.tolist()[0] for step in steps])
"""
    assert python(script) == f"{plain.expected(prompt(250), 12)}\n"


def test_the_command_prints_token_ids(rabbet, plain, save):
    rows = [prompt(length, length) for length in (3, 6)]
    lines = [",".join(map(str, plain.expected(row, 5))) for row in rows]
    command = ["generate", plain.path, "--max-new-tokens", 5]
    assert rabbet.succeeds(*command, *(str(row[0].tolist()) for row in rows)).splitlines() == lines
    assert rabbet.succeeds(*command, save("ids.npy", rows[0])).splitlines() == lines[:1]
    assert "token ids" in rabbet.refuses(*command, "Hello", status=2)
