"""The routes, as an ASGI application."""

import asyncio
import contextlib
import json
import logging
import re
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from .._core import version
from . import metrics
from .batcher import Batcher
from .exchange import CLIENT_LEFT, Budget, Exchange, Message, Receive, Send
from .messages import Backend, Prompt, Refusal
from .protocol import JSON_LENGTH, VERSION, Protocol, Request
from .tensors import brief

T = TypeVar("T")

MODEL_PATH = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?(?:/(ready|infer|generate|generate_stream))?")
SERVER_PATHS = {"/v2": "server", "/v2/health/live": "live", "/v2/health/ready": "ready", "/metrics": "metrics"}
WORK = ("infer", "generate", "generate_stream")
LARGEST_BODIES_HELD = 16
ANSWER_BUDGETS = 2  # so that requests that wait cannot take the room for the answers
SMALL_BYTES = 1 << 16  # less than this is not worth a thread

log = logging.getLogger(__name__)
threads = ThreadPoolExecutor(2)  # few, since JSON takes many times its length while it is parsed


@dataclass
class Capacity:
    replicas: int
    max_batch: int
    max_queue: int
    max_generations: int  # on each replica
    timeout: float


class App:
    """It is ready while `metrics.replicas` is positive, which is for its owner to keep up to date."""

    def __init__(self, protocol: Protocol, backend: Backend, capacity: Capacity) -> None:
        self.metrics = metrics.Metrics()
        self.has_started = False
        self.is_down = False  # no replica runs, and a new one has failed
        self._protocol, self._backend, self._capacity = protocol, backend, capacity
        self._batcher = Batcher(backend, capacity.replicas, capacity.max_batch, self.metrics)
        self._generations = asyncio.Semaphore(capacity.replicas * capacity.max_generations)
        self._budget = Budget(LARGEST_BODIES_HELD * protocol.most_bytes)

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        start, route, status = time.perf_counter(), "", 200
        with contextlib.closing(Exchange(scope, receive, send, self._budget, self._capacity.timeout)) as exchange:
            try:
                route = self._route(exchange.path)
                await self._handle(route, exchange)
            except Exception as error:
                status = await self._fail(route, exchange, error)
                # These form cycles with tasks and futures, which would keep the tensors until the collector runs.
                error.__traceback__ = error.__context__ = error.__cause__ = None
        if route in WORK:
            self.metrics.record(route, status, time.perf_counter() - start)

    def _route(self, path: str) -> str:
        if path in SERVER_PATHS:
            return SERVER_PATHS[path]
        if not (match := MODEL_PATH.fullmatch(path)):
            raise Refusal(404, f"there is no route {brief(path)}")
        if match[1] != self._protocol.name:
            raise Refusal(404, f"there is no model {brief(match[1])}: this server has '{self._protocol.name}'")
        if match[2] not in (None, VERSION):
            raise Refusal(404, f"the model has no version {brief(match[2])}, only {VERSION}")
        return match[3] or "model"

    async def _handle(self, route: str, exchange: Exchange) -> None:
        if exchange.method != method_of(route):
            raise Refusal(405, f"this route takes {method_of(route)}, not {brief(exchange.method)}")
        match route:
            case "live":
                await exchange.respond_json({"live": not self.is_down}, 503 if self.is_down else 200)
            case "ready":
                is_ready = self.has_started and self.metrics.replicas > 0
                await exchange.respond_json({"ready": is_ready}, 200 if is_ready else 503)
            case "server":
                extensions = ["binary_tensor_data", "generate"]
                await exchange.respond_json({"name": "rabbet", "version": version(), "extensions": extensions})
            case "model":
                await exchange.respond_json(self._protocol.metadata)
            case "metrics":
                await exchange.respond(200, {"content-type": metrics.CONTENT_TYPE}, [self.metrics.text().encode()])
            case "infer":
                request = await self._read(exchange, self._protocol.read_request)
                await exchange.while_connected(self._infer(exchange, request))
            case _:
                request_id, prompt = await self._read(exchange, self._protocol.read_prompt)
                exchange.hold(sum(x.nbytes for x in (prompt.ids, *prompt.options["inputs"].values())))
                answer = self._generate if route == "generate" else self._stream
                await exchange.while_connected(answer(exchange, self._protocol.heading(request_id), prompt))

    async def _fail(self, route: str, exchange: Exchange, error: Exception) -> int:
        if isinstance(error, Refusal) and error.status != 500:
            status, message = error.status, error.message
        elif isinstance(error, TimeoutError):
            status, message = 504, f"there was no result within {self._capacity.timeout:g} s"
        else:
            log.error("a request failed: %s", error, exc_info=None if isinstance(error, Refusal) else error)
            status, message = 500, "the server failed; its standard error says why"
        with contextlib.suppress(Refusal):  # from a client that does not read
            if exchange.status is None:
                headers = {405: {"allow": method_of(route)}, 503: {"retry-after": "1"}}.get(status, {})
                await exchange.respond_json({"error": message}, status, **headers)
            elif route == "generate_stream" and status != CLIENT_LEFT:
                await exchange.write(event({"error": message}), last=True)
        return status

    async def _read(self, exchange: Exchange, parse: Callable[[bytearray, int | None], T]) -> T:
        self._check_room()
        json_length, most = self._protocol.json_length(exchange.headers.get(JSON_LENGTH))
        body = await exchange.read(most, " for JSON: send binary data" if json_length is None else "")
        return await aside(len(body), lambda: parse(body, json_length))

    def _check_room(self) -> None:
        if not self.has_started:
            raise Refusal(503, "the model is still loading")
        if self.is_down:
            raise Refusal(503, "no replica can start; the server's standard error says why")
        if self.metrics.pending >= self._capacity.max_queue:
            raise Refusal(503, f"the queue is full: {self.metrics.pending} requests wait or run")

    @contextlib.contextmanager
    def _place_in_queue(self) -> Iterator[None]:
        self._check_room()
        self.metrics.pending += 1
        try:
            yield
        finally:
            self.metrics.pending -= 1

    async def _infer(self, exchange: Exchange, request: Request) -> None:
        given = sum(x.nbytes for x in request.feed.values())
        exchange.hold(given)
        with self._place_in_queue():
            async with asyncio.timeout(self._capacity.timeout):
                results = await self._batcher.infer(request.feed, request.wanted)
        size = sum(x.nbytes for x in results)
        exchange.hold(given + size, ANSWER_BUDGETS)
        text, raw = await aside(size, lambda: self._protocol.write_response(request, results))
        exchange.hold(given + size + len(text), ANSWER_BUDGETS)
        binary = {"content-type": "application/octet-stream", JSON_LENGTH: len(text)}
        await exchange.respond(200, binary if raw else {"content-type": "application/json"}, [text, *raw])

    async def _tokens(self, prompt: Prompt) -> AsyncGenerator[int, None]:
        with self._place_in_queue():
            async with asyncio.timeout(self._capacity.timeout):
                await self._generations.acquire()
            try:
                async with contextlib.aclosing(self._backend.generate(prompt)) as steps:
                    while True:
                        async with asyncio.timeout(self._capacity.timeout):
                            tokens = await anext(steps, None)
                        if tokens is None:
                            return
                        for token in tokens:
                            if isinstance(token, Refusal):
                                raise token
                            self.metrics.tokens += 1
                            yield token
            finally:
                self._generations.release()

    async def _generate(self, exchange: Exchange, heading: dict[str, Any], prompt: Prompt) -> None:
        async with asyncio.timeout(self._capacity.timeout):
            tokens = [token async for token in self._tokens(prompt)]
        await exchange.respond_json(heading | {"output_ids": tokens})

    async def _stream(self, exchange: Exchange, heading: dict[str, Any], prompt: Prompt) -> None:
        async with contextlib.aclosing(self._tokens(prompt)) as tokens:
            token = await anext(tokens, None)  # before the status, so that a bad prompt gets its own
            await exchange.start(200, {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"})
            while token is not None:
                await exchange.write(event(heading | {"output_ids": [token]}))
                token = await anext(tokens, None)
        await exchange.write(b"", last=True)


def method_of(route: str) -> str:
    return "POST" if route in WORK else "GET"


def event(document: object) -> bytes:
    return f"data: {json.dumps(document)}\n\n".encode()


async def aside(size: int, work: Callable[[], T]) -> T:
    """Work on so many bytes, off the event loop if they are many."""
    return work() if size < SMALL_BYTES else await asyncio.wrap_future(threads.submit(work))
