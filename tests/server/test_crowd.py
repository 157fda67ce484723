"""Many clients at once, of which some vanish, on a device that has faults."""

import gc
import json
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from support.faults import JOB_FAULTS, arm
from support.models import random_ids
from support.processes import wait_until
from support.serving import COMPLETIONS, in_thread

from pumice.llm import load
from pumice.llm.model import engine_of


def body_of(kind):
    chance = random.Random(kind)
    prompt = random_ids(chance.choice([1, 20, 250, 300])) + random_ids(kind % 3, kind)
    limit = chance.choice([1, 4, 20])
    return {"prompt": prompt, "max_tokens": limit, "temperature": 1, "seed": kind}


@pytest.mark.parametrize(
    ("clients", "requests"), [(24, 24), pytest.param(64, 400, marks=pytest.mark.slow)]
)
def test_each_answer_is_its_lone_answer_and_memory_stays_flat(
    clients, requests, tiny_llama, monkeypatch
):
    def ask(number):
        body = body_of(number % 12) | {"user": str(number % 2), "stream": number % 7 == 0}
        with closing(client.begin(COMPLETIONS, body)) as connection:
            response = connection.getresponse()
            assert response.status == 200
            if not body["stream"]:  # or else it vanishes
                assert json.load(response)["choices"][0]["text"] == expected[number % 12]

    def crowd(count):
        with ThreadPoolExecutor(clients) as pool:
            list(pool.map(ask, range(count)))
        wait_until(lambda: not client.health()["busy"])
        engine._scheduler.admit()  # lets go of the last answers
        getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()  # 4,096 attribute names
        gc.collect()
        assert engine.prefixes.count <= 12
        return sys.getallocatedblocks(), model.device.stats.bytes_allocated

    def run(parts):
        sizes.add(len(parts))
        drawn = [(x.sequence.limit, len(x.sequence.ids) - x.sequence.prompt) for x in parts]
        if (4, 1) in drawn:  # a short answer begins
            overtaken.extend(count for limit, count in drawn if limit == 20 and count > 1)
        if chance.random() < 0.03:
            arm(model.device._machine, chance.choice(JOB_FAULTS), after=chance.randrange(4))
        return real(parts)

    monkeypatch.setattr("logging.Logger.warning", lambda *_: None)  # pytest keeps each record
    with load(tiny_llama, "f16", "emulator") as model:
        engine, expected, sizes, chance = engine_of(model), [], set(), random.Random(0)
        engine.prefixes.capacity, overtaken = 12, []
        for body in map(body_of, range(12)):
            engine.forget()
            tokens = model.generate(body["prompt"], body["max_tokens"], 1, seed=body["seed"])
            expected.append("".join(token.text for token in tokens))
        real, engine.runner.run = engine.runner.run, run
        with in_thread(model, max_queue=2 * clients) as client:
            objects, on_device = crowd(requests)
            if requests > clients:
                after = crowd(2000)
                print(
                    f"{after[0] - objects} more objects, {after[1] - on_device} more device bytes"
                )
                assert after[0] - objects < 2000 and after[1] - on_device < 1 << 20 and overtaken
        assert model.device.stats.retries and max(sizes) > 3 and len(set(expected)) > 8
