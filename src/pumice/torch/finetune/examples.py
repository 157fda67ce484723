"""Turns records into token ids and labels, with the tokenizer and template of `pumice generate`."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from pumice.errors import ModelError
from pumice.llm.files.settings import Settings
from pumice.llm.files.small import read_json
from pumice.llm.model import map_strings
from pumice.llm.text.template import read_template
from pumice.llm.text.tokenizer import Tokenizer
from pumice.torch.finetune.data import Data, Record, is_learnt

IGNORED = -100
MOST_HELD_OUT = 256
_PIECE_CHARACTERS = 1 << 20


class Example(NamedTuple):
    ids: NDArray[np.int32]
    labels: NDArray[np.int32]
    """The ids again, with IGNORED for those that the model is not to predict."""

    @property
    def targets(self) -> int:
        return int((self.labels[1:] != IGNORED).sum())


@dataclass(frozen=True)
class Examples:
    training: list[Example]
    held_out: list[Example]
    cut_lines: list[int]


class Encoder:
    """With `raw`, a prompt and its completion are joined as they are, with no chat template."""

    def __init__(self, folder: Path, max_length: int, raw: bool) -> None:
        path = folder / "tokenizer_config.json"
        settings = Settings.read(path)
        self._tokenizer = Tokenizer(folder, settings)
        self._template = None if raw else read_template(folder, settings)
        self._max_length = max_length
        self._tokenizer.encode("")  # a missing tokenizer is no fault of a line
        end = self._tokenizer.named_id("eos_token")
        listed = Settings(read_json(folder / "config.json"), str(folder)).items("eos_token_id", int)
        self._end = listed[:1] if end is None else [end]

    def examples(self, data: Data, held_out: float, seed: int) -> Examples:
        """The examples of one conversation stay on one side of the split."""
        groups: list[list[Example]] = []
        cut_lines = []
        for record in data.records:
            try:
                if record.text:
                    groups += ([window] for window in self._windows(record.text))
                    continue
                whole = self._answers(record)
                groups.append(self._fitted(whole))
            except (ValueError, ModelError) as error:
                raise data.fault(record.line, error) from None
            if any(len(example.ids) > self._max_length for example in whole):
                cut_lines.append(record.line)
        if not groups:
            raise ValueError(f"{data.path} has fewer than 2 tokens of text. Give more.")
        count = min(math.ceil(held_out * len(groups)), MOST_HELD_OUT, len(groups) - 1)
        chosen = set(random.Random(seed).sample(range(len(groups)), count))
        result = Examples([], [], cut_lines)
        for index, group in enumerate(groups):
            (result.held_out if index in chosen else result.training).extend(group)
        return result

    def _windows(self, text: str) -> Iterator[Example]:
        """Each window starts with the last token of the one before, so every token is learnt."""
        pieces = _pieces(text)
        ids = self._tokenizer.encode(next(pieces))
        for piece in pieces:
            ids += self._tokenizer.encode_rendered(piece)
        if ids[-1:] != self._end:
            ids += self._end
        for start in range(0, len(ids) - 1, self._max_length - 1):
            window = np.array(ids[start : start + self._max_length], np.int32)
            yield Example(window, np.insert(window[1:], 0, IGNORED))

    def _answers(self, record: Record) -> list[Example]:
        """One example, unless the template rewrites earlier turns, as those that think do."""
        examples: list[Example] = []
        for prompt, answered in self._turns(record):
            ids = np.array(answered, np.int32)
            labels = ids.copy()
            labels[: _shared_start(prompt, answered)] = IGNORED
            if examples and np.array_equal(ids[: len(examples[-1].ids)], examples[-1].ids):
                earlier = examples.pop().labels
                labels[: len(earlier)] = earlier
            examples.append(Example(ids, labels))
        return examples

    def _turns(self, record: Record) -> Iterator[tuple[list[int], list[int]]]:
        """For each answer to learn, the ids before it and the ids up to its end."""
        tokenizer, template = self._tokenizer, self._template
        if template is None:
            if not record.is_pair or len(record.messages) > 2:
                raise ValueError(
                    "messages and system prompts need a chat template. Use the model's instruct "
                    'version, without --raw, or give "text", or only "prompt" and "completion".'
                )
            prompt, completion = (message["content"] for message in record.messages)
            yield tokenizer.encode(prompt), tokenizer.encode(prompt + completion) + self._end
            return
        messages = map_strings(record.messages, tokenizer.escape)

        def encoded(count: int, asks: bool) -> list[int]:
            variables = {"add_generation_prompt": asks, "tools": record.tools}
            text = template.render(messages[:count], tokenizer.named_tokens | variables)
            return tokenizer.encode_rendered(text)

        for index in range(1, len(messages)):
            if is_learnt(messages[index]):
                yield encoded(index, True), encoded(index + 1, False)

    def _fitted(self, examples: list[Example]) -> list[Example]:
        cut = (Example(*(part[: self._max_length] for part in example)) for example in examples)
        kept = [example for example in cut if example.targets]
        if not kept:
            raise ValueError(
                f"no token of the answer is among the first {self._max_length} of its "
                f"{len(examples[0].ids)}. Shorten the prompt or raise --max-length."
            )
        return kept


def _pieces(text: str) -> Iterator[str]:
    """The tokenizer takes hundreds of bytes for a character, so it gets a long text in parts."""
    start = 0
    while start < len(text):
        stop = start + _PIECE_CHARACTERS
        if stop < len(text) and (newline := text.rfind("\n", start + 1, stop)) > 0:
            stop = newline
        yield text[start:stop]
        start = stop


def _shared_start(first: Sequence[int], second: Sequence[int]) -> int:
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def collate(examples: Sequence[Example], longest: int) -> dict[str, Any]:
    """Pads on the right, which a causal model needs no mask for.

    There are two lengths in each octave, since each new length compiles programs for every layer.
    """
    needed = max(len(example.ids) for example in examples)
    octave = 1 << (needed - 1).bit_length()
    length = min(longest, max(32, octave * 3 // 4 if needed <= octave * 3 // 4 else octave))
    ids = torch.zeros(len(examples), length, dtype=torch.int64)
    labels = torch.full_like(ids, IGNORED)
    for row, example in enumerate(examples):
        ids[row, : len(example.ids)] = torch.from_numpy(example.ids)
        labels[row, : len(example.ids)] = torch.from_numpy(example.labels)
    return {"input_ids": ids, "labels": labels, "use_cache": False}
