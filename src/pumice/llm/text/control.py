"""Keeps a user's text from becoming control tokens, such as the one that ends a turn.

Before a template runs, `escape` replaces the first character of each such spelling with a stand-in.
The stand-ins are lone surrogates, which no valid text contains. The rendered text then shows which
spellings are the template's own. Only those are given secret names, and the text goes to a copy of
the tokenizer that knows its control tokens by these names alone. So the text is still tokenised in
one piece, and every other id stays as it was.
"""

import json
import re
import secrets
from collections.abc import Callable, Mapping
from typing import Any

FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

_SURROGATE = re.compile("[\ud800-\udfff]")
# This is how `repr`, or JSON that is all ASCII, writes a stand-in.
_QUOTED_STAND_IN = re.compile(r"\\u(d[89ab][0-9a-f]{2})(?!\\ud[c-f])")
_SECRET = secrets.token_hex(8)


def check_unicode(text: str) -> None:
    if _SURROGATE.search(text):
        raise ValueError("The prompt is not valid Unicode. Pass it as UTF-8.")


class ControlTokens:
    """`ids` holds the id of each control token, by its spelling."""

    def __init__(self, ids: Mapping[str, int]) -> None:
        self.ids = ids
        longest_first = sorted(ids, key=len, reverse=True)
        self.pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        # A role or a key must stay as it is, though it ends in the first letter of a spelling.
        names = [name for name in ids if not re.match(r"[\w\s]", name)]
        self._starts = {name[:end] for name in names for end in range(1, len(name))}
        self._longest = max(map(len, names), default=0)
        firsts = sorted({name[0] for name in ids})
        self._originals = dict(enumerate(firsts, 0xD800))
        self._stand_ins = {first: chr(code) for code, first in self._originals.items()}

    def escape(self, text: str) -> str:
        check_unicode(text)
        count = 1
        while count:  # one spelling may hold another
            text, count = self.pattern.subn(lambda m: self._stand_ins[m[0][0]] + m[0][1:], text)
        # A template may trim a text, and write the rest of a spelling straight after it.
        end = len(text.rstrip())
        for at in range(max(end - self._longest, 0), end):
            if text[at] in self._stand_ins and text[at:end] in self._starts:
                text = text[:at] + self._stand_ins[text[at]] + text[at + 1 :]
        return text

    def unquote(self, rendered: str) -> str:
        """Restores the stand-ins that a template has written with a backslash."""

        def restored(match: re.Match[str]) -> str:
            code = int(match[1], 16)
            return chr(code) if code in self._originals else match[0]

        return _QUOTED_STAND_IN.sub(restored, rendered)

    def is_escaped(self, text: str) -> bool:
        return bool(_SURROGATE.search(text))

    def unescape(self, text: str) -> str:
        return _SURROGATE.sub(lambda match: self._originals.get(ord(match[0]), match[0]), text)

    def with_secret_names(self, text: str, encode: Callable[[str], list[int]]) -> str:
        """Makes an escaped text ready for the copy of the tokenizer. `encode` is the original's."""
        pieces = [self.unescape(piece) for piece in self.pattern.split(text)]
        renamed = list(pieces)
        for at in range(1, len(pieces), 2):
            # Some control tokens count only in certain places, such as after a space.
            before = pieces[at - 1][-1:] or (pieces[at - 2] if at > 1 else "")
            id, context = self.ids[pieces[at]], before + pieces[at] + pieces[at + 1][:1]
            if encode(context).count(id) > encode(before).count(id):
                renamed[at] = self._renamed(pieces[at])
        return "".join(renamed)

    def renamed_tokenizer(self, content: str, added: Mapping[int, Any]) -> str:
        """The copy's tokenizer.json, given the original's and all of its added tokens."""
        source = json.loads(content)
        source["post_processor"] = None
        source["added_tokens"] = [
            {"id": id, "content": self._renamed(token.content)}
            | {flag: getattr(token, flag) for flag in FLAGS}
            for id, token in sorted(added.items())
        ]
        # A control token may be an ordinary piece of the vocabulary as well.
        model = source["model"]
        if isinstance(model["vocab"], dict):
            model["vocab"] = {self._renamed(piece): id for piece, id in model["vocab"].items()}
        else:
            model["vocab"] = [[self._renamed(piece), score] for piece, score in model["vocab"]]
        if model.get("unk_token"):
            model["unk_token"] = self._renamed(model["unk_token"])
        if "merges" in model:
            model["merges"] = list(filter(self._is_of_text, model["merges"]))
        return json.dumps(source)

    def _renamed(self, piece: str) -> str:
        return f"<{_SECRET}:{self.ids[piece]}>" if piece in self.ids else piece

    def _is_of_text(self, merge: str | list[str]) -> bool:
        parts = merge.split(" ") if isinstance(merge, str) else merge
        return self.ids.keys().isdisjoint([*parts, "".join(parts)])
