"""`pumice serve` as a process: starting, ending, and memory."""

import os
import re
import signal
import socket
import sys
from contextlib import closing
from pathlib import Path

import openai
import pytest
from support.cli import assert_refused
from support.processes import wait_until
from support.serving import CHAT, COMPLETIONS, HELLO, PATIENCE, in_process

import pumice.cli
from pumice.server import listener

SLOW = """
import time
from pumice.llm.engine.runner import Runner
Runner.run = lambda *arguments, run=Runner.run: time.sleep(0.05) or run(*arguments)
"""
# uvicorn prefers this parser when it can import it.
OTHER_PARSER = "import sys, types; sys.modules['httptools'] = types.ModuleType('httptools')"
LEAKY = """
from pumice.server.worker import Worker
kept = []
Worker.submit = lambda *given, submit=Worker.submit: kept.append(submit(*given)) or kept[-1]
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_tells_the_clients_and_ends_it_cleanly(number, tiny_llama):
    with in_process(tiny_llama, "--parallel", "1", prelude=SLOW) as client:
        running = client.chat(stream=True, extra_body={"ignore_eos": True})
        with closing(client.begin(CHAT, {"messages": HELLO})) as waiting:
            wait_until(lambda: client.health()["waiting"])
            client.process.send_signal(number)
            assert waiting.getresponse().status == 503
        with pytest.raises(openai.APIError, match="shutting down"):
            list(running)
        assert client.process.wait(PATIENCE) == 0
        assert client.log().splitlines()[-1].startswith("Cancelled")
        assert "Traceback" not in client.log() and "Warning" not in client.log()


def test_a_stalled_upload_and_a_held_ctrl_c_do_not_spoil_the_end(tiny_llama):
    with in_process(tiny_llama) as client, client.connect() as stalled:
        stalled.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{")
        client.health()
        wait_until(lambda: client.process.send_signal(signal.SIGINT) or client.process.poll() == 0)
        assert "Traceback" not in client.log()


def test_the_key_and_the_bound_are_settings(tiny_llama):
    with in_process(tiny_llama, "--max-queue", "0", env={"PUMICE_API_KEY": "key"}) as client:
        assert client.send(CHAT, {"messages": HELLO})[0] == 401
        assert client.health()["max_queue"] == 0
        for _ in range(20):
            assert client.chat(max_tokens=1).model == str(tiny_llama)


def test_a_request_that_offers_http2_is_read_whatever_else_is_installed(tiny_llama):
    headers = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    with in_process(tiny_llama, "--draft", "none", prelude=OTHER_PARSER) as client:
        assert client.send(CHAT, {"messages": HELLO, "max_tokens": 1}, headers=headers)[0] == 200


def test_a_taken_port_is_refused_before_the_model_is_looked_for(run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert_refused(run("serve", "./absent", "--port", port), port, "in use", "--port")


def test_an_open_address_without_a_key_draws_a_warning(monkeypatch, capsys):
    assert [listener.is_loopback(a) for a in ("127.0.0.1", "::1", "0.0.0.0")] == [True, True, False]
    monkeypatch.setattr(listener, "is_loopback", lambda address: False)
    for flags, warns in (([], True), (["--api-key", "key"], False)):
        pumice.cli.main(["serve", "./absent", "--port", "0", *flags])
        assert ("Set --api-key" in capsys.readouterr().err) == warns


def test_a_wrong_draft_model_is_refused_at_the_start(
    tiny_llama, tool_user, monkeypatch, capsys, caplog
):
    caplog.set_level("NOTSET", "pumice.serve")  # so that the command's settings end with the test
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    flags = ["--draft", str(tiny_llama), "--port", "0", "--device", "cpu"]
    for others, cause in (([], "must be smaller"), ([str(tool_user)], "one language model")):
        assert pumice.cli.main(["serve", str(tiny_llama), *others, *flags]) == 1
        assert cause in capsys.readouterr().err


def test_an_empty_key_is_refused(capsys):
    assert pumice.cli.main(["serve", "./absent", "--port", "0", "--api-key", ""]) == 1
    assert "not empty" in capsys.readouterr().err


def test_without_the_extra_it_says_how_to_install_it(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert pumice.cli.main(["serve", "./absent", "--port", "0"]) == 1
    assert "pip install uvicorn" in capsys.readouterr().err


def growth(client, count):
    """Of resident KiB and descriptors, over requests of every kind. The device is in there too."""

    def held():
        wait_until(lambda: not client.health()["busy"])
        process = Path(f"/proc/{client.process.pid}")
        resident = re.search(r"VmRSS:\s*(\d+)", (process / "status").read_text())
        return int(resident[1]), len(os.listdir(process / "fd"))

    def ask(index):
        messages = [{"role": "user", "content": f"{index} " * (index % 23)}]
        body = {"messages": messages, "max_tokens": 3, "temperature": 1, "stream": index % 2 == 0}
        path, body, status = [
            *[(CHAT, body, 200)] * 6,
            (CHAT, body | {"max_tokens": 60, "stream": True}, None),
            (COMPLETIONS, {"prompt": [5] * 1100}, 400),
            (CHAT, b"{", 400),
        ][index % 9]
        with closing(client.begin(path, body)) as connection, connection.getresponse() as response:
            if status:
                assert response.status == status and response.read()

    for index in range(200):
        ask(index)
    before = held()
    for index in range(200, 200 + count):
        ask(index)
    return tuple(now - then for now, then in zip(held(), before, strict=True))


# The cache takes its memory as it fills, so a large one would pass for a leak.
SMALL_CACHE = ("--device", "emulator", "--cache-memory", "1M")


def test_memory_is_flat_over_500_requests(tiny_llama):
    with in_process(tiny_llama, *SMALL_CACHE) as client:
        kib, descriptors = growth(client, 500)
        assert kib < 1024 and descriptors <= 2
        assert "Traceback" not in client.log()


@pytest.mark.slow
def test_memory_would_grow_if_each_request_were_kept(tiny_llama):
    with in_process(tiny_llama, *SMALL_CACHE, prelude=LEAKY) as client:
        assert growth(client, 300)[0] > 1024
