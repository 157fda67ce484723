"""The manual's pages, parsed: their code blocks, shell commands, links and anchors."""

import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


class Block(NamedTuple):
    language: str
    code: str
    lines_before: int


@cache  # a page is linked from many others
def _parsed(text):
    return MarkdownIt().enable("table").parse(text)


class Page:
    def __init__(self, path):
        self.path = path
        self._tokens = _parsed(path.read_text(encoding="utf-8-sig"))
        self._spans = [span for token in self._tokens for span in token.children or ()]

    def blocks(self, *languages):
        fences = (token for token in self._tokens if token.type == "fence")
        blocks = (Block(fence.info.strip(), fence.content, fence.map[0] + 1) for fence in fences)
        return [block for block in blocks if block.language in languages]

    def needs(self):
        """The names in comments such as `<!-- needs: server, daemon -->`."""
        comments = "".join(token.content for token in self._tokens if token.type == "html_block")
        return re.findall(r"\w+", " ".join(re.findall(r"<!-- needs:(.*?)-->", comments)))

    def commands(self):
        """The lines of shell blocks. In a console block, those without a prompt are output."""
        found = []
        for block in self.blocks("sh", "bash", "shell", "console"):
            lines = block.code.replace("\\\n", " ").splitlines()
            if block.language == "console":
                lines = [line[2:] for line in lines if line.startswith("$ ")]
            found += [line for line in lines if line.strip() and not line.startswith("#")]
        return found

    def inline_code(self):
        return [span.content for span in self._spans if span.type == "code_inline"]

    def links(self):
        linked = (span for span in self._spans if span.type in ("link_open", "image"))
        return [span.attrGet("href") or span.attrGet("src") for span in linked]

    def anchors(self):
        """What GitHub makes of the headings."""
        found = set()
        for opening, heading in zip(self._tokens, self._tokens[1:], strict=False):
            if opening.type == "heading_open":
                text = "".join(span.content for span in heading.children)
                found.add(re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-"))
        return found
