"""What batches and drafts gain: submits are counted on any device, and speeds are measured.

    python benchmarks/batches.py --device cpu
    python benchmarks/batches.py --device emulator --rounds 0

Both sides of a comparison take turns in one process, and must give the same tokens. Each starts
from an empty cache, so its prompts are part of its time and of its submits.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from pumice.llm import Model, load
from pumice.llm.model import engine_of

TOPICS = ("a lighthouse", "baking bread", "the planet Mars", "a chess game")
PASSAGE = (
    "The river rises in the northern hills and runs south for ninety miles before it meets the "
    "sea. Farmers along its banks grow barley, beans and apples, and send them to market by barge. "
    "In wet years the lower fields flood, so the oldest villages all stand on low ridges of gravel."
)

Work = Callable[[], list[list[int]]]


def cases(model: Model, tokens: int) -> dict[str, tuple[Work, Work]]:
    """Each is the plain way, and the way that should be quicker."""
    options: dict[str, Any] = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}
    chats = [[{"role": "user", "content": f"Write a story about {x}."}] for x in TOPICS]
    stories = [model.encode_chat(chat) for chat in chats]
    copy = [model.encode(f"Text:\n{PASSAGE}\n\nThe same text again:\nThe")]

    def each(prompts: list[list[int]], draft: Any, **more: Any) -> list[list[int]]:
        answers = (model.generate(prompt, draft=draft, **options | more) for prompt in prompts)
        return [[token.id for token in answer] for answer in answers]

    def together() -> list[list[int]]:
        return [answer.ids for answer in model.generate_batch(stories, draft=None, **options)]

    sampled = partial(each, stories, temperature=1, seed=0)
    return {
        "four sequences at once": (partial(each, stories, None), together),
        "lookup, copying a passage": (partial(each, copy, None), partial(each, copy, "lookup")),
        "lookup, on sampled stories": (partial(sampled, None), partial(sampled, "lookup")),
    }


def once(model: Model, work: Work) -> tuple[list[list[int]], int, float]:
    engine_of(model).forget()
    submits, start = model.device.stats.submits, time.perf_counter()
    ids = work()
    return ids, model.device.stats.submits - submits, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device")
    parser.add_argument("--quant")
    parser.add_argument("--tokens", type=int, default=64, help="of each answer")
    parser.add_argument(
        "--rounds", type=int, default=5, help="timed ones, of which the best counts"
    )
    options = parser.parse_args()
    with load(options.model, options.quant, options.device) as model:
        print(f"{options.model} ({model.quant}) on {model.device.describe()}")
        for name, pair in cases(model, options.tokens).items():
            (expected, plain, _), (ids, new, _) = (once(model, work) for work in pair)
            if ids != expected:
                raise SystemExit(f"{name}: the tokens differ")
            if plain:
                print(
                    f"{name}: {new} of {plain} submits, or {new / plain:.3f}, counted", flush=True
                )
            rounds = [[once(model, work)[2] for work in pair] for _ in range(options.rounds)]
            if rounds:
                slow, fast = (sum(map(len, ids)) / min(x) for x in zip(*rounds, strict=True))
                rates = f"{fast:.1f} tokens/s against {slow:.1f}"
                print(f"{name}: {rates}, or {fast / slow:.3f} times, measured", flush=True)


if __name__ == "__main__":
    main()
