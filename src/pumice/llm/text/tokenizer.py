"""A model's tokenizer, exactly as its tokenizer.json describes it."""

import re
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import tokenizers

from pumice.errors import ContextOverflowError, ModelError
from pumice.llm.files.settings import Settings
from pumice.llm.files.small import Place, damaged, is_present, read_json, read_text

# Tokenising this much takes seconds, and it is several times the longest context.
MAX_TEXT_CHARACTERS = 4_000_000

# A Unicode noncharacter, which keeps the spelling of a control token from being matched.
_BREAK = "\ufdd0"

# From tokenizers 1.0 on, a tokenizer is edited first, and then compiled for use.
_COMPILES = hasattr(tokenizers.Tokenizer, "compile")


class Tokenizer:
    """Without a tokenizer.json, a model still takes and gives ids, whose text is empty."""

    def __init__(self, folder: Place, settings: Settings) -> None:
        self._path = folder / "tokenizer.json"
        self.named_tokens = _read_named_tokens(folder, settings)
        self._backend = _read_backend(self._path, settings) if is_present(self._path) else None
        self._control_ids: dict[str, int] = {}
        if self._backend:
            added = _added_tokens(self._backend).items()
            self._control_ids = {token.content: id for id, token in added if token.special}
        longest_first = sorted(self._control_ids, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def named_id(self, name: str) -> int | None:
        """The id of a token such as `eos_token`, if the model has one."""
        if self._backend is None or name not in self.named_tokens:
            return None
        token_id: int | None = self._backend.token_to_id(self.named_tokens[name])
        return token_id

    def missing_ids(self, vocab_size: int) -> list[int]:
        """The model's ids that stand for no token: many a vocabulary is padded."""
        if self._backend is None:
            return []
        name_of, count = self._backend.id_to_token, self._backend.get_vocab_size()
        padding = range(count, vocab_size)
        if count and name_of(count - 1) and not any(map(name_of, [count, *padding])):
            return list(padding)  # its ids have no gaps, so they needn't each be looked up
        return [id for id in range(vocab_size) if name_of(id) is None]

    def encode(self, text: str) -> list[int]:
        """Encodes a plain prompt, with a start token if the model uses one."""
        ids: list[int] = self._backend_for(text).encode(text).ids
        starts_twice = ids[:2] == [self.named_id("bos_token")] * 2
        if starts_twice and ids != self.encode_rendered(text):
            return ids[1:]
        return ids

    def escape(self, text: str) -> str:
        """Marks what spells a control token in `text`, so that `encode_rendered` keeps it text."""
        return self._control.sub(lambda match: match[0][0] + _BREAK + match[0][1:], text)

    def encode_rendered(self, text: str) -> list[int]:
        """Encodes a chat template's output, which has all its special tokens already."""
        backend = self._backend_for(text)
        if _BREAK not in text:
            return list(backend.encode(text, add_special_tokens=False).ids)
        ids = []
        for piece in self._control.split(text):
            if piece in self._control_ids:
                ids.append(self._control_ids[piece])
            else:
                ids += self._encode_literally(
                    piece.replace(_BREAK, ""), add_special_tokens=False
                ).ids
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, without control tokens."""
        return str(self._backend.decode(ids, skip_special_tokens=True)) if self._backend else ""

    def decode_showing(self, shown: Collection[str], ids: Sequence[int]) -> str:
        """The text of `ids`, in which the control tokens among `shown` are spelt out."""
        if self._backend is None:
            return ""
        names = zip(ids, map(self._backend.id_to_token, ids), strict=True)
        kept = [id for id, name in names if name in shown or name not in self._control_ids]
        return str(self._backend.decode(kept, skip_special_tokens=False))

    @cached_property
    def _encode_literally(self) -> Any:
        """An `encode` to which the spelling of a control token is plain text."""
        if _COMPILES:
            return partial(self._backend_for("").encode, encode_special_tokens=True)
        backend = tokenizers.Tokenizer.from_str(self._backend_for("").to_str())
        backend.encode_special_tokens = True
        return backend.encode

    def _backend_for(self, text: str) -> Any:
        if self._backend is None:
            raise ModelError(
                f"{self._path} is missing, so the model takes only token ids. Download it, or "
                "load the tokenizer in transformers and call save_pretrained() to write it."
            )
        if len(text) > MAX_TEXT_CHARACTERS:
            raise ContextOverflowError(
                f"The prompt has {len(text)} characters, but the limit is {MAX_TEXT_CHARACTERS}. "
                "Shorten it."
            )
        if re.search("[\ud800-\udfff]", text):
            raise ValueError("The prompt is not valid Unicode. Pass it as UTF-8.")
        return self._backend


def _read_backend(path: Place, settings: Settings) -> Any:
    content = read_text(path)
    # The library raises plain Exception.
    try:
        source: Any = tokenizers.Tokenizer.from_str(content)
        # Training scripts leave these set, and they would change a prompt without a word.
        if _COMPILES:
            source.truncation = source.padding = None
        else:
            source.no_truncation()
            source.no_padding()
        backend = _compiled(source)
    except Exception as error:
        raise damaged(path, f"is not a valid tokenizer ({error})") from None
    missing = [t for t in _listed_tokens(settings) if backend.token_to_id(t.content) is None]
    return _compiled(source) if source.add_tokens(missing) else backend


def _compiled(source: Any) -> Any:
    return source.compile() if _COMPILES else source


def _added_tokens(backend: Any) -> Any:
    return backend.added_tokens if _COMPILES else backend.get_added_tokens_decoder()


def _read_named_tokens(folder: Place, settings: Settings) -> dict[str, str]:
    values = read_json(folder / "special_tokens_map.json") | settings.values
    named = {}
    for name, value in values.items():
        text = value.get("content") if isinstance(value, dict) else value
        if name.endswith("_token") and isinstance(text, str):
            named[name] = text
    return named


def _listed_tokens(settings: Settings) -> Iterator[Any]:
    """The tokens of tokenizer_config.json. Qwen's base models list some only there."""
    listed = settings.section("added_tokens_decoder")
    for key in sorted(filter(str.isdecimal, listed.values), key=int):
        token = listed.section(key)
        flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
        options = {flag: token.flag(flag) for flag in flags}
        yield tokenizers.AddedToken(token.word("content"), **options)
