"""What generation_config.json says of an answer, beside its sampling settings and end tokens.

Each setting that changes the text which transformers gives is followed, or refused by name.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pumice.errors import ModelError
from pumice.store.settings import Settings
from pumice.store.small import Place, is_present

Ids = tuple[int, ...]

# Settings that aren't built, with the values that ask for nothing.
_NOT_BUILT: dict[str, tuple[Any, ...]] = {
    "num_beams": (1,),
    "constraints": ([],),
    "force_words_ids": ([],),
    "dola_layers": (),
    "guidance_scale": (1,),
    "encoder_repetition_penalty": (1,),
    "encoder_no_repeat_ngram_size": (0,),
    "forced_bos_token_id": (),
    "forced_eos_token_id": (),
    "exponential_decay_length_penalty": (),
    "watermarking_config": (),
    "token_healing": (False,),
    "max_time": (),
}
_NOT_BUILT_IF_SAMPLING: dict[str, tuple[Any, ...]] = {"top_h": ()}
_NOT_BUILT_IF_GREEDY: dict[str, tuple[Any, ...]] = {"penalty_alpha": (0,)}


def generation_settings(folder: Place) -> Settings:
    """Those of generation_config.json. An older model has them in config.json instead."""
    if is_present(path := folder / "generation_config.json"):
        return Settings.read(path)
    settings = Settings.read(folder / "config.json")
    settings.values.pop("eos_token_id", None)  # these are read with the architecture
    if settings.values.get("max_length") == 20:  # transformers used to save its own default
        del settings.values["max_length"]
    return settings


@dataclass(frozen=True)
class Rules:
    """A length of 0 sets no limit."""

    biases: Mapping[Ids, float] = field(default_factory=dict)
    """What is added to the logit of a sequence's last token, when the others came just before."""
    bad_words: Sequence[Ids] = ()
    suppress_tokens: Sequence[int] = ()
    begin_suppress_tokens: Sequence[int] = ()
    no_repeat_ngram_size: int = 0
    min_length: int = 0
    min_new_tokens: int = 0
    max_length: int = 0
    max_new_tokens: int = 0
    stop_strings: Sequence[str] = ()
    refusal: str | None = None

    @classmethod
    def read(cls, settings: Settings) -> "Rules":
        """A setting that is malformed or isn't built becomes the `refusal`."""
        try:
            return cls._read(settings)
        except ModelError as error:
            return cls(refusal=str(error))

    @classmethod
    def _read(cls, settings: Settings) -> "Rules":
        def count(key: str) -> int:
            value = settings.values.get(key)
            if key.startswith("max_") and isinstance(value, int | float) and not 0 < value < 2**31:
                return 0  # people write -1, or a huge number, for no limit
            return settings.count(key, 0, least=0)

        bad_words = settings.items("bad_words_ids", list)
        samples = settings.flag("do_sample")
        not_built = _NOT_BUILT | (_NOT_BUILT_IF_SAMPLING if samples else _NOT_BUILT_IF_GREEDY)
        asked = [k for k, v in settings.values.items() if k in not_built and v not in not_built[k]]
        if asked:
            cure = "which pumice doesn't follow. Remove that from the file."
            raise ModelError(f"{settings.source} sets {', '.join(asked)}, {cure}")
        return cls(
            biases=_biases(settings),
            bad_words=[_ids(word, "bad_words_ids", settings) for word in bad_words],
            suppress_tokens=settings.items("suppress_tokens", int),
            begin_suppress_tokens=settings.items("begin_suppress_tokens", int),
            no_repeat_ngram_size=count("no_repeat_ngram_size"),
            min_length=count("min_length"),
            min_new_tokens=count("min_new_tokens"),
            max_length=count("max_length"),
            max_new_tokens=count("max_new_tokens"),
            stop_strings=list(filter(None, settings.items("stop_strings", str))),
        )

    def check(self) -> None:
        """Only answers are refused: the model can still be packed, or asked for logits."""
        if self.refusal:
            raise ModelError(self.refusal)

    def longest_answer(self, prompt_length: int) -> int | None:
        """`max_length` counts the prompt too, and says nothing of a prompt that is longer."""
        return self.max_new_tokens or max(self.max_length - prompt_length, 0) or None


class Steering:
    """Applies the rules to the logits of one answer, token by token."""

    def __init__(self, rules: Rules, prompt: Sequence[int], end_ids: Collection[int]) -> None:
        self._rules = rules
        self._end_ids = end_ids
        self._start = len(prompt)
        self._shortest = (
            len(prompt) + rules.min_new_tokens if rules.min_new_tokens else rules.min_length
        )
        # As in transformers, an end token is never a bad word.
        bad = [word for word in rules.bad_words if len(word) > 1 or word[0] not in end_ids]
        self._biases: dict[Ids, dict[int, float]] = defaultdict(dict)
        for ids, bias in {**rules.biases, **dict.fromkeys(bad, -np.inf)}.items():
            self._biases[ids[:-1]][ids[-1]] = bias
        self._biases[()] |= dict.fromkeys(rules.suppress_tokens, -np.inf)
        self._lengths = {len(start) for start in self._biases}
        self._followers: dict[Ids, set[int]] = defaultdict(set)
        self._ids: list[int] = []
        for token in prompt:
            self.append(token)

    def append(self, token: int) -> None:
        if size := self._rules.no_repeat_ngram_size:
            self._followers[self._last(size - 1)].add(token)
        self._ids.append(token)

    def apply(self, logits: NDArray[np.float32]) -> None:
        changes: list[tuple[int, float]] = []
        for length in self._lengths:
            if length <= len(self._ids):
                changes += self._biases.get(self._last(length), {}).items()
        size = self._rules.no_repeat_ngram_size
        banned = [*self._followers.get(self._last(size - 1), ())] if size else []
        if len(self._ids) == self._start:
            banned += self._rules.begin_suppress_tokens
        if len(self._ids) < self._shortest:
            banned += self._end_ids
        for token, bias in changes + [(token, -np.inf) for token in banned]:
            if 0 <= token < len(logits):
                logits[token] += bias

    def _last(self, count: int) -> Ids:
        return tuple(self._ids[-count:]) if count else ()


def _biases(settings: Settings) -> dict[Ids, float]:
    biases = {}
    for pair in settings.items("sequence_bias", list):
        if len(pair) != 2 or type(pair[1]) not in (int, float) or not pair[1] < 1e30:
            raise settings.refusal("'sequence_bias' must be a list like [[[12, 34], -1.5]].")
        biases[_ids(pair[0], "sequence_bias", settings)] = pair[1] if pair[1] > -1e30 else -np.inf
    return biases


def _ids(value: Any, key: str, settings: Settings) -> Ids:
    if not (isinstance(value, list) and value and all(type(id) is int for id in value)):
        raise settings.refusal(f"'{key}' must hold lists of token ids, but has {value!r:.60}.")
    return tuple(value)
