"""Turns texts, and pairs of them, into the ids that an embedder or a reranker reads."""

from collections.abc import Iterable
from typing import NamedTuple

from pumice.errors import ContextOverflowError
from pumice.llm.embedding.recipe import Recipe
from pumice.llm.text.control import check_unicode
from pumice.llm.text.tokenizer import Tokenizer


class Text(NamedTuple):
    ids: list[int]
    types: list[int]
    """For each token, which text of a pair it belongs to."""
    first_pooled: int = 0


class Texts:
    """A folder's prompt may spell control tokens. In a user's text, such a spelling stays text."""

    def __init__(self, tokenizer: Tokenizer, recipe: Recipe) -> None:
        self._tokenizer, self._recipe = tokenizer, recipe

    def single(
        self, texts: Iterable[str], prompt_name: str | None, prompt: str | None, truncate: bool
    ) -> list[Text]:
        prompt, frame = self._prompt(prompt_name, prompt), self._tokenizer.frame(1)
        first = 0
        if prompt and not self._recipe.pools_prompt:
            first = len(frame.ids[0]) + len(self._ids(prompt, "", "The prompt", truncate))
        found = []
        for name, text in _named("texts", texts):
            parts = [self._ids(prompt, text, name, truncate)]
            ids, types = frame.around(self._fitted(parts, frame.size, name, truncate))
            if len(ids) <= first:
                raise ValueError(f"{name} has no tokens to embed. Give some text.")
            found.append(Text(ids, types, first))
        return found

    def pairs(self, query: str, documents: Iterable[str], truncate: bool) -> list[Text]:
        if not isinstance(query, str):
            raise TypeError(f"The query must be a string, not {type(query).__name__}.")
        if isinstance(documents, str):
            raise TypeError("documents must be a list of strings, not one string.")
        asked = self._ids(self._recipe.default_prompt, query, "The query", truncate)
        frame, found = self._tokenizer.frame(2), []
        for name, text in _named("documents", documents):
            parts = [asked, self._ids("", text, name, truncate)]
            parts = self._fitted(parts, frame.size, f"{name} with the query", truncate)
            found.append(Text(*frame.around(parts)))
        return found

    def _prompt(self, name: str | None, prompt: str | None) -> str:
        prompts = self._recipe.prompts
        if prompt is not None and name is not None:
            raise ValueError("Give a prompt or the name of one, not both.")
        if prompt is not None and not isinstance(prompt, str):
            raise TypeError(f"The prompt must be a string, not {type(prompt).__name__}.")
        # sentence-transformers gives every model these two, which are empty unless it has its own.
        if name not in (None, "query", "document", *prompts):
            known = ", ".join(prompts) or "none"
            raise ValueError(f"The model has no prompt named {name!r:.60}. It has {known}.")
        if prompt is None:
            prompt = self._recipe.default_prompt if name is None else prompts.get(name, "")
        return prompt

    def _ids(self, prompt: str, text: str, name: str, truncate: bool) -> list[int]:
        tokenizer, limit = self._tokenizer, self._recipe.limit
        if self._recipe.lower_case:
            prompt, text = prompt.lower(), text.lower()
        try:
            check_unicode(prompt + text)
            if not truncate:
                tokenizer.check_length(text, limit)
            if tokenizer.control.pattern.search(text):
                text = tokenizer.control.escape(text)
            return tokenizer.encode_rendered(prompt + text)
        except (ContextOverflowError, ValueError) as error:
            raise type(error)(str(error).replace("The prompt", name, 1)) from None

    def _fitted(
        self, parts: list[list[int]], framing: int, name: str, truncate: bool
    ) -> list[list[int]]:
        """Of a pair, the longer text is cut first, as transformers does."""
        limit, sizes = self._recipe.limit, [len(part) for part in parts]
        if sum(sizes) <= (room := limit - framing):
            return parts
        if not truncate or room < len(parts):
            raise ContextOverflowError(
                f"{name} has {sum(sizes) + framing} tokens, but the model reads at most {limit}. "
                "Split it, or have it cut with truncate (--truncate)."
            )
        kept = [room]
        if len(parts) == 2:
            shorter = min(*sizes, room // 2)
            kept = [shorter, room - shorter][:: 1 if sizes[0] <= sizes[1] else -1]
        cut = zip(parts, kept, strict=True)
        return [x[len(x) - n :] if self._recipe.cuts_start else x[:n] for x, n in cut]


def _named(name: str, texts: Iterable[str]) -> Iterable[tuple[str, str]]:
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise TypeError(f"{name}[{index}] must be a string, not {type(text).__name__}.")
        yield f"{name}[{index}]", text
