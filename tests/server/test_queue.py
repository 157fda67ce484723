"""Waiting, cancelling, and failures in mid-answer."""

import json
import tempfile
import threading
from contextlib import ExitStack, closing

import numpy as np
import openai
import pytest
from support.daemons import Daemon
from support.processes import wait_until
from support.serving import CHAT, COMPLETIONS, HELLO, PATIENCE, in_process, in_thread

from pumice.errors import DeviceError, ModelError
from pumice.llm import load
from pumice.llm.engine.runner import Runner
from pumice.llm.model import engine_of
from pumice.server.worker import Worker


class Pause:
    """Holds the model inside its first step of a kind, and counts such steps."""

    def __init__(self, script, kind):
        self.steps = 0
        self.over = threading.Event()
        self._kind = kind
        script.before = self._step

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


def test_a_second_client_does_not_wait_for_the_first_ones_answer(tiny_llama):
    long = {"prompt": [5], "max_tokens": 1000, "ignore_eos": True, "stream": True}
    with load(tiny_llama, device="emulator") as model, in_thread(model) as client:
        expected = client.complete([6], max_tokens=3).choices
        runner, gate, sizes = engine_of(model).runner, threading.Event(), []

        def run(parts, run=runner.run):
            sizes.append(len(parts))
            if len(sizes) == 5:
                assert gate.wait(PATIENCE)
            return run(parts)

        runner.run = run
        with closing(client.begin(COMPLETIONS, long)) as first:
            assert first.getresponse().status == 200
            with closing(client.begin(COMPLETIONS, {"prompt": [6], "max_tokens": 3})) as second:
                wait_until(lambda: client.server.table.rows[0].worker.load == 2)
                assert client.health()["waiting"] == 0
                gate.set()
                assert json.load(second.getresponse())["choices"][0]["text"] == expected[0].text
            assert 2 in sizes[5:9]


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

        script.before = step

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


def test_health_fails_while_the_model_does_though_the_device_works(client, script):
    def fail(kind):
        raise ModelError("non-finite logits")

    script.before = fail
    assert client.send(CHAT, {"messages": HELLO})[0] == 503
    assert client.health()["error"]["message"] == "non-finite logits"
    script.before = lambda kind: None
    wait_until(lambda: client.health()["status"] == "ok")


def test_health_knows_of_damaged_weights_before_any_request(tiny_llama, monkeypatch):
    run = Runner.run
    monkeypatch.setattr(Runner, "run", lambda *given: [x * np.nan for x in run(*given)])
    with load(tiny_llama, device="cpu") as model, in_thread(model, api_key="key") as client:
        status, body = client.send("/health", method="GET", headers={"Authorization": "Bearer key"})
        assert status == 503 and "non-finite" in body["error"]["message"]
        assert "non-finite" not in client.health()["error"]["message"]


def test_it_outlives_its_daemon(tiny_llama):
    def answer():
        status, body = client.send(CHAT, {"messages": HELLO, "max_tokens": 3})
        return body["choices"] if status == 200 else status

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        path = f"{folder}/socket"
        with Daemon(path=path):
            server = in_process(tiny_llama, "--device", "daemon", env={"PUMICE_SOCKET": path})
            client = stack.enter_context(server)
            expected = answer()
            assert expected[0]["message"]
        wait_until(lambda: client.send("/health", method="GET")[0] == 503)
        assert answer() == 503
        with Daemon(path=path):
            wait_until(lambda: client.health()["status"] == "ok")
            assert answer() == expected
            wait_until(lambda: client.health()["status"] == "ok")
        # This time nobody asks while it is away.
        with Daemon(path=path):
            assert answer() == expected
        assert "Traceback" not in client.log()
