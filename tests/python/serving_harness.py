"""Calls the application of `rabbet serve` as a web server would, with a replica in this process and no Ray."""

import asyncio
import json
import os

import ml_dtypes
import numpy as np
import pytest

from onnx_models import model, node, port, random
from rabbet import Device
from rabbet._serving import command
from rabbet._serving.app import App, Capacity
from rabbet._serving.engine import Engine
from rabbet._serving.flags import parse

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
