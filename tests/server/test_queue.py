"""Waiting, cancelling, and failures in mid-answer."""

import threading
from contextlib import closing

import openai
import pytest
from support.processes import wait_until
from support.serving import CHAT, COMPLETIONS, HELLO, PATIENCE, in_thread

from pumice.errors import DeviceError
from pumice.llm import load
from pumice.llm.server import worker
from pumice.llm.server.engine import Engine
from pumice.llm.server.worker import Worker


class Pause:
    """Holds the model inside its first step of a kind, and counts such steps."""

    def __init__(self, script, kind):
        self.steps = 0
        self.over = threading.Event()
        self._kind = kind
        script.step = self._step

    def _step(self, kind):
        if kind == self._kind:
            self.steps += 1
            assert self.over.wait(PATIENCE)


def test_requests_wait_in_order_up_to_the_bound_and_then_get_429(client, script):
    def enqueue(token, waiting):
        connection = client.begin(COMPLETIONS, {"prompt": [token]})
        wait_until(lambda: pause.steps and client.health()["waiting"] == waiting)
        return connection

    pause = Pause(script, "prefill")
    running, leaving, staying = enqueue(5, 0), enqueue(6, 1), enqueue(7, 2)
    assert client.health()["busy"]
    with pytest.raises(openai.RateLimitError, match="queue of 2") as refused:
        client.chat(stream=True)
    assert refused.value.response.headers["retry-after"] == "1"

    leaving.close()
    wait_until(lambda: client.health()["waiting"] == 1)
    late = enqueue(8, 2)
    pause.over.set()
    for connection in (running, staying, late):
        with closing(connection):
            assert connection.getresponse().status == 200
    assert script.prompts == [[5], [7], [8]]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", ["prefill", "decode"])
def test_a_disconnect_cancels_at_the_next_step(kind, stream, client, script, monkeypatch):
    def cancel(self, job, cancel=Worker.cancel):
        cancel(self, job)
        if pause.steps:  # or it is the end of an earlier request
            pause.over.set()

    script.say("1234567890")
    body = {"messages": [{"role": "user", "content": "7" * 900}], "stream": stream}
    pause = Pause(script, kind)
    monkeypatch.setattr(Worker, "cancel", cancel)
    with closing(client.begin(CHAT, body)):
        wait_until(lambda: pause.steps)
    wait_until(lambda: not client.health()["busy"])
    assert pause.over.is_set() and pause.steps == 1
    # The control: a client that stays takes more steps.
    with closing(client.begin(CHAT, body)) as connection:
        assert b"finish_reason" in connection.getresponse().read()
    assert pause.steps >= 5


def test_a_client_that_leaves_in_mid_body_is_no_error(client, script, caplog):
    with client.connect() as connection:
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{"
        )
    assert client.chat().choices[0].message.content == "hi"
    assert len(script.prompts) == 1 and not caplog.records


@pytest.mark.parametrize("failure", [DeviceError("the job timed out"), KeyError("a bug")])
def test_an_error_has_its_status_before_the_first_token_and_is_an_event_after(
    failure, client, script
):
    def fail_in(wanted):
        def step(kind):
            if kind == wanted:
                raise failure

        script.step = step

    script.say("12")
    for kind, stream in (("prefill", False), ("prefill", True), ("decode", False)):
        fail_in(kind)
        with pytest.raises(openai.InternalServerError):
            client.chat(stream=stream)
    chunks = []
    with pytest.raises(openai.APIError, match=r"timed out|KeyError"):
        chunks += client.chat(stream=True)
    assert [(c.choices[0].delta.content, c.choices[0].finish_reason) for c in chunks] == [
        ("", None),
        ("1", None),
    ]
    fail_in("nothing")
    assert client.chat().choices[0].message.content == "12"


@pytest.mark.parametrize("fault", ["timeouts", "foreign_resets"])
def test_after_a_device_fault_the_next_request_succeeds(fault, tiny_llama, npu):
    body = {"messages": HELLO, "max_tokens": 4}
    with in_thread(load(tiny_llama, device=npu)) as client:
        expected = client.send(CHAT, body)[1]["choices"]
        setattr(npu._machine.faults, fault, 1)
        status, answer = client.send(CHAT, body)
        assert getattr(npu._machine.faults, fault) == 0
        if status == 200:
            assert answer["choices"] == expected
        else:
            assert (status, answer["error"]["code"]) == (500, "device_error")
        assert client.health()["status"] == "ok"
        assert client.send(CHAT, body)[1]["choices"] == expected


def test_health_reports_a_device_that_has_stopped(tiny_llama, npu):
    with in_thread(load(tiny_llama, device=npu)) as client:
        npu._machine.faults.wedged = True
        for stream in (False, True):
            status, body = client.send(CHAT, {"messages": HELLO, "stream": stream})
            assert (status, body["error"]["code"]) == (503, "device_error")
        status, body = client.send("/health", method="GET")
        assert (status, body["status"]) == (503, "stopped") and body["error"]["message"]


def test_health_notices_a_device_that_comes_back(client, script, monkeypatch):
    def fail(kind):
        raise DeviceError("busy")

    monkeypatch.setattr(worker, "_EXAMINE_SECONDS", 0.01)
    script.step = fail
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "examine_device", lambda self: "busy")
        assert client.send(CHAT, {"messages": HELLO})[0] == 503
        assert client.health()["status"] == "stopped"
    wait_until(lambda: client.health()["status"] == "ok")
