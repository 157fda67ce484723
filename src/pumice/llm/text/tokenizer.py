"""A model's tokenizer, exactly as its tokenizer.json describes it."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import tokenizers

from pumice.errors import ContextOverflowError, ModelError
from pumice.llm.text.control import FLAGS, ControlTokens, check_unicode
from pumice.llm.text.template import read_template
from pumice.store.settings import Settings
from pumice.store.small import Place, damaged, is_present, read_json, read_text

# Tokenising this much takes seconds, and it is several times the longest context.
MAX_TEXT_CHARACTERS = 4_000_000

# Texts of more slices than `_FEW_SLICES` are counted a slice at a time first.
_SLICE_CHARACTERS, _FEW_SLICES = 16_384, 3

# From tokenizers 1.0 on, a tokenizer is edited first, and then compiled for use.
_COMPILES = hasattr(tokenizers.Tokenizer, "compile")

# SentencePiece names a byte like "<0x0A>". Byte-level BPE names a printable byte by its Latin-1
# character, and the other bytes by the characters from U+0100 on.
_BYTE_NAME = re.compile("<0x([0-9A-Fa-f]{2})>")
_UNPRINTABLE_BYTES = dict(enumerate([*range(33), *range(127, 161), 173], 0x100))
_BROKEN = "\N{REPLACEMENT CHARACTER}"
_BARRED = re.compile(r"<[|\uff5c][^<>\s]+[|\uff5c]>")


class Frame(NamedTuple):
    """The tokens before, between and after one text or two, such as [CLS] and [SEP]."""

    ids: list[list[int]]
    types: list[list[int]]
    text_types: list[int]

    @property
    def size(self) -> int:
        return sum(map(len, self.ids))

    def around(self, texts: Sequence[list[int]]) -> tuple[list[int], list[int]]:
        """The ids and the type ids of the whole."""
        ids, types = list(self.ids[0]), list(self.types[0])
        for index, text in enumerate(texts):
            ids += text + self.ids[index + 1]
            types += [self.text_types[index]] * len(text) + self.types[index + 1]
        return ids, types


class Tokenizer:
    """Without a tokenizer.json, a model still takes and gives ids, whose text is empty."""

    def __init__(self, folder: Place, settings: Settings) -> None:
        self._path = folder / "tokenizer.json"
        self.named_tokens = _read_named_tokens(folder, settings)
        self._backend: Any = None
        added = {}
        if is_present(self._path):
            self._backend = _read_backend(self._path, settings)
            added = _added_tokens(self._backend)
        self.hidden_names = {id: token.content for id, token in added.items() if token.special}
        """The tokens that decoding leaves out."""
        names = {*self.hidden_names.values(), *self.named_tokens.values()}
        if template := read_template(folder, settings):
            # DeepSeek's tokenizer doesn't call the tokens that start its turns special.
            names.update(_BARRED.findall(template.text + template.for_tools.text))
        ids = {token.content: id for id, token in added.items() if token.content in names}
        self.control = ControlTokens(ids)

    @property
    def takes_text(self) -> bool:
        return self._backend is not None

    def name(self, id: int) -> str | None:
        """How the vocabulary spells a token."""
        name: str | None = self._backend.id_to_token(id) if self._backend else None
        return name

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

    def encode_rendered(self, text: str) -> list[int]:
        """Encodes a chat template's output, in which what `control.escape` marked stays text."""
        backend = self._backend_for(self.control.unescape(text))
        if not self.control.is_escaped(text):
            return _bare_ids(backend, text)
        text = self.control.with_secret_names(text, lambda piece: _bare_ids(backend, piece))
        return _bare_ids(self._renamed_backend, text)

    def frame(self, count: int) -> Frame:
        """Found by encoding `count` texts whose own ids are known."""
        backend, frame, done = self._backend_for(""), Frame([], [], []), 0
        known, whole = _bare_ids(backend, "a 1"), backend.encode(*["a 1"] * count)
        ids, types = list(whole.ids), list(whole.type_ids)
        for _ in range(count):
            at = next(i for i in range(done, len(ids)) if ids[i : i + len(known)] == known)
            frame.ids.append(ids[done:at])
            frame.types.append(types[done:at])
            frame.text_types.append(types[at])
            done = at + len(known)
        return Frame([*frame.ids, ids[done:]], [*frame.types, types[done:]], frame.text_types)

    def encode_similar(self, text: str, known_text: str, known_ids: list[int]) -> list[int]:
        """As `encode_rendered`, but quick for a text that starts as one that was encoded before.

        The ids before a control token don't depend on what follows it, so they are kept.
        """
        for last in list(self.control.pattern.finditer(known_text))[-1:]:
            if text.startswith(known_text[: last.end()]):
                old, new = (self.encode_rendered(t[last.start() :]) for t in (known_text, text))
                if known_ids[-len(old) :] == old and old[0] == new[0] == self.control.ids[last[0]]:
                    return known_ids[: -len(old)] + new
        return self.encode_rendered(text)

    def check_length(self, text: str, context: int) -> None:
        """Refuses a prompt that is far too long for the context, by its start alone.

        Tokenising megabytes at once takes seconds, and hundreds of bytes for each character.
        """
        starts, count = range(0, len(text), _SLICE_CHARACTERS), 0
        for start in starts if len(starts) > _FEW_SLICES else ():
            piece = self.control.unescape(text[start : start + _SLICE_CHARACTERS])
            count += len(self.encode(piece))
            # Cutting adds a few tokens, so a prompt that might fit is left to the exact count.
            if count > 2 * context:
                raise ContextOverflowError(
                    f"The prompt has about {count} tokens in its first {start + len(piece)} "
                    f"characters, but the model's context holds {context}. Shorten it."
                )

    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, without control tokens."""
        return str(self._backend.decode(ids, skip_special_tokens=True)) if self._backend else ""

    def bytes_of(self, id: int, after: int | None) -> bytes:
        """The UTF-8 of a token, which may begin or end inside a character.

        `after` is the token before it: SentencePiece drops a space at the very start of a text.
        """
        text, name = self.decode([id]), self.name(id) or ""
        if len(text) <= 1 and (byte := _BYTE_NAME.fullmatch(name)):
            return bytes.fromhex(byte[1])
        if _BROKEN in text and _BROKEN not in name:
            return name.translate(_UNPRINTABLE_BYTES).encode("latin-1", "replace")
        if after is not None:
            text = self.decode([after, id])[len(self.decode([after])) :]
        return text.encode()

    @cached_property
    def _renamed_backend(self) -> Any:
        content = self.control.renamed_tokenizer(
            read_text(self._path), _added_tokens(self._backend)
        )
        return _compiled(_parsed(content))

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
        check_unicode(text)
        return self._backend


def _bare_ids(backend: Any, text: str) -> list[int]:
    return list(backend.encode(text, add_special_tokens=False).ids)


def _read_backend(path: Place, settings: Settings) -> Any:
    content = read_text(path)
    # The library raises plain Exception.
    try:
        source = _parsed(content)
        backend = _compiled(source)
    except Exception as error:
        raise damaged(path, f"is not a valid tokenizer ({error})") from None
    missing = [t for t in _listed_tokens(settings) if backend.token_to_id(t.content) is None]
    return _compiled(source) if source.add_tokens(missing) else backend


def _parsed(content: str) -> Any:
    source: Any = tokenizers.Tokenizer.from_str(content)
    # Training scripts leave these set, and they would change a prompt without a word.
    if _COMPILES:
        source.truncation = source.padding = None
    else:
        source.no_truncation()
        source.no_padding()
    return source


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
        options = {flag: token.flag(flag) for flag in FLAGS}
        yield tokenizers.AddedToken(token.word("content"), **options)
