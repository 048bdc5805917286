"""`rabbet serve`'s HTTP server on loopback, with an application that only answers."""

import asyncio
import contextlib
import http.client
import select
import socket
import time

import pytest

from rabbet._serving import connections

IDLE_S = 0.5


async def app(scope, receive, send):
    """The path says how many idle times its answer takes."""
    await asyncio.sleep(int(scope["path"][1:]) * IDLE_S)
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"2")]})
    await send({"type": "http.response.body", "body": b"ok"})


@pytest.fixture
def client(monkeypatch):
    monkeypatch.setattr(connections, "IDLE_S", IDLE_S)
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        connections.answering(app, listener),
        contextlib.closing(http.client.HTTPConnection(*listener.getsockname(), timeout=30)) as client,
    ):
        client.connect()
        yield client


def answer(client, path, **headers):
    client.request("GET", path, headers=headers)
    return client.getresponse().read()


def is_closed_while_it_sends(client, piece):
    end = time.monotonic() + 40 * IDLE_S
    try:
        while not select.select([client.sock], [], [], IDLE_S / 10)[0] and time.monotonic() < end:
            client.sock.sendall(piece)
        return time.monotonic() < end and client.sock.recv(1) == b""
    except ConnectionError:
        return True


def test_a_client_that_never_speaks_is_dropped(client):
    assert is_closed_while_it_sends(client, b"")


@pytest.mark.parametrize("earlier_requests", [0, 1])
def test_a_client_that_never_ends_its_headers_is_dropped(client, earlier_requests):
    for _ in range(earlier_requests):
        assert answer(client, "/0") == b"ok"
    client.sock.sendall(b"GET /0 HTTP/1.1\r\nHost: ")
    assert is_closed_while_it_sends(client, b"a")


def test_a_client_that_goes_on_with_its_body_after_the_answer_is_dropped(client):
    assert answer(client, "/0", **{"Content-Length": "1000000"}) == b"ok"
    assert is_closed_while_it_sends(client, b"a")


def test_a_slow_answer_keeps_its_connection(client):
    first = client.sock
    assert [answer(client, "/3"), answer(client, "/2")] == [b"ok", b"ok"]
    assert client.sock is first
