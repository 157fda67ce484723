"""The `context` of /api/generate: numbers that a client sends back to go on with a conversation.

Ollama's are token ids. These are the bytes of the messages as JSON, so that the next prompt goes
through the chat template like any other.
"""

import json

from pumice.llm.text.strict_json import read_json
from pumice.server.errors import invalid


def context_of(messages: list[dict[str, str]]) -> list[int]:
    pairs = [[message["role"], message["content"]] for message in messages]
    return list(json.dumps(pairs, ensure_ascii=False, separators=(",", ":")).encode())


def messages_in(context: list[int]) -> list[dict[str, str]]:
    try:
        pairs = read_json(bytes(context) or b"[]")
        if all(
            role in ("system", "user", "assistant") and type(text) is str for role, text in pairs
        ):
            return [{"role": role, "content": text} for role, text in pairs]
    except (ValueError, TypeError):
        pass
    raise invalid("context", "It must come from an answer of this server.")
