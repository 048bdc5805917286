"""The HTTP server that passes requests to the application."""

import asyncio
import contextlib
import socket
import threading
from collections.abc import Iterator

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from .app import App

GRACE_S = 10  # for the requests under way at the end
IDLE_S = 75  # longer than load balancers keep theirs


class Connection(H11Protocol):  # which bounds the size of headers
    """uvicorn times only the silence after a response, so a client that never ended its headers would stay for good."""

    def connection_made(self, transport: asyncio.Transport) -> None:
        super().connection_made(transport)
        self._idle = self.loop.call_later(IDLE_S, self._close_if_idle)

    def on_response_complete(self) -> None:
        self._idle.cancel()
        self._idle = self.loop.call_later(IDLE_S, self._close_if_idle)
        super().on_response_complete()

    def connection_lost(self, error: Exception | None) -> None:
        self._idle.cancel()
        super().connection_lost(error)

    def _close_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()


@contextlib.contextmanager
def answering(app: App, listener: socket.socket) -> Iterator[None]:
    """HTTP on a thread of its own, so that health checks get an answer while the replicas tune."""
    config = uvicorn.Config(
        app,
        http=Connection,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="critical",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=IDLE_S,
        timeout_graceful_shutdown=GRACE_S,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener.dup()],), daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()
