"""Python, the server and fine-tuning turn a conversation into the same ids."""

import json
import random
import shutil

import pytest
from support import models
from support.serving import CHAT, Script, in_thread
from support.texts import TEMPLATES, TOOL, call, calling, result, said, user

from pumice.llm import load
from pumice.torch.finetune.data import read_data
from pumice.torch.finetune.examples import IGNORED, Encoder

WORDS = ["the", " ", "é", "\n", '"', "</s>", "<|turn|>", "{{ x }}"]


def history(rng):
    """Messages that OpenAI's API allows, in any order of turns and any of their forms."""

    def text():
        return "a" + "".join(rng.choices(WORDS, k=3))

    def content():
        return rng.choice([text(), [{"type": "text", "text": text()} for _ in range(2)]])

    def a_call():
        arguments = {"a": rng.choice([text(), None, [1]])}
        as_text = json.dumps(arguments)
        return rng.choice([call(**arguments), call(as_text), call(as_text[:-1])])

    messages = []
    for role in rng.choices(["system", "developer", "user", "user", "assistant", "calls"], k=4):
        if role == "calls":
            calls = [a_call() | {"id": f"call_{n}"} for n in range(rng.randint(1, 2))]
            messages.append(calling(*calls, content=rng.choice([None, "", text()])))
            messages += [result(content()) | {"tool_call_id": each["id"]} for each in calls]
        else:
            extra = rng.choice([{}, {"tool_calls": []}, {"refusal": None, "annotations": []}])
            messages.append({"role": role, "content": content()} | extra)
    return [*messages, user(content())]


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_three_users_of_a_conversation_get_the_same_ids(name, tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    models.edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATES[name])
    rng, path, encoder = random.Random(0), tmp_path / "data.jsonl", Encoder(folder, 1024, False)
    with load(folder, device="cpu") as model:
        script = Script(model)
        with in_thread(model) as client:
            for _ in range(25):
                messages = history(rng)
                tools = rng.choice([None, [TOOL]]) if "tools" in TEMPLATES[name] else None
                in_python = model.encode_chat(messages, {"tools": tools})
                status, body = client.send(CHAT, {"messages": messages, "tools": tools})
                assert status == 200, body
                assert script.prompts[-1] == in_python
                row = {"prompt": messages, "completion": [said("7")], "tools": tools}
                path.write_text(json.dumps(row))
                (example,) = encoder.examples(read_data(path), 0, 0).training
                assert example.ids[example.labels == IGNORED].tolist() == in_python
