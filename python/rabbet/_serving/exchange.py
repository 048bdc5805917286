"""One HTTP request and its response, over ASGI, within bounds on time and memory."""

import asyncio
import json
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .messages import Refusal
from .tensors import brief

Message = Mapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

PIECE = 1 << 20
WINDOWS = {"gzip": zlib.MAX_WBITS | 16, "deflate": zlib.MAX_WBITS}
CLIENT_LEFT = 499  # as nginx counts it


@dataclass
class Budget:
    """The bytes that all requests and responses hold together."""

    most: int
    held: int = 0


class Exchange:
    def __init__(self, scope: Message, receive: Receive, send: Send, budget: Budget, timeout: float) -> None:
        self.method: str = scope["method"]
        self.path: str = scope["path"]
        self.headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        self.status: int | None = None  # until the response starts
        self._receive, self._send, self._budget, self._timeout = receive, send, budget, timeout
        self._held = 0

    def close(self) -> None:
        self.hold(0)

    def hold(self, size: int, budgets: int = 1) -> None:
        """From now on, this exchange counts for so many bytes. It is refused if all then hold too many."""
        if size > self._held and (others := self._budget.held - self._held) + size > budgets * self._budget.most:
            raise Refusal(503, f"the queue is full: other requests hold {others} bytes")
        self._budget.held += size - self._held
        self._held = size

    async def read(self, most: int, advice: str) -> bytearray:
        """The body, which is refused as soon as it is known to be too large, as sent or unpacked."""
        too_large = f"the body is past the limit of {most} bytes{advice}"
        if int(self.headers.get("content-length", 0)) > most:
            raise Refusal(413, too_large)
        encoding = self.headers.get("content-encoding", "identity").lower()
        if encoding != "identity" and encoding not in WINDOWS:
            raise Refusal(415, f"Content-Encoding must be gzip or deflate, but is {brief(encoding)}")
        pieces = self._pieces(most, too_large)
        body = bytearray()
        try:
            async with asyncio.timeout(self._timeout):
                async for piece in pieces if encoding == "identity" else unpacked(pieces, encoding):
                    if len(body) + len(piece) > most:
                        raise Refusal(413, too_large)
                    self.hold(len(body) + len(piece))
                    body += piece
        except TimeoutError:
            raise Refusal(408, f"the body did not arrive within {self._timeout:g} s") from None
        return body

    async def _pieces(self, most: int, too_large: str) -> AsyncIterator[bytes]:
        while (message := await self._receive())["type"] == "http.request":
            if (most := most - len(message["body"])) < 0:
                raise Refusal(413, too_large)
            yield message["body"]
            if not message["more_body"]:
                return
        raise Refusal(CLIENT_LEFT, "the client left")

    async def while_connected(self, work: Coroutine[Any, Any, None]) -> None:
        """Cancels the work if the client leaves. The body must have been read."""
        working, leaving = asyncio.create_task(work), asyncio.ensure_future(self._receive())
        try:
            await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            if working.cancel():
                await asyncio.wait([working])
        if working.cancelled():
            raise Refusal(CLIENT_LEFT, "the client left")
        working.result()

    async def start(self, status: int, headers: Mapping[str, object]) -> None:
        self.status = status
        fields = [(name.encode(), str(value).encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": fields})

    async def write(self, data: bytes, last: bool = False) -> None:
        try:
            async with asyncio.timeout(self._timeout):
                await self._send({"type": "http.response.body", "body": data, "more_body": not last})
        except TimeoutError:
            raise Refusal(CLIENT_LEFT, "the client does not read") from None

    async def respond(self, status: int, headers: Mapping[str, object], parts: Sequence[bytes | memoryview]) -> None:
        size = sum(map(len, parts))
        await self.start(status, {**headers, "content-length": size})
        if size <= PIECE:
            return await self.write(b"".join(parts), last=True)
        for part in parts:
            for start in range(0, len(part), PIECE):
                await self.write(bytes(part[start : start + PIECE]))
        await self.write(b"", last=True)

    async def respond_json(self, document: object, status: int = 200, **headers: str) -> None:
        await self.respond(status, {"content-type": "application/json", **headers}, [json.dumps(document).encode()])


async def unpacked(pieces: AsyncIterator[bytes], encoding: str) -> AsyncIterator[bytes]:
    stream = zlib.decompressobj(WINDOWS[encoding])
    try:
        async for piece in pieces:
            while data := stream.decompress(piece, PIECE):
                yield data
                piece = stream.unconsumed_tail
                await asyncio.sleep(0)  # a few bytes may unpack to many, and others wait
            if stream.unused_data:
                break
    except zlib.error as error:
        raise Refusal(400, f"the body is not valid {encoding} data: {error}") from None
    if not stream.eof or stream.unused_data:
        raise Refusal(400, f"the body's {encoding} data is cut short, or has more bytes after it")
