"""What a user may choose about a 4-bit model, and the tokens that it is calibrated on."""

import hashlib
import numbers
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass

import numpy as np

from pumice.errors import ModelError
from pumice.llm.folder import Folder
from pumice.llm.text.chat import Chat
from pumice.quantize import balance, texts
from pumice.quantize.choice import NARROW
from pumice.store.decoding import read_user_text

SEQUENCES, LENGTH = 32, 128

_FEWEST_SEQUENCES = 8
_CHARACTERS_PER_TOKEN = 8  # twice the usual

Stage = Callable[[str], AbstractContextManager[Callable[[int, int], None]]]
"""Given the title of a long piece of work, gives what to tell of its progress."""


def _quietly(title: str) -> AbstractContextManager[Callable[[int, int], None]]:
    return nullcontext(lambda done, total: None)


@dataclass(frozen=True)
class Calibration:
    text: str | None = None
    """None stands for the model's own samples."""
    file: str = ""
    share_8bit: float | None = None
    stage: Stage = _quietly

    @staticmethod
    def read(
        quant: str | None,
        file: str | os.PathLike[str] | None,
        share_8bit: float | None,
        stage: Stage | None = None,
    ) -> "Calibration":
        """Checks the options before any time is spent on the model."""
        if quant != NARROW and (file is not None or share_8bit is not None):
            raise ValueError(
                f"calibration and share_8bit (--calibration, --share-8bit) are for {NARROW}. "
                f"Give quant={NARROW!r} (--quant {NARROW}), or drop them."
            )
        if share_8bit is not None:
            is_number = isinstance(share_8bit, numbers.Real) and not isinstance(share_8bit, bool)
            if not is_number or not 0 <= share_8bit <= 1:
                raise ValueError(
                    f"share_8bit (--share-8bit) is a number from 0 to 1, such as 0.25 for a "
                    f"quarter, not {share_8bit!r}."
                )
            share_8bit = float(share_8bit)
        text = None if file is None else _read_text(os.fspath(file))
        return Calibration(text, str(file or ""), share_8bit, stage or _quietly)

    @property
    def is_given(self) -> bool:
        return self.text is not None or self.share_8bit is not None

    @property
    def digest(self) -> str | None:
        return None if self.text is None else hashlib.sha256(self.text.encode()).hexdigest()


def _read_text(path: str) -> str:
    with open(os.path.expanduser(path), "rb") as file:
        return read_user_text(file, path).strip()


def sequence_length(folder: Folder) -> int:
    return min(LENGTH, folder.config.context_length)


def balancing_ids(folder: Folder) -> list[int]:
    if not folder.tokenizer.takes_text:
        return _spread(folder, balance.TOKENS)
    ids = _known(folder, folder.tokenizer.encode(texts.MIXTURE)) or [0]
    if folder.recipe:  # an embedder's text ends with a token such as [SEP], which is an outlier
        return ids[:-1][: min(balance.TOKENS, folder.recipe.limit) - 1] + ids[-1:]
    return ids[: balance.TOKENS]


def prompts(folder: Folder) -> list[list[int]]:
    """What the model continues. Every fourth is a question, in its chat template if it has one."""
    if not folder.tokenizer.takes_text:
        return [[id] for id in _spread(folder, SEQUENCES)]
    openings, questions = iter(texts.OPENINGS), iter(texts.QUESTIONS)
    chat = folder.template and Chat(folder.template, folder.tokenizer)

    def asked(question: str) -> list[int]:
        with suppress(ModelError, ValueError):
            if chat:
                turn = chat.conversation([{"role": "user", "content": question}])
                return folder.tokenizer.encode_rendered(turn.text)
        return folder.tokenizer.encode(f"{question}\n")

    found = [
        asked(next(questions)) if number % 4 == 3 else folder.tokenizer.encode(next(openings))
        for number in range(SEQUENCES)
    ]
    return [_known(folder, ids) or [0] for ids in found]


def windows(folder: Folder, text: str, file: str) -> list[list[int]]:
    """Sequences from all over a text, each with the model's start token if it uses one."""
    length = sequence_length(folder)
    piece = length * _CHARACTERS_PER_TOKEN
    if len(text) > SEQUENCES * piece:
        starts = np.linspace(0, len(text) - piece, SEQUENCES).astype(int)
        text = "\n".join(text[start : start + piece] for start in starts)
    opening = _known(folder, folder.tokenizer.encode(""))[: min(length - 1, 1)]
    ids = _known(folder, folder.tokenizer.encode(text))[len(opening) :]
    length -= len(opening)
    if (count := min(len(ids) // length, SEQUENCES)) < _FEWEST_SEQUENCES:
        raise ValueError(
            f"{file} has {len(ids)} tokens, and calibration needs {_FEWEST_SEQUENCES * length}. "
            "Give a longer text, or none to use the model's own samples."
        )
    starts = np.linspace(0, len(ids) - length, count).astype(int)
    return [opening + ids[start : start + length] for start in starts]


def _spread(folder: Folder, count: int) -> list[int]:
    """Ids from all over the vocabulary, for a model that has no tokenizer."""
    return [(2 * number + 1) * folder.config.vocab_size // (2 * count) for number in range(count)]


def _known(folder: Folder, ids: list[int]) -> list[int]:
    """A tokenizer may have more tokens than its model."""
    return [id for id in ids if id < folder.config.vocab_size]
