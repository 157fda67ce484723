"""Turns records into token ids and labels, with the tokenizer and template of `pumice generate`."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from pumice.errors import ContextOverflowError, ModelError
from pumice.llm.engine.prefixes import shared_length
from pumice.llm.text.chat import Chat
from pumice.llm.text.endings import Ends
from pumice.llm.text.messages import read_messages
from pumice.llm.text.template import read_template
from pumice.llm.text.tokenizer import Tokenizer
from pumice.store.settings import Settings
from pumice.store.small import Place
from pumice.torch.finetune.conversations import Labelled, Parts
from pumice.torch.finetune.data import Data
from pumice.torch.finetune.records import Record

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
    """The lines that were too long for one example, and are learnt in parts."""


class Encoder:
    """With `raw`, a prompt and its completion are joined as they are, with no chat template."""

    def __init__(self, folder: Place, max_length: int, raw: bool) -> None:
        path = folder / "tokenizer_config.json"
        settings = Settings.read(path)
        self._tokenizer = Tokenizer(folder, settings)
        self._max_length = max_length
        self._tokenizer.encode("")  # a missing tokenizer is no fault of a line
        ids = end_ids(folder, self._tokenizer)
        self._end = ids[:1]
        template = None if raw else read_template(folder, settings)
        self._chat = Chat(template, self._tokenizer) if template else None
        if self._chat:
            ends = Ends(self._chat.ends.ids.union(ids), self._chat.ends.stops)
            self._parts = Parts(self._chat, self._tokenizer, ends, self._end, max_length)

    def examples(self, data: Data, held_out: float, seed: int) -> Examples:
        """The examples of one conversation stay on one side of the split."""
        groups: list[list[Example]] = []
        cut_lines = []
        for record in data.records:
            try:
                if record.text:
                    groups += ([window] for window in self._windows(record.text))
                    continue
                self._check_lengths(record)
                parts, is_cut = self._labelled(record)
            except (ValueError, ModelError) as error:
                raise ValueError(f"{record.source} {record.line}: {error}") from None
            groups.append([example for part in parts for example in self._fitting(part)])
            if is_cut:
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

    def _check_lengths(self, record: Record) -> None:
        """Refuses a question of megabytes by its start, before all of it is tokenised."""
        for message in read_messages(record.messages)[: max(record.answers)]:
            try:
                if message.role != "assistant" and isinstance(message.content, str):
                    self._tokenizer.check_length(message.content, self._max_length)
            except ContextOverflowError:
                raise ValueError(
                    f"a {message.role} message takes over {2 * self._max_length} tokens, but an "
                    f"example holds {self._max_length}. Shorten it, or raise --max-length."
                ) from None

    def _labelled(self, record: Record) -> tuple[list[Labelled], bool]:
        if self._chat:
            learnt = record.answers.__contains__
            return self._parts.of(
                self._chat.conversation(record.messages, record.variables, learnt=learnt)
            )
        if not record.is_pair or len(record.messages) > 2 or record.variables:
            raise ValueError(
                "messages, tools and system prompts need a chat template. Use the model's instruct "
                'version, without --raw, or give "text", or only "prompt" and "completion".'
            )
        prompt, completion = (message["content"] for message in record.messages)
        ids = self._tokenizer.encode(prompt + completion) + self._end
        start = shared_length(self._tokenizer.encode(prompt), ids)
        if start >= self._max_length:
            raise ValueError(
                f"the prompt takes {start} tokens, but an example holds {self._max_length}. "
                "Shorten it, or raise --max-length."
            )
        return [Labelled(ids, [slice(start, len(ids))])], len(ids) > self._max_length

    def _fitting(self, part: Labelled) -> Iterator[Example]:
        """A long answer goes on in further examples, of which the first half is only context."""
        ids = np.array(part.ids, np.int32)
        labels = np.full_like(ids, IGNORED)
        for answer in part.answers:
            labels[answer] = ids[answer]
        done = 0
        while done < len(ids):
            start = max(done - self._max_length // 2, 0)
            stop = start + self._max_length
            example = Example(ids[start:stop], labels[start:stop].copy())
            example.labels[: done - start] = IGNORED
            if example.targets:
                yield example
            done = stop


def end_ids(folder: Place, tokenizer: Tokenizer) -> list[int]:
    """The tokens at which `generate` stops, with the tokenizer's own first if it is one."""
    own = tokenizer.named_id("eos_token")
    ids = Settings.read(folder / "generation_config.json").items("eos_token_id", int)
    if not ids:
        ids = [own, *Settings.read(folder / "config.json").items("eos_token_id", int)]
    return sorted((id for id in dict.fromkeys(ids) if id is not None), key=lambda id: id != own)


def _pieces(text: str) -> Iterator[str]:
    """The tokenizer takes hundreds of bytes for a character, so it gets a long text in parts."""
    start = 0
    while start < len(text):
        stop = start + _PIECE_CHARACTERS
        if stop < len(text) and (newline := text.rfind("\n", start + 1, stop)) > 0:
            stop = newline
        yield text[start:stop]
        start = stop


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
