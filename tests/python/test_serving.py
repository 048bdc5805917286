"""`rabbet serve` without Ray: the application is called as a web server would, with a replica in this process."""

import asyncio
import gc
import gzip
import json
import os
import socket
import struct
import time
import weakref
import zlib

import ml_dtypes
import numpy as np
import onnx
import pytest

import decoder_models
from onnx_models import TOLERANCES, identity, model, node, port, random, reference, relative_error, residual_classifier
from process_memory import peak
from rabbet import Device, Error, Model
from rabbet._serving import command
from rabbet._serving.app import App, Capacity
from rabbet._serving.engine import Engine
from rabbet._serving.flags import parse
from rabbet._serving.messages import ReplicaLost
from rabbet._serving.runner import call_sizes

DEVICE = Device(os.environ.get("RABBET_TEST_DEVICE", "cpu"))
TYPES = {"BOOL": bool, "FP16": "f2", "FP32": "f4", "FP64": "f8", "BF16": ml_dtypes.bfloat16}
TYPES |= {f"{name}{8 * n}": f"{kind}{n}" for name, kind in (("INT", "i"), ("UINT", "u")) for n in (1, 2, 4, 8)}
NAMES = {np.dtype(dtype): name for name, dtype in TYPES.items()}
LENGTH = "inference-header-content-length"
TABLE = random(10, 4)
LOOKUP = model([node("Gather", "table x")], [port("x", ["n"], np.int64)], weights={"table": TABLE})


class Call:
    """One request. Its body is bytes, an object for JSON, or an iterator of chunks."""

    def __init__(self, app, path, body=None, headers=None):
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = ({"content-length": len(body)} if isinstance(body, bytes) else {}) | (headers or {})
        self.chunks = iter([body or b""] if isinstance(body, bytes | None) else body)
        self.bytes_read, self.status, self.body = 0, None, b""
        self.left, self.spoke = asyncio.Event(), asyncio.Event()
        scope = {
            "method": "GET" if body is None else "POST",
            "path": path if path.startswith("/") else f"/v2/models/model/{path}",
            "headers": [(name.encode(), str(value).encode()) for name, value in headers.items()],
        }
        self.task = asyncio.create_task(app(scope, self.receive, self.send))

    def __await__(self):
        yield from asyncio.wait_for(self.task, 60).__await__()
        return self

    async def receive(self):
        chunk = next(self.chunks, None) if self.chunks else ...
        if chunk is ...:  # the client sends no more
            await self.left.wait()
            return {"type": "http.disconnect"}
        self.chunks = None if chunk is None else self.chunks
        self.bytes_read += len(chunk or b"")
        return {"type": "http.request", "body": chunk or b"", "more_body": chunk is not None}

    async def send(self, message):
        if "status" in message:
            self.status = message["status"]
            self.headers = {name.decode(): value.decode() for name, value in message["headers"]}
        else:
            self.body += message["body"]
            self.spoke.set()

    @property
    def json(self):
        return json.loads(self.body[: int(self.headers.get(LENGTH, len(self.body)))])

    @property
    def events(self):
        return [json.loads(event.removeprefix(b"data: ")) for event in self.body.split(b"\n\n")[:-1]]

    @property
    def outputs(self):
        assert self.status == 200, self.body
        arrays, rest = [], self.body[int(self.headers.get(LENGTH, len(self.body))) :]
        for entry in self.json["outputs"]:
            size, dtype = entry.get("parameters", {}).get("binary_data_size", 0), TYPES[entry["datatype"]]
            values = np.array(entry["data"], dtype) if "data" in entry else np.frombuffer(rest[:size], dtype)
            arrays.append(values.reshape(entry["shape"]))
            rest = rest[size:]
        assert not rest
        return arrays

    def was_refused(self, status, cause):
        assert self.status == status and cause in self.json["error"], (self.status, self.body)
        assert b"model.onnx" not in self.body


def tensor(array, name="x", **changes):
    return {
        "name": name,
        "datatype": NAMES[array.dtype],
        "shape": array.shape,
        "data": array.ravel().tolist(),
    } | changes


def binary(**feed):
    inputs = [tensor(x, name, parameters={"binary_data_size": x.nbytes}) for name, x in feed.items()]
    inputs = [{key: value for key, value in entry.items() if key != "data"} for entry in inputs]
    text = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    return text + b"".join(x.tobytes() for x in feed.values()), {LENGTH: len(text)}


def infer(app, **feed):
    return Call(app, "infer", *binary(**feed))


class Gated(Engine):
    """Notes its groups, and holds them until it is opened."""

    def __init__(self, recipe):
        super().__init__(recipe, DEVICE)
        self.groups, self.gate = [], asyncio.Event()
        self.gate.set()

    async def infer(self, feeds, wanted):
        self.groups.append(len(feeds))
        await self.gate.wait()
        return await super().infer(feeds, wanted)


@pytest.fixture
def served(save):
    """Runs `scenario(app, engine)` against a model that is served with these flags."""

    def run(proto, scenario, *words, engine=Gated):
        flags = parse([str(save("model.onnx", proto)), "--tune", "off", *words])
        recipe, protocol, _ = command.prepare(flags)
        backend = engine(recipe)
        app = App(
            protocol, backend, Capacity(1, flags.max_batch, flags.max_queue, flags.max_generations, flags.timeout)
        )
        app.has_started, app.metrics.replicas = True, 1
        result = asyncio.run(scenario(app, backend))
        assert (app.metrics.pending, app._budget.held) == (0, 0)
        return result

    return run


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.001)


async def at_once(app, engine, feeds):
    """All but the first two wait in the queue together."""
    engine.gate.clear()
    calls = [infer(app, **feed) for feed in feeds]
    await until(lambda: app.metrics.pending == len(calls))
    engine.gate.set()
    return [await call for call in calls]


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


def test_a_large_body_is_refused_before_it_is_read(served):
    async def scenario(app, engine):
        zeros, headers = iter(lambda: bytes(4096), None), {LENGTH: 2}
        call = await Call(app, "infer", zeros, headers | {"content-length": 1 << 40})
        call.was_refused(413, "limit of 1048576 bytes")
        assert call.bytes_read == 0
        for fields, most in ((headers, 1 << 20), ({}, 1 << 18)):
            call = await Call(app, "infer", zeros, fields)
            call.was_refused(413, f"limit of {most} bytes")
            assert call.bytes_read == most + 4096
        (await Call(app, "infer", zeros, {LENGTH: 1 << 19})).was_refused(413, "JSON is past")
        packed = gzip.compress(bytes(16 << 20))
        call = await Call(app, "infer", [packed[:4096], packed[4096:]], headers | {"content-encoding": "gzip"})
        call.was_refused(413, "limit of 1048576 bytes")
        assert call.bytes_read == 4096
        for shape in ([1 << 40], [1 << 62, 0], [10**30]):
            call = await Call(app, "infer", {"inputs": [tensor(np.float32([]), shape=shape)]})
            call.was_refused(413, "of shape")

    served(identity(), scenario, "--max-body-bytes", "1M")


def test_a_small_request_cannot_ask_for_huge_memory(served):
    proto = model([node("Expand", "one x")], [port("x", [2], np.int64)], weights={"one": np.float32([[1]])})

    async def scenario(app, engine):
        before = peak()
        (await infer(app, x=np.array([100_000, 100_000]))).was_refused(400, "max_tensor_bytes")
        assert peak() - before < 100 << 20
        stats = DEVICE.memory()
        DEVICE.set_memory_limit(stats.reserved + (64 << 20))
        try:
            (await infer(app, x=np.array([30_000, 30_000]))).was_refused(413, "too much memory")
        finally:
            DEVICE.set_memory_limit(stats.limit)
        (await infer(app, x=np.array([1000, 1000]))).was_refused(413, "outputs take 4000000 bytes")
        (await Call(app, "infer", {"inputs": [tensor(np.array([300, 300]))]})).was_refused(413, "ask for binary")
        assert (await infer(app, x=np.array([300, 300]))).outputs[0].sum() == 90_000
        assert (await Call(app, "infer", {"inputs": [tensor(np.array([200, 200]))]})).outputs[0].sum() == 40_000

    served(proto, scenario, "--max-body-bytes", "1M")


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


def test_a_request_that_fails_is_freed_without_the_collector(served):
    async def scenario(app, engine):
        feeds, queue = [], app._batcher.infer
        app._batcher.infer = lambda feed, wanted: feeds.append(weakref.ref(feed["x"])) or queue(feed, wanted)
        (await infer(app, x=np.array([99]))).was_refused(400, "index")
        engine.gate.clear()
        gone, late = infer(app, x=np.array([1])), infer(app, x=np.array([2]))
        await until(lambda: len(feeds) == 3)
        gone.left.set()
        (await late).was_refused(504, "no result")
        engine.gate.set()
        await until(lambda: not any(feed() is not None for feed in feeds))

    gc.disable()
    try:
        served(LOOKUP, scenario, "--timeout", "1")
    finally:
        gc.enable()


def test_answers_that_nobody_reads_are_bounded(served):
    proto = model([node("Expand", "one x")], [port("x", [1], np.int64)], weights={"one": np.float32([1])})

    class Slow(Call):
        async def send(self, message):
            await super().send(message)
            if self.status == 200:
                await self.left.wait()

    async def scenario(app, engine):
        engine.gate.clear()
        calls = [Slow(app, "infer", *binary(x=np.array([1024]))) for _ in range(60)]
        await until(lambda: app.metrics.pending == len(calls))
        engine.gate.set()
        await until(lambda: all(call.status for call in calls))
        assert 16 <= sum(call.status == 200 for call in calls) <= 32
        assert {call.status for call in calls} == {200, 503}
        assert (await Call(app, "/v2/health/live")).status == 200
        for call in calls:
            call.left.set()
            await call

    served(proto, scenario, "--max-body-bytes", "4K")


def test_few_large_bodies_are_parsed_at_once(served):
    async def scenario(app, engine):
        read, active, counts = app._protocol.read_request, [], []

        def watched(*given):
            active.append(1)
            time.sleep(0.02)
            counts.append(len(active))
            active.pop()
            return read(*given)

        app._protocol.read_request = watched
        for call in [infer(app, x=random(1 << 15)) for _ in range(6)]:
            assert (await call).status == 200
        assert max(counts) <= 2

    served(identity(), scenario)


def test_a_full_queue_refuses_and_a_client_that_leaves_makes_room(served):
    async def scenario(app, engine):
        engine.gate.clear()
        calls = [infer(app, x=np.array([n])) for n in range(4)]
        await until(lambda: app.metrics.pending == 4)
        refused = await infer(app, x=np.array([0]))
        refused.was_refused(503, "queue is full")
        assert refused.bytes_read == 0
        for gone in (calls[0], calls[3]):  # one is under way, and one waits
            gone.left.set()
            await gone
        late = infer(app, x=np.array([9]))
        await until(lambda: app.metrics.pending == 3)
        engine.gate.set()
        for index, call in ((1, calls[1]), (2, calls[2]), (9, late)):
            np.testing.assert_array_equal((await call).outputs[0], TABLE[[index]])
        assert sum(engine.groups) == 4

    served(LOOKUP, scenario, "--max-queue", "4")


def test_stalled_bodies_are_bounded_in_bytes_and_in_time(served):
    async def scenario(app, engine):
        calls = [Call(app, "infer", [bytes(1024), ...], {LENGTH: 2}) for _ in range(17)]
        (await calls.pop()).was_refused(503, "hold 16384 bytes")
        for call in calls:
            (await call).was_refused(408, "did not arrive")
        engine.gate.clear()
        (await infer(app, x=np.array([1]))).was_refused(504, "no result within 0.2 s")

    served(LOOKUP, scenario, "--max-body-bytes", "1K", "--timeout", "0.2")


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


def test_an_engine_file_gives_the_defaults(rabbet, save, tmp_path):
    source, path = save("model.onnx", identity(["n", "length"])), str(tmp_path / "built.rabbet")
    built = rabbet("build", source, "--device", "cpu", "--precision", "f16", "--shape", "2x7", "--out", path)
    assert built.returncode == 0, built.stderr
    for words, precision, shape in (([], "f16", (2, 7)), (["--precision", "f32", "--shape", "x=1x5"], "f32", (1, 5))):
        recipe, protocol, _ = command.prepare(parse([path, *words]))
        assert (recipe.load(DEVICE)._options["precision"], recipe.shapes) == (precision, {"x": shape})
        assert protocol.name == "built" and not Engine(recipe, DEVICE).warnings


def test_the_program_hands_its_flags_over(rabbet):
    assert "--max-batch" in rabbet.succeeds("serve", "--help")
    assert "--replicas: 0 is not between" in rabbet.refuses("serve", "model.onnx", "--replicas", "0", status=2)


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        ("", 2, "required: MODEL; see `rabbet serve --help`"),
        ("model.onnx --port 70000", 2, "--port: 70000 is not between 0 and 65535"),
        ("model.onnx --timeout 0", 2, "positive number"),
        ("model.onnx --device tpu", 2, "but got 'tpu'"),
        ("model.onnx --port {busy}", 1, "cannot listen on 127.0.0.1, port {busy}: Address already in use"),
        ("absent.onnx --port 0", 1, "absent.onnx: cannot open"),
        ("odd.onnx --port 0", 1, "unsupported operator: Odd"),
        ("model.onnx --port 0 --shape 1x3", 1, "input 'x' expects [-1, 3, 16, 16], but got [1, 3]"),
        ("model.onnx --port 0 --device cuda:99", 1, "cuda:99"),
        ("model.onnx --port 0", 1, "install the extra rabbet[serve]"),
    ],
)
def test_a_bad_start_gets_one_line(python, save, words, status, cause):
    save("odd.onnx", model([node("Odd", "x")], [port("x")]))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        words, cause = (text.format(busy=taken.getsockname()[1]) for text in (words, cause))
        said = python(f"""import sys
from rabbet._serving.command import main
sys.stderr, sys.modules["ray"] = sys.stdout, None
print(main({words.split()}))""")
    line, returned = said.splitlines()
    assert line.startswith("rabbet: ") and cause in line and int(returned) == status
