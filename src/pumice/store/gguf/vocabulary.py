"""Builds a tokenizer.json from the vocabulary in a GGUF file, to give the ids that llama.cpp gives.

A file lists its tokens, but only names the rules that split a text into words before merging.
"""

from typing import Any, NamedTuple

from pumice.store.settings import Settings

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
# Finding a SentencePiece token's merges costs the square of its length.
_MOST_SQUARED_LENGTHS = 1 << 27

# A file names at most three end tokens, so llama.cpp knows the others by their spelling.
_ENDS = {
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<EOT>", "</s>"),
    *("<|endoftext|>", "<|end_of_text|>", f"<\uff5cend{_SPACE}of{_SPACE}sentence\uff5c>"),
    *("<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<reponame>", "<|file_sep|>"),
}


class _Words(NamedTuple):
    patterns: tuple[str, ...]
    """Each cuts the pieces that the one before it left."""
    whole_words: bool = False
    """Whether a word that is a token is taken without merging."""
    starts: bool = False
    """Whether a prompt gets the start token, if the file doesn't say."""


# The patterns are those of the models' own tokenizers.
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_SUFFIX, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_SIGNS, _BLANKS = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LLAMA3 = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_BLANKS}"
_QWEN2 = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}|{_SIGNS}[\r\n]*|{_BLANKS}"
_QWEN35 = (
    rf"{_SUFFIX}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_BLANKS}"
)
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_SIGNS}[\r\n/]*|{_BLANKS}"
_GPT4O = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIX}?|{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIX}?|\p{{N}}{{1,3}}"
    rf"|{_SIGNS}[\r\n/]*|{_BLANKS}"
)
_DEEPSEEK_CODER = (
    r"[\r\n]",
    r"\s?\p{L}+",
    r"\s?\p{P}+",
    "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
)
_FAMILIES = {
    "llama-bpe llama3 llama-v3 falcon3": _Words((_LLAMA3,), whole_words=True, starts=True),
    "smaug-bpe dbrx": _Words((_LLAMA3,)),
    "tekken pixtral": _Words((_TEKKEN,), whole_words=True, starts=True),
    "qwen2 deepseek-r1-qwen megrez": _Words((_QWEN2,)),
    "gpt-4o": _Words((_GPT4O,)),
    "qwen35": _Words((_QWEN35,)),
    "smollm starcoder refact": _Words((r"\p{N}", _GPT2)),
    "gpt-2": _Words((_GPT2,)),
    "deepseek-coder": _Words((*_DEEPSEEK_CODER, r"\p{N}")),
}
PRE_TOKENIZERS = {name: words for names, words in _FAMILIES.items() for name in names.split()}


class Vocabulary:
    """`settings` are those under `tokenizer.ggml`. `size` is the number of the embedding's rows.

    Phi-3's added tokens swallow the blanks after them, which only the model's `name` tells.
    """

    def __init__(self, settings: Settings, size: int, name: str = "") -> None:
        self._strips = any(each in name.lower() for each in ("phi-3", "phi3"))
        self._settings, kind = settings, settings.word("model", "none")
        if kind not in ("gpt2", "llama", "none", "no_vocab"):
            raise settings.refusal(
                f"the tokenizer '{kind:.60}' is not supported, only BPE (gpt2) and SentencePiece "
                "(llama). Use the original model."
            )
        self._has_pieces = kind == "llama"
        self.tokens = settings.items("tokens", str) if kind in ("gpt2", "llama") else []
        if self.tokens and len(self.tokens) != size:
            raise settings.refusal(f"it lists {len(self.tokens)} tokens for a model of {size}.")
        self._types = self._for_each_token("token_type", _NORMAL)
        listed = enumerate(zip(self.tokens, self._types, strict=True))
        self._ids = {token: id for id, (token, type) in listed if token and type != _UNUSED}
        added = (_UNKNOWN, _CONTROL, _USER_DEFINED)
        self._added = {token: id for token, id in self._ids.items() if self._types[id] in added}

    def named_tokens(self) -> dict[str, str]:
        keys = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
        ids = {name: self._named_id(key) for name, key in keys.items()}
        return {f"{name}_token": self.tokens[id] for name, id in ids.items() if id is not None}

    def end_ids(self) -> list[int]:
        """A token that only looks like an end, as Qwen's ordinary "</s>" does, stays text."""
        ids = {self._named_id(name) for name in ("eos", "eot", "eom")}
        ids.update(self._added.get(token) for token in _ENDS)
        return sorted(id for id in ids if id is not None)

    def tokenizer(self) -> dict[str, Any]:
        parts, starts = self._sentence_pieces() if self._has_pieces else self._byte_pairs()
        parts["model"] |= {"type": "BPE", "vocab": self._ids}
        # Some of Gemma's files don't give its turns' tokens the type of control tokens.
        controls = {*self.end_ids(), self._added.get("<start_of_turn>")}
        controls |= {id for id in self._added.values() if self._types[id] != _USER_DEFINED}
        plain = ("single_word", "lstrip", "normalized")
        added = [
            {"id": id, "content": token, "special": id in controls}
            | dict.fromkeys(plain, False)
            | {"rstrip": self._strips and token not in ("<unk>", "<s>", "<|endoftext|>")}
            for token, id in self._added.items()
        ]
        return parts | {"added_tokens": added, "post_processor": self._framing(starts)}

    def _byte_pairs(self) -> tuple[dict[str, Any], bool]:
        settings, ids = self._settings, self._ids
        if not (words := PRE_TOKENIZERS.get(name := settings.word("pre", "default"))):
            raise settings.refusal(
                f"the pre-tokenizer '{name:.60}' is not supported, only "
                f"{', '.join(PRE_TOKENIZERS)}. Use a newer file, or the original model."
            )
        split = {"type": "Split", "behavior": "Isolated", "invert": False}
        steps = [split | {"pattern": {"Regex": pattern}} for pattern in words.patterns]
        as_bytes = dict.fromkeys(("add_prefix_space", "trim_offsets", "use_regex"), False)
        byte_level = {"type": "ByteLevel", **as_bytes}
        pairs = (merge.partition(" ")[::2] for merge in settings.items("merges", str))
        merges = [(a, b) for a, b in pairs if a in ids and b in ids and a + b in ids]
        if "merges" not in settings:
            raise settings.refusal("'merges' is missing. Convert the model again.")
        return {
            "normalizer": {"type": "NFC"} if settings.flag("normalizer.nfc") else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*steps, byte_level]},
            "decoder": byte_level,
            "model": {"merges": merges, "ignore_merges": words.whole_words},
        }, words.starts

    def _sentence_pieces(self) -> tuple[dict[str, Any], bool]:
        normalizers: list[Any] = [
            {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
        ]
        decoders: list[Any] = [{"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}]
        decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
        if self._settings.flag("add_space_prefix", True):
            normalizers.append({"type": "Prepend", "prepend": _SPACE})
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        unknown = self.named_tokens().get("unk_token")
        return {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "decoder": {"type": "Sequence", "decoders": decoders},
            "model": {
                "merges": self._merges_by_score(),
                "byte_fallback": True,
                "unk_token": unknown,
            },
        }, True

    def _merges_by_score(self) -> list[tuple[str, str]]:
        """SentencePiece joins the neighbours whose token scores best, and of equals the leftmost.

        Runs of spaces all score the same. Ranking the longer left part first grows them from the
        left too.
        """
        ids = {token: id for token, id in self._ids.items() if token not in self._added}
        if sum(len(token) ** 2 for token in ids) > _MOST_SQUARED_LENGTHS:
            raise self._settings.refusal("its tokens are far too long. Download it again.")
        scores = self._for_each_token("scores", 0.0)
        if len({scores[id] for id in ids.values()}) == 1:
            # The converter had no scores, but a vocabulary lists its tokens from the best down.
            scores = [
                -id if token.strip(_SPACE) else -len(scores) for id, token in enumerate(self.tokens)
            ]
        ranked = sorted(
            (-scores[id], -cut, token[:cut], token[cut:])
            for token, id in ids.items()
            for cut in range(1, len(token))
            if token[:cut] in ids and token[cut:] in ids
        )
        return [merge[2:] for merge in ranked]

    def _framing(self, starts: bool) -> dict[str, Any]:
        """Puts the start token before a plain prompt, and the end token after it, if asked to."""
        wanted = {"bos": starts, "eos": False}
        ids = {
            n: self._named_id(n) for n in wanted if self._settings.flag(f"add_{n}_token", wanted[n])
        }
        used = {
            name: {"id": name, "ids": [id], "tokens": [self.tokens[id]]}
            for name, id in ids.items()
            if id is not None
        }
        steps = [
            {"SpecialToken" if name in used else "Sequence": {"id": name, "type_id": 0}}
            for name in ("bos", "A", "eos")
            if name == "A" or name in used
        ]
        second = {"Sequence": {"id": "B", "type_id": 0}}
        frames = {"single": steps, "pair": [*steps, second]}
        return {"type": "TemplateProcessing", "special_tokens": used, **frames}

    def _named_id(self, name: str) -> int | None:
        usual = {"unknown": 0, "bos": 1, "eos": 2} if self._has_pieces else {}
        id = self._settings.values.get(f"{name}_token_id")
        # llama.cpp passes over an id that is out of range. Some converters write -1 for none.
        return id if type(id) is int and 0 <= id < len(self.tokens) else usual.get(name)

    def _for_each_token(self, key: str, default: float) -> list[Any]:
        values = self._settings.values.get(key, [default] * len(self.tokens)) if self.tokens else []
        are_numbers = isinstance(values, list) and not isinstance(next(iter(values), 0), str)
        if not are_numbers or len(values) < len(self.tokens):
            raise self._settings.refusal(f"'{key}' must have a number for each token.")
        return list(values[: len(self.tokens)])
