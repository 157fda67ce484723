"""Several models: their names, loading on demand, making room, and what /metrics counts."""

import shutil
import socket
import threading
from contextlib import closing, contextmanager

import pytest
from prometheus_client.parser import text_string_to_metric_families
from support import models
from support.processes import wait_until
from support.serving import CHAT, HELLO, PATIENCE, Script, in_process, in_thread, served

from pumice.errors import ModelError, OutOfMemoryError
from pumice.llm import load
from pumice.server import table
from pumice.server.app import BODIES
from pumice.server.writer import Writer

GIGABYTE = 10**9


class Machine:
    """Has memory for two of its three models, each of which answers with its own letter."""

    def __init__(self, loaded):
        self.held, self.loads, self.rows, self.scripts = set(), [], [], {}
        self.before = lambda name: None
        for name, model in zip("abc", loaded, strict=True):
            self.scripts[name] = Script(model)
            self.scripts[name].say(name)
            row = served(model, f"org/{name.upper()}")
            row.card = row.card._replace(memory=GIGABYTE)
            row.open = lambda name=name, model=model: self._open(name, model)
            self.rows.append(row)

    @contextmanager
    def _open(self, name, model):
        self.before(name)
        assert len(self.held) < 2
        self.loads.append(name)
        self.held.add(name)
        yield Writer(model)
        self.held.remove(name)

    def available(self, system):
        return (2.5 - len(self.held)) * GIGABYTE, "machine"


@pytest.fixture
def machine(tiny_llama, monkeypatch):
    machine = Machine([load(tiny_llama, device="cpu") for _ in "abc"])
    monkeypatch.setattr(table, "available_memory", machine.available)
    return machine


def ask(client, name):
    status, body = client.send(CHAT, {"model": name, "messages": HELLO})
    return body["choices"][0]["message"]["content"] if status == 200 else body["error"]["code"]


def test_names_pick_a_model_and_nothing_else(machine, tiny_llama):
    with in_thread(machine.rows) as client:
        assert [model.id for model in client.openai.models.list()] == ["org/A", "org/B", "org/C"]
        assert client.ollama.show("c").details and client.health()["status"] == "ok"
        for name in (None, "", 5, "other", str(tiny_llama), "org/A/../A"):
            assert ask(client, name) == "model_not_found"
        assert not machine.loads and not client.ollama.ps().models
        assert [ask(client, name) for name in ("org/B", "ORG/b:latest", "a")] == ["b", "b", "a"]
    assert machine.loads == ["b", "a"] and not machine.held


@pytest.mark.parametrize(("most", "loads"), [(None, "abcb"), (1, "abacab")])
def test_the_least_recently_used_leaves(most, loads, machine):
    with in_thread(machine.rows, max_loaded=most) as client:
        assert [ask(client, name) for name in "abacab"] == [*"abacab"]
    assert machine.loads == [*loads]


def test_a_busy_model_finishes_before_it_leaves(machine):
    going = threading.Event()
    machine.scripts["a"].before = lambda kind: kind != "decode" or going.wait(PATIENCE)
    with in_thread(machine.rows, max_loaded=1) as client:
        running = client.openai.chat.completions.create(model="a", messages=HELLO, stream=True)
        later = []
        for count, name in enumerate("ba", 1):
            later.append(client.begin(CHAT, {"model": name, "messages": HELLO}))
            wait_until(lambda count=count: client.health()["waiting"] == count)
        assert machine.loads == ["a"]
        going.set()
        assert [chunk.choices[0].finish_reason for chunk in running][-1] == "stop"
        assert [each.getresponse().status for each in later] == [200, 200]
    assert machine.loads == [*"aba"]


def test_while_one_loads_the_others_answer_and_its_queue_is_bounded(machine):
    going = threading.Event()
    machine.before = lambda name: name != "b" or going.wait(PATIENCE)
    with in_thread(machine.rows, max_queue=0, parallel=1) as client:
        assert ask(client, "a") == "a"
        with closing(client.begin(CHAT, {"model": "b", "messages": HELLO})) as waiting:
            wait_until(lambda: client.health()["waiting"])
            with closing(client.begin(CHAT, {"model": "c", "messages": HELLO})):
                wait_until(lambda: client.health()["waiting"] == 2)
            wait_until(lambda: client.health()["waiting"] == 1)
            assert (ask(client, "a"), ask(client, "b")) == ("a", "queue_full")
            going.set()
            assert waiting.getresponse().status == 200
    assert machine.loads == ["a", "b"]


@pytest.mark.parametrize("error", [ModelError("damaged"), OutOfMemoryError("too large")])
def test_a_model_that_cant_load_costs_the_others_nothing(error, machine):
    def fail(name):
        raise error

    machine.rows[1].card = machine.rows[1].card._replace(memory=9 * GIGABYTE)
    with in_thread(machine.rows) as client:
        assert ask(client, "a") == "a"
        machine.before = fail
        assert (ask(client, "b"), ask(client, "a")) == ("model_not_loaded", "a")
        assert client.health()["status"] == "ok"
        machine.before = lambda name: None
        assert ask(client, "b") == "b"


def test_a_model_leaves_when_the_device_is_full_before_the_memory_is(machine):
    def fail(name):
        if machine.held:
            raise OutOfMemoryError("no addresses")

    machine.before = fail
    with in_thread(machine.rows) as client:
        assert (ask(client, "a"), ask(client, "b"), machine.held) == ("a", "b", {"b"})


def test_keep_alive(machine):
    with in_thread(machine.rows) as client:
        assert client.ollama.generate("a", keep_alive="1h30m").done_reason == "load"
        (loaded,) = client.ollama.ps().models
        now = client.ollama.chat("a", HELLO).created_at
        left = loaded.expires_at - loaded.expires_at.fromisoformat(now.replace("Z", "+00:00"))
        assert 5400 - PATIENCE < left.total_seconds() <= 5400
        assert client.ollama.chat("a", keep_alive=0).done_reason == "unload" and not machine.held
        assert client.ollama.chat("b", HELLO, keep_alive="20ms").message.content == "b"
        wait_until(lambda: not machine.held)


def test_metrics_count_requests_and_tokens(machine):
    with in_thread(machine.rows) as client:
        usage = client.openai.chat.completions.create(model="b", messages=HELLO).usage
        assert client.send("/v1/completions", {"model": "b", "prompt": [9999]})[0] == 400
        text = client.begin("/metrics", method="GET").getresponse().read().decode()
    samples = [x for family in text_string_to_metric_families(text) for x in family.samples]
    values = {(x.name.removeprefix("pumice_"), *x.labels.values()): x.value for x in samples}
    assert values["requests_total", "org/B", "200"] == values["requests_total", "org/B", "400"] == 1
    assert values["prompt_tokens_total", "org/B"] == usage.prompt_tokens
    assert values["first_token_seconds_count", "org/B"] == 1
    assert [values["model_loaded", f"org/{name}"] for name in "ABC"] == [0, 1, 0]


@pytest.mark.parametrize("key", [None, "key"])
def test_the_gate_stands_before_every_route(key, machine):
    with in_thread(machine.rows, api_key=key) as client:
        routes = {(x.path, min(x.methods)) for x in client.server.config.app.routes}
        assert {path for path, _ in routes} > {*BODIES, "/metrics", "/api/tags"}
        page = {"Origin": "http://localhost:3000"}
        large = {"Authorization": "Bearer key", "Content-Length": str(5 << 20)}
        for path, method in routes - {("/health", "GET")}:
            status, body = client.send(path, method=method, headers=page)
            assert status == (401 if key else 403)
            assert isinstance(body["error"], str) == path.startswith("/api/")
            assert client.send(path, method=method, headers=large)[0] == 413


def test_with_no_name_it_serves_the_cache_and_never_downloads(tiny_llama, tmp_path):
    for name in ("one", "two", "broken"):
        repository = tmp_path / "hub" / f"models--org--{name}"
        shutil.copytree(tiny_llama, repository / "snapshots" / ("a" * 40))
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text("a" * 40)
    models.edit_json(repository / "snapshots" / ("a" * 40) / "config.json", model_type="other")
    with socket.create_server(("127.0.0.1", 0)) as hub:
        env = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0"}
        env["HF_ENDPOINT"] = f"http://127.0.0.1:{hub.getsockname()[1]}"
        with in_process(None, "--device", "cpu", env=env) as client:
            assert [model.id for model in client.openai.models.list()] == ["org/one", "org/two"]
            assert "Leaving out org/broken" in client.log()
            assert client.ollama.generate("one", "a", options={"num_predict": 1}).model == "org/one"
            shutil.rmtree(tmp_path / "hub" / "models--org--two")
            assert ask(client, "two") == "model_not_loaded"
        hub.setblocking(False)
        with pytest.raises(BlockingIOError):
            hub.accept()


def test_an_adapter_shows_in_the_name(tiny_llama, tmp_path):
    adapter = models.save_lora(tmp_path / "tuned")
    with load(tiny_llama, device="cpu", adapter=adapter) as model, in_thread(model) as client:
        assert [model.id for model in client.openai.models.list()] == ["org/tiny+tuned"]
        assert client.openai.models.retrieve("org/tiny").id == "org/tiny+tuned"
        assert served(model, str(adapter)).card.name == str(adapter)
