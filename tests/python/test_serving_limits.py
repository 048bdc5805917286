"""`rabbet serve` without Ray: what bounds its memory, its queue and its time."""

import gc
import gzip
import time
import weakref

import numpy as np

from onnx_models import identity, model, node, port, random
from process_memory import peak
from serving_harness import DEVICE, LENGTH, LOOKUP, TABLE, Call, binary, infer, tensor, until
from serving_harness import served as served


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
