import shutil

import pytest
from support import models
from support.serving import Script, in_thread

from pumice.llm import load

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>"]
# It needs what published templates need: content as a string, arguments as a mapping, one system
# message, and one call a turn.
TEMPLATE = (
    "{{ motto }}"
    "{% if tools is not none %}<|turn|>tools\n{{ tools | tojson }}{{ eos_token }}{% endif %}"
    "{% for m in messages %}<|turn|>{{ m.role + '\n' + m.content }}"
    "{{ raise_exception('System first') if m.role == 'system' and not loop.first }}"
    "{{ raise_exception('One call') if m.tool_calls | length > 1 }}"
    "{% if 'tool_calls' in m %}calls {% for call in m.tool_calls %}{{ call.function.name }}"
    "{% for key, value in call.function.arguments.items() %} {{ key }}={{ value }}{% endfor %}"
    "{% endfor %}{% endif %}{{ eos_token }}{% endfor %}<|turn|>assistant\n"
    "{% if enable_thinking is true %}<think>\n{% endif %}"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
)


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """Its template knows neither tools nor thinking."""
    return models.save_tiny_model(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="session")
def tool_user(tiny_llama, tmp_path_factory):
    """Its markers are control tokens, which plain decoding drops."""
    folder = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("tools") / "model")
    listed = {
        str(models.TOKENS + index): {"content": marker, "special": True}
        for index, marker in enumerate(MARKERS)
    }
    models.edit_json(
        folder / "tokenizer_config.json", chat_template=TEMPLATE, added_tokens_decoder=listed
    )
    return folder


@pytest.fixture(scope="module")
def scripted(tool_user):
    with load(tool_user, device="cpu") as model:
        script = Script(model)
        with in_thread(model, max_queue=2, parallel=1) as client:
            yield client, script


@pytest.fixture
def client(scripted):
    return scripted[0]


@pytest.fixture
def script(scripted):
    script = scripted[1]
    script.prompts.clear()
    yield script
    script.say("hi")
    script.before = lambda kind: None
