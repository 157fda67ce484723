"""Clients that stall cost little, for a short time, and keep nobody out."""

import http.client
import select
import time
from contextlib import ExitStack, suppress

import pytest
from support.processes import wait_until
from support.serving import CHAT, HELLO

from pumice.server import connections, uploads

HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 5000\r\n\r\n"


def status(connection):
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        return response.status


def answered(sockets, seconds=0):
    return select.select(sockets, [], [], seconds)[0]


def test_a_silent_upload_times_out(client, monkeypatch):
    monkeypatch.setattr(uploads, "_SILENT_SECONDS", 0.1)
    with client.connect() as connection:
        connection.sendall(HEAD + b"{")
        assert status(connection) == 408


def test_so_does_one_that_trickles(client, monkeypatch):
    monkeypatch.setattr(uploads, "_TOTAL_SECONDS", 0.2)
    with client.connect() as connection:
        connection.sendall(HEAD)
        while not answered([connection], 0.01):
            connection.sendall(b" ")
        assert status(connection) == 408


def test_stalled_uploads_give_way_to_one_that_moves(client, script, monkeypatch):
    monkeypatch.setattr(uploads, "_TOTAL_BYTES", 8000)
    with ExitStack() as stack:
        stalled = [stack.enter_context(client.connect()) for _ in range(5)]
        for connection in stalled:
            connection.sendall(HEAD + b" " * 4000)
        wait_until(lambda: len(answered(stalled)) == 3)
        assert client.send(CHAT, {"messages": HELLO})[0] == 200
        wait_until(lambda: len(answered(stalled)) == 4)
        assert {status(each) for each in answered(stalled)} == {429}


@pytest.mark.parametrize("sent", [b"", HEAD[:40]])
def test_headers_have_a_time_limit(sent, client, monkeypatch):
    monkeypatch.setattr(connections, "_HEADER_SECONDS", 0.1)
    with client.connect() as connection, suppress(ConnectionResetError):
        connection.sendall(sent)
        assert connection.recv(1) == b""


def test_a_slow_answer_has_none(client, script, monkeypatch):
    monkeypatch.setattr(connections, "_HEADER_SECONDS", 0.5)
    script.before = lambda kind: kind == "prefill" and time.sleep(0.7)
    assert client.send(CHAT, {"messages": HELLO})[0] == 200


def test_idle_connections_give_way_to_a_new_one(client, script, monkeypatch):
    monkeypatch.setattr(connections, "_MAX_CONNECTIONS", 4)
    with ExitStack() as stack:
        idle = [stack.enter_context(client.connect()) for _ in range(10)]
        assert client.send(CHAT, {"messages": HELLO})[0] == 200
        wait_until(lambda: len(answered(idle)) == 7)
