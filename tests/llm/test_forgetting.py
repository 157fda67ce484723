"""Which turns stay when a conversation outgrows the context."""

import random

from pumice.llm.text.forgetting import remembered


def size(messages):
    return sum(message["size"] for message in messages)


def test_whole_turns_go_and_most_of_those_that_fit_stay():
    for chance in map(random.Random, range(300)):
        shapes = ["user assistant", "user user assistant", "user assistant tool assistant system"]
        roles = [chance.choice(shapes).split() for _ in range(chance.randrange(40))] + [["user"]]
        turns = [
            [{"role": role, "size": chance.randrange(1, 9), "turn": turn} for role in each]
            for turn, each in enumerate(roles)
        ]
        messages = [{"role": "system", "size": 5, "turn": -1}, *(x for turn in turns for x in turn)]
        context, longest = chance.randrange(8, 400), chance.choice([None, 2])
        kept = remembered(messages, size, context, longest)
        choices = [
            [x for x in messages if x["role"] == "system" or x["turn"] >= first]
            for first in range(len(turns))
        ]
        fitting = [x for x in choices if size(x) <= context - (longest or context // 4)]
        if fitting == choices or not fitting:
            assert kept == (messages if fitting else choices[-1])
        else:
            assert fitting.index(kept) < len(fitting) / 2
