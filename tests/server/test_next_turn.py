"""An idle model reads its last answer again, before the next turn asks for it."""

import shutil
import threading

import pytest
from support import models
from support.processes import wait_until
from support.serving import HELLO, PATIENCE, in_thread, whole

from pumice.errors import DeviceError
from pumice.llm import load
from pumice.llm.model import engine_of
from pumice.server import worker
from pumice.server.writer import Writer

RECURRENT = {
    "model_type": "qwen3_5_text",
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
TOOLS = [{"type": "function", "function": {"name": "now"}}]


@pytest.fixture(autouse=True)
def at_once(monkeypatch):
    monkeypatch.setattr(worker, "_QUIET_SECONDS", 0)


@pytest.fixture
def has_read(monkeypatch):
    done = threading.Event()

    def read_ahead(*arguments, read=Writer.read_ahead):
        read(*arguments)
        done.set()

    monkeypatch.setattr(Writer, "read_ahead", read_ahead)
    return done


@pytest.mark.parametrize("config", [{}, RECURRENT], ids=["attention", "recurrent"])
@pytest.mark.parametrize("name", ["emulator", "cpu"])
def test_the_next_turn_computes_only_what_is_new(
    name, config, has_read, tmp_path, one_torch_thread
):
    options = {"max_tokens": 70, "extra_body": {"ignore_eos": True}}
    with load(models.save_tiny_model(tmp_path, **config), "f16", name) as model:
        new = len(model._folder.tokenizer.encode_rendered("7</s><|turn|>assistant\n"))
        with in_thread(model) as client:
            said = client.chat(**options).choices[0].message
            assert has_read.wait(PATIENCE)
            messages = [*HELLO, said, {"role": "user", "content": "7"}]
            warm = client.chat(messages, **options)
            old = warm.usage.prompt_tokens - new
            assert warm.usage.prompt_tokens_details.cached_tokens == old >= 64
            cold = client.chat(messages, user="another", **options)
            assert cold.usage.prompt_tokens_details.cached_tokens == 0
            assert whole(cold) == whole(warm)


def test_after_a_call_it_expects_the_result(client, script, monkeypatch):
    read = []
    monkeypatch.setattr(script, "read_ahead", lambda ids, owner, progress: read.append(ids))
    script.say('<think>Hm.</think>Wait.<tool_call>{"name": "now"}</tool_call>')
    said = client.chat(tools=TOOLS).choices[0].message
    wait_until(lambda: read)
    client.chat([*HELLO, said, {"role": "tool", "content": "7"}], tools=TOOLS)
    rest = script._tokenizer.encode_rendered("7</s><|turn|>assistant\n")
    assert script.prompts[-1] == read[0] + rest


def test_it_waits_for_a_quiet_moment(has_read, tiny_llama, monkeypatch):
    monkeypatch.setattr(worker, "_QUIET_SECONDS", PATIENCE)
    with load(tiny_llama, device="cpu") as model, in_thread(model) as client:
        client.chat(max_tokens=1)
        client.chat(max_tokens=1)
    assert not has_read.is_set()


def test_it_gives_way_to_a_request(client, script, monkeypatch, caplog):
    def read_ahead(ids, owner, progress):
        started.set()
        wait_until(lambda: progress(0, 1))

    started = threading.Event()
    monkeypatch.setattr(script, "read_ahead", read_ahead)
    client.chat()
    assert started.wait(PATIENCE)
    assert client.complete("the").choices[0].text == "hi"
    assert not caplog.records


@pytest.mark.parametrize("failure", [DeviceError("the job timed out"), KeyError("a bug")])
def test_its_failure_costs_the_next_request_nothing(failure, client, script, monkeypatch):
    def read_ahead(ids, owner, progress):
        failed.set()
        raise failure

    failed = threading.Event()
    monkeypatch.setattr(script, "read_ahead", read_ahead)
    client.chat()
    assert failed.wait(PATIENCE)
    assert client.complete("the").choices[0].text == "hi"


@pytest.mark.parametrize(
    ("template", "words"),
    [
        (models.TEMPLATE, "7" * 1010),
        (models.TEMPLATE + "{{ raise_exception('One turn') if messages[1] }}", "hello"),
    ],
    ids=["full context", "one turn only"],
)
def test_nothing_is_read_if_no_turn_can_follow(template, words, has_read, tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    models.edit_json(folder / "tokenizer_config.json", chat_template=template)
    with load(folder, device="emulator") as model, in_thread(model) as client:
        answer = client.chat([{"role": "user", "content": words}], max_tokens=2)
        assert has_read.wait(PATIENCE)
        assert engine_of(model).prefixes.kept[-1].length == answer.usage.prompt_tokens
