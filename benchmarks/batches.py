"""What batches and drafts gain, and what a miss and a schema cost.

    python benchmarks/batches.py

Submits are counted on the emulator, and speeds are measured on `--device`. The two sides of a
comparison take turns in one process. Each starts from an empty cache, so its prompts are part of
its time and of its submits, except in the case that says otherwise. Compiling the schema is timed
too, but compiling the model's programs is not.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from pumice.llm import Model, load
from pumice.llm.model import engine_of

TOPICS = ("a lighthouse", "baking bread", "the planet Mars", "a chess game")
PASSAGE = (
    "The river rises in the northern hills and runs south for ninety miles before it meets the "
    "sea. Farmers along its banks grow barley, beans and apples, and send them to market by barge. "
    "In wet years the lower fields flood, so the oldest villages all stand on low ridges of gravel."
)
PERSON = {"name": {"type": "string"}, "age": {"type": "integer"}, "job": {"type": "string"}}
PEOPLE = {
    "type": "array",
    "items": {"type": "object", "properties": PERSON, "required": [*PERSON]},
    "minItems": 1000,  # so that the answer runs to its limit
}

Work = Callable[[], list[list[int]]]


class Case(NamedTuple):
    plain: Work
    other: Work
    is_counted: bool = False
    is_same: bool = True
    """Whether both sides must give the same tokens, and not just as many."""
    is_cached: bool = False


def cases(model: Model, tokens: int) -> dict[str, Case]:
    options: dict[str, Any] = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}

    def asking(text: str) -> list[int]:
        return model.encode_chat([{"role": "user", "content": text}])

    def each(prompts: list[list[int]], draft: Any = None, **more: Any) -> list[list[int]]:
        answers = (model.generate(prompt, draft=draft, **options | more) for prompt in prompts)
        return [[token.id for token in answer] for answer in answers]

    def together() -> list[list[int]]:
        return [answer.ids for answer in model.generate_batch(stories, draft=None, **options)]

    stories = [asking(f"Write a story about {topic}.") for topic in TOPICS]
    copy = partial(each, [model.encode(f"Text:\n{PASSAGE}\n\nThe same text again:\nThe")])
    sampled = partial(each, stories, temperature=1, seed=0)
    people = partial(each, [asking("List some people in JSON, with name, age and job.")])
    constrained = partial(people, schema=PEOPLE, ignore_eos=False)
    return {
        "four sequences at once": Case(partial(each, stories), together, is_counted=True),
        "four, with cached prompts": Case(partial(each, stories), together, is_cached=True),
        "lookup, copying a passage": Case(copy, partial(copy, "lookup"), is_counted=True),
        "lookup, on sampled stories": Case(sampled, partial(sampled, "lookup")),
        "a schema": Case(people, constrained, is_same=False),
    }


def once(model: Model, work: Work, is_cached: bool = False) -> tuple[list[list[int]], int, float]:
    if not is_cached:
        engine_of(model).forget()
    submits, start = model.device.stats.submits, time.perf_counter()
    ids = work()
    return ids, model.device.stats.submits - submits, time.perf_counter() - start


def checked(model: Model, name: str, case: Case) -> tuple[int, int, int]:
    """Runs both sides once. Gives the tokens of one, and the submits of each."""
    (expected, plain, _), (ids, other, _) = once(model, case.plain), once(model, case.other)
    if ids != expected if case.is_same else [*map(len, ids)] != [*map(len, expected)]:
        raise SystemExit(f"{name}: the tokens differ")
    return sum(map(len, ids)), plain, other


def count(model: Model, tokens: int) -> None:
    for name, case in cases(model, tokens).items():
        if case.is_counted:
            _, plain, other = checked(model, name, case)
            print(f"  {name}: {other} of {plain} submits, or {other / plain:.3f}", flush=True)


def measure(model: Model, tokens: int, rounds: int) -> None:
    for name, case in cases(model, tokens).items():
        total = checked(model, name, case)[0]
        times = [[once(model, work, case.is_cached)[2] for work in case[:2]] for _ in range(rounds)]
        plain, other = (total / min(side) for side in zip(*times, strict=True))
        ratio = f"{other / plain:.2f} times the speed, {plain / other - 1:+.1%} of time"
        print(f"  {name}: {other:.1f} tokens/s against {plain:.1f}, or {ratio}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--quant")
    parser.add_argument("--tokens", type=int, default=64, help="of each answer")
    parser.add_argument("--rounds", type=int, default=5, help="timed ones; the best counts")
    parser.add_argument("--only", choices=["counted", "measured"])
    options = parser.parse_args()
    for label, device in (("counted", "emulator"), ("measured", options.device)):
        if options.only in (None, label):
            with load(options.model, options.quant, device) as model:
                print(f"{options.model} ({model.quant}), {label} on {model.device.describe()}")
                if label == "counted":
                    count(model, options.tokens)
                else:
                    measure(model, options.tokens, options.rounds)


if __name__ == "__main__":
    main()
