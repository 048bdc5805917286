"""`rabbet serve` without Ray: its protocol, its batches and its generations."""

import gzip
import struct
import zlib

import numpy as np
import onnx
import pytest

import decoder_models
from onnx_models import TOLERANCES, identity, model, node, port, random, reference, relative_error, residual_classifier
from rabbet import Error, Model
from rabbet._serving.messages import ReplicaLost
from rabbet._serving.runner import call_sizes
from serving_harness import LENGTH, LOOKUP, TABLE, TYPES, Call, Gated, at_once, binary, infer, tensor, until
from serving_harness import served as served


def test_health_and_metadata(served):
    async def scenario(app, engine):
        for path in ("/v2/health/live", "/v2/health/ready", "ready", "versions/1/ready"):
            assert (await Call(app, path)).status == 200
        assert "binary_tensor_data" in (await Call(app, "/v2")).json["extensions"]
        described = (await Call(app, "/v2/models/model")).json
        assert described["inputs"] == [{"name": "x", "datatype": "INT64", "shape": [-1]}]
        (await Call(app, "/v2/models/other")).was_refused(404, "'other'")
        (await Call(app, "versions/2/ready")).was_refused(404, "version '2'")
        (await Call(app, "/")).was_refused(404, "no route")
        (await Call(app, "infer")).was_refused(405, "takes POST")
        app.has_started = False
        assert [(await Call(app, f"/v2/health/{kind}")).status for kind in ("live", "ready")] == [200, 503]
        (await infer(app, x=np.array([1]))).was_refused(503, "loading")

    served(LOOKUP, scenario)


@pytest.mark.parametrize("datatype", TYPES)
def test_every_type_comes_back_unchanged(served, datatype):
    dtype = np.dtype(TYPES[datatype])
    ends = [np.iinfo(dtype).min, np.iinfo(dtype).max] if dtype.kind in "iu" else [np.nan, -np.inf]
    x = np.array([ends, [0, 1]], dtype)

    async def scenario(app, engine):
        for given in (x, x[:0], x[0, 1].reshape(())):
            bodies = [{"inputs": [tensor(given)]}] + [{"inputs": [tensor(x, data=x.tolist())]}] * (given is x)
            for call in (infer(app, x=given), *(Call(app, "infer", body) for body in bodies)):
                (y,) = (await call).outputs
                # As text, since a GPU has a NaN of its own.
                assert (y.dtype, y.shape, repr(y.tolist())) == (dtype, given.shape, repr(given.tolist()))

    served(identity(None, dtype), scenario)


def test_outputs_come_as_asked_and_an_initializer_is_overridden(served):
    nodes = [node("Add", "x w", "sum"), node("Neg", "x", "minus")]
    proto = model(nodes, [port("x", ["n"]), port("w", [1])], [port("sum"), port("minus")], {"w": np.float32([10])})
    x = np.float32([1, 2])

    async def scenario(app, engine):
        outputs = [{"name": "minus", "parameters": {"binary_data": True}}, {"name": "sum"}]
        call = await Call(app, "infer", {"id": 'a"\n', "inputs": [tensor(x)], "outputs": outputs})
        assert call.json["id"] == 'a"\n' and ["data" in entry for entry in call.json["outputs"]] == [False, True]
        assert [y.tolist() for y in call.outputs] == [[-1, -2], [11, 12]]
        calls = await at_once(app, engine, [{"x": x[:1], "w": np.float32([n])} for n in range(6)] + [{"x": x}])
        assert [call.outputs[0].tolist() for call in calls] == [[1], [2], [3], [4], [5], [6], [11, 12]]

    served(proto, scenario)


def test_malformed_requests_are_refused_by_their_cause(served):
    x = np.int8([[1, 2]])
    good, headers = binary(x=x)
    changes = [
        ({"name": "z"}, "no input 'z'"),
        ({"name": []}, "no input []"),
        ({"datatype": "FP32"}, "expects datatype INT8"),
        ({"shape": [2]}, "expects shape [-1, 2]"),
        ({"shape": [-1, 2]}, "needs a shape"),
        ({"shape": [1.0, 2]}, "needs a shape"),
        ({"shape": [5, 2]}, "takes 10 values, but got 2"),
        ({"data": None}, "needs a list"),
        ({"data": [[1], [2]]}, "not nested as"),
        ({"data": [1, [2]]}, "cannot hold [2]"),
        ({"data": [1, 0.5]}, "cannot hold 0.5"),
        ({"data": [1, "2"]}, "cannot hold '2'"),
        ({"data": [1, 128]}, "outside the range of int8"),
        ({"parameters": {"binary_data_size": 2}}, "both data and"),
        ({"parameters": {"shared_memory_region": "r"}}, "not supported"),
    ]
    cases = [({"inputs": [tensor(x) | change]}, {}, cause) for change, cause in changes] + [
        (b"{", {}, "not valid JSON"),
        (b"\xff{}", {}, "not valid JSON"),
        (b"[" * 100_000, {}, "nested too deeply"),
        (b"[]", {}, "must be a JSON object"),
        ({}, {}, "'x' is missing"),
        ({"inputs": 1}, {}, "'inputs' must be a list"),
        ({"inputs": [1]}, {}, "must be an object"),
        ({"inputs": [tensor(x)] * 2}, {}, "given twice"),
        ({"inputs": [tensor(x)], "outputs": [{"name": "q"}]}, {}, "no output 'q'"),
        ({"inputs": [tensor(x)], "id": 1}, {}, "'id' must be a string"),
        ({"inputs": [tensor(x)], "id": "a" * 1025}, {}, "past the limit of 1024"),
        (good[:-1], headers, "1 bytes are left"),
        (good + b"!", headers, "belong to no input"),
        (good.replace(b"[1, 2]", b"[2, 2]"), headers, "takes 4 bytes"),
        (good, {LENGTH: 9999}, "but the body has"),
        (good, {LENGTH: -1}, "count of bytes"),
        (good, headers | {"content-encoding": "gzip"}, "not valid gzip"),
        (gzip.compress(good)[:-4], headers | {"content-encoding": "gzip"}, "cut short"),
    ]

    async def scenario(app, engine):
        for body, fields, cause in cases:
            (await Call(app, "infer", body, fields)).was_refused(400, cause)
        (await Call(app, "infer", good, {"content-encoding": "br"})).was_refused(415, "'br'")
        assert not engine.groups
        for name, packed in (("gzip", gzip.compress(good)), ("deflate", zlib.compress(good))):
            call = await Call(app, "infer", (bytes([b]) for b in packed), headers | {"content-encoding": name})
            assert call.outputs[0].tolist() == [[1, 2]]

    served(identity(["n", 2], np.int8), scenario)


@pytest.mark.parametrize(("dtype", "value"), [(np.float16, 1e5), (np.float32, 1e39), (np.float64, 10**400)])
def test_a_number_does_not_become_infinite(served, dtype, value):
    async def scenario(app, engine):
        call = await Call(app, "infer", {"inputs": [tensor(np.zeros(1, dtype), data=[value])]})
        call.was_refused(400, "outside the range")

    served(identity(None, dtype), scenario)


def test_a_bool_is_0_or_1(served):
    async def scenario(app, engine):
        body, headers = binary(x=np.array([True]))
        (await Call(app, "infer", body[:-1] + struct.pack("B", 2), headers)).was_refused(400, "0 or 1")

    served(identity(None, bool), scenario)


def test_requests_share_calls_of_few_sizes(served):
    proto = residual_classifier()
    images = [random(1 + n % 3, 3, 16, 16, seed=n) for n in range(30)] + [random(40, 3, 16, 16)]

    async def scenario(app, engine):
        sizes, call_model = [], engine._runner._call
        engine._runner._call = lambda feed, wanted: sizes.append(len(feed["x"])) or call_model(feed, wanted)
        for x, call in zip(images, await at_once(app, engine, [{"x": x} for x in images]), strict=True):
            assert relative_error(call.outputs[0], reference(proto, x)[0]) < TOLERANCES["f32"]
        assert set(sizes) <= {1, 2, 4, 8, 16, 32, 40} and len(sizes) < 10
        text = (await Call(app, "/metrics")).body.decode()
        assert f"\nrabbet_model_calls_total {len(sizes)}\n" in text
        assert '\nrabbet_requests_total{route="infer",status="200"} 31\n' in text
        assert '\nrabbet_request_seconds_bucket{route="infer",le="+Inf"} 31\n' in text

    served(proto, scenario)


@pytest.mark.parametrize("most", [1, 6, 32, 48])
def test_calls_cover_the_rows_with_little_padding(most):
    for rows in range(1, 2 * most):
        sizes = call_sizes(rows, most)
        assert sum(sizes[:-1]) < rows <= sum(sizes) <= rows * 4 / 3
        assert set(sizes) <= {most, *(size for size in (1, 2, 4, 8, 16, 32) if size < most)}


@pytest.mark.parametrize(
    "nodes",
    [
        [node("Softmax", "x", axis=0)],
        [node("ReduceMax", "x", "top"), node("Sub", "x top")],
        [node("Shape", "x", "n", end=1), node("Cast", "n", "rows", to=onnx.TensorProto.FLOAT), node("Mul", "x rows")],
        [node("Transpose", "x")],
        [node("Squeeze", "x")],
    ],
    ids=lambda nodes: nodes[0].op_type,
)
def test_a_model_that_mixes_rows_gives_each_request_its_own_result(served, nodes):
    proto, arrays = model(nodes, [port("x", ["n", 4])]), [random(1 + n % 3, 4, seed=n) for n in range(9)]

    async def scenario(app, engine):
        for x, call in zip(arrays, await at_once(app, engine, [{"x": x} for x in arrays]), strict=True):
            assert relative_error(call.outputs[0], reference(proto, x)[0]) < TOLERANCES["f32"]
        assert max(engine.groups) > 1

    served(proto, scenario)


def test_a_bad_request_fails_alone(served):
    indices = [1, 2, 3, 4, 99, 5, 6, 7, 8, 9]

    async def scenario(app, engine):
        for index, call in zip(
            indices, await at_once(app, engine, [{"x": np.array([i])} for i in indices]), strict=True
        ):
            if index == 99:
                call.was_refused(400, "index")
            else:
                np.testing.assert_array_equal(call.outputs[0], TABLE[[index]])
        assert engine.groups == [1, 1, 8]

    served(LOOKUP, scenario)


@pytest.mark.parametrize(
    "error",
    [
        Error("gather: nothing on cuda:0 can run it (generated: it has no such kernel)"),
        Error("model.onnx: node 'a': cuLaunchKernel: too many resources requested for launch"),
        Error("cufftExecC2C failed with status 6"),
        Error("NVRTC 12.0 or later was not found"),
        TypeError("a mistake in the server"),
    ],
    ids=["kernel", "driver", "library", "compiler", "python"],
)
def test_a_failure_of_the_engine_is_not_blamed_on_the_request(served, monkeypatch, caplog, error):
    def fail(*_, **__):
        raise error

    async def scenario(app, engine):
        monkeypatch.setattr(Model, "__call__", fail)
        monkeypatch.setattr(Model, "generate_stream", fail)
        for call in (infer(app, x=np.array([1])), Call(app, "generate_stream", {"input_ids": [1]})):
            (await call).was_refused(500, "the server failed")
        assert caplog.text.count(str(error)) == 2

    served(LOOKUP, scenario)


def test_a_request_that_ends_its_replica_takes_no_other_with_it(served):
    class Fragile(Gated):
        losses = 0

        async def infer(self, feeds, wanted):
            outcome = await super().infer(feeds, wanted)
            if any(feed["x"] == 5 for feed in feeds):
                self.losses += 1
                raise ReplicaLost(503, "lost")
            return outcome

    async def scenario(app, engine):
        calls = await at_once(app, engine, [{"x": np.array([n])} for n in range(8)])
        calls[5].was_refused(503, "lost")
        for n in (0, 1, 2, 3, 4, 6, 7):
            np.testing.assert_array_equal(calls[n].outputs[0], TABLE[[n]])
        assert (engine.losses, app.metrics.retries) == (2, 6)

    served(LOOKUP, scenario, engine=Fragile)


def test_generations_take_turns_and_match_onnxruntime(served, tmp_path):
    prompts = [decoder_models.prompt(length, seed=length) for length in (3, 5, 4)]

    async def scenario(app, engine):
        bodies = [{"input_ids": ids[0].tolist(), "parameters": {"max_new_tokens": 6}} for ids in prompts]
        calls = [(Call(app, "generate", body), Call(app, "generate_stream", body)) for body in bodies]
        for route in ("generate", "generate_stream"):
            for body, cause in (
                ({"text_input": "a"}, "no tokenizer"),
                ({"input_ids": [1.5]}, "cannot hold 1.5"),
                ({"input_ids": [9999]}, "index"),
                ({"input_ids": [1], "max_tokens": 10**30}, "positions"),
                ({"input_ids": [1], "heat": 1}, "unknown parameter 'heat'"),
                ({"input_ids": [1], "top_k": "1"}, "'top_k' must be an integer"),
                ({"input_ids": [1], "stop_tokens": [None]}, "'stop_tokens' is int64, and cannot hold None"),
                ({"input_ids": [1], "stop_tokens": [2] * 1025}, "past the limit of 1024"),
                ({"input_ids": [1], "top_p": 10**400}, "'top_p' has a value outside"),
                ({"input_ids": [1], "id": "a" * 1025}, "past the limit of 1024"),
            ):
                (await Call(app, route, body)).was_refused(400, cause)
        for ids, (whole, streamed) in zip(prompts, calls, strict=True):
            expected = decoder_models.onnxruntimes_loop(tmp_path / "model.onnx").greedy(ids, 6)
            assert (await whole).json["output_ids"] == expected
            assert [event["output_ids"] for event in (await streamed).events] == [[token] for token in expected]
        assert app.metrics.tokens == 36
        body = bodies[-1] | {"stop_tokens": expected[:1], "temperature": 0, "top_p": 1, "seed": None}
        assert (await Call(app, "generate", body)).json["output_ids"] == expected[:1]

    served(decoder_models.optimum(), scenario, "--max-generations", "3")


@pytest.mark.parametrize("route", ["generate", "generate_stream"])
def test_a_client_that_leaves_stops_its_generation(served, route):
    async def scenario(app, engine):
        call = Call(app, route, {"input_ids": [1], "max_new_tokens": 90_000})
        await until(lambda: app.metrics.tokens)
        call.left.set()
        await call
        await until(lambda: engine._streams)  # which the generation gives back as it ends
        assert app.metrics.tokens < 10_000
        assert len((await Call(app, "generate", {"input_ids": [1], "max_tokens": 2})).json["output_ids"]) == 2

    served(decoder_models.optimum(100_000), scenario, "--max-generations", "1")
