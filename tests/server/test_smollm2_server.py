"""The official client against the command, with a real model on the emulated NPU."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import openai
import pytest
from support import models
from support.marks import slow
from support.processes import wait_until
from support.serving import CHAT, COMPLETIONS, in_process, joined, whole

COUNTRIES = "France Japan Egypt Peru Kenya Norway India Chile Spain Cuba Italy Iran Mali Laos Fiji"


def question(country):
    return [{"role": "user", "content": f"What is the capital of {country}?"}]


@pytest.fixture(scope="module")
def client():
    with in_process(models.SMOLLM2, "--device", "emulator") as client:
        yield client


def test_plain_and_streamed_answers_are_equal(client):
    for options in ({"temperature": 1, "seed": 7}, {}):
        plain = whole(client.chat(question("France"), max_tokens=12, **options))
        assert (
            joined(client.chat(question("France"), max_tokens=12, stream=True, **options)) == plain
        )
    assert "Paris" in plain[0]
    text = client.complete("1, 2, 3,", max_tokens=6).choices[0].text
    chunks = client.complete("1, 2, 3,", max_tokens=6, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == text == " 4, 5,"


def test_a_second_turn_reports_cached_tokens(client):
    first = client.chat(question("Japan"), max_tokens=8)
    second = client.chat(
        [*question("Japan"), first.choices[0].message, *question("Peru")], max_tokens=1
    )
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens


@pytest.mark.parametrize("count", [4, slow(16)])
def test_concurrent_clients_each_get_their_solo_answer(count, client):
    conversations = [question(country) for country in COUNTRIES.split()]
    # One client goes on from another's answer, which the cache may or may not hold.
    said = client.chat(conversations[0], max_tokens=6).choices[0].message
    conversations.insert(1, [*conversations[0], said, *question("Peru")])

    def ask(index, stream=False):
        options = {"max_tokens": 6, "temperature": index % 2, "seed": index, "stream": stream}
        return (joined if stream else whole)(client.chat(conversations[index], **options))

    solo = [ask(index) for index in range(count)]
    assert len(set(map(str, solo))) >= count * 7 / 8
    with ThreadPoolExecutor(count) as pool:
        together = list(pool.map(lambda index: ask(index, index % 3 == 0), range(count)[::-1]))
    assert together[::-1] == solo


def test_after_an_overflow_a_malformed_body_and_a_disconnect_the_next_request_succeeds(client):
    def answer():
        return whole(client.chat(question("France"), max_tokens=2))

    expected = answer()
    with pytest.raises(openai.BadRequestError, match=r"9000 tokens.*8192"):
        client.complete([5] * 9000)
    assert answer() == expected
    assert client.send(CHAT, b'{"messages": [')[0] == 400
    assert answer() == expected
    with closing(client.begin(COMPLETIONS, {"prompt": [5] * 8000})):
        wait_until(lambda: client.health()["busy"])
    assert answer() == expected
    assert "Cancelled" in client.log() and "8000 of prompt" not in client.log()


@pytest.mark.slow
def test_a_model_that_leaves_gives_its_memory_back():
    def resident():
        status = Path(f"/proc/{client.process.pid}/status").read_text()
        return int(re.search(r"VmRSS:\s*(\d+)", status)[1]) << 10

    with in_process(models.SMOLLM2, "--device", "cpu") as client:
        sizes = []
        for _ in range(4):
            client.chat(max_tokens=2)
            loaded = resident()
            client.ollama.generate("any", keep_alive=0)
            sizes.append(resident())
        assert loaded - sizes[-1] > 180e6 and sizes[-1] - sizes[0] < 30e6, (loaded, sizes)
