"""Keeps an answer within a grammar: llguidance says which tokens may come next."""

from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pumice.errors import ModelError
from pumice.llm.schemas import matcher_of, problem_of
from pumice.llm.text.calls.grammar import Constraint, Thinking
from pumice.llm.text.markers import USUAL_SPELLINGS
from pumice.llm.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLTokenizer


class Grammar(NamedTuple):
    """In llguidance's Lark. It names a control token as `<[id]>`, and never names an end token."""

    lark: str


def grammar_of(
    wanted: Constraint, tokenizer: Tokenizer, thinking: Thinking, shown: Collection[str] = ()
) -> Grammar:
    """`shown` are the control tokens that the answer's text spells out."""
    ids = {USUAL_SPELLINGS.get(name, name): id for id, name in tokenizer.hidden_names.items()}
    controls = {name: ids[name] for name in shown if name in ids}
    return Grammar(wanted.grammar(thinking, controls))


def vocabulary_of(tokenizer: Tokenizer, size: int) -> "LLTokenizer":
    """Gives each token the very bytes that it adds to an answer's text."""
    from llguidance import LLTokenizer, TokenizerWrapper

    before = tokenizer.encode_rendered("a")[-1]

    def spelling(id: int) -> bytes:
        if id in tokenizer.hidden_names:
            return str(tokenizer.hidden_names[id]).encode()
        # No text has this byte, with which llguidance marks a control token.
        return b"" if (found := tokenizer.bytes_of(id, before)).startswith(b"\xff") else found

    class Source:
        tokens = tuple(map(spelling, range(size)))
        special_token_ids = tuple(tokenizer.hidden_names)
        bos_token_id = eos_token_id = None  # so it adds an end token, which the model never sees

        def __call__(self, text: bytes) -> list[int]:
            return []  # only forcing encodes a text

    return LLTokenizer(TokenizerWrapper(Source()))


class GrammarMask:
    """The mask of one answer. It allows the end tokens wherever the grammar is complete."""

    def __init__(self, grammar: Grammar, vocabulary: "LLTokenizer", ends: Collection[int]) -> None:
        self._matcher = matcher_of(grammar.lark, vocabulary)
        self._ends = [id for id in ends if 0 <= id < vocabulary.eos_token]
        if not self._ends:
            raise ValueError(
                "An answer with a schema needs an end token. Leave out ignore_eos, or use a model "
                "that has one."
            )

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_accepting()

    def apply(self, logits: NDArray[np.float32]) -> None:
        is_barred = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8, len(logits)) == 0
        is_barred[self._ends] = not self.is_complete
        if self._matcher.is_error():
            raise ModelError(
                f"The schema can't be followed any further: {problem_of(self._matcher)}."
            )
        np.putmask(logits, is_barred, -np.inf)

    def append(self, token: int) -> None:
        if token not in self._ends:
            self._matcher.consume_token(token)  # a failure shows in the next `apply`
