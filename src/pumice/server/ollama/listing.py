"""What /api/tags, /api/ps and /api/show say of a model."""

import hashlib
import time
from typing import Any

from pydantic import AliasChoices, Field

from pumice.server.cards import Card
from pumice.server.ollama.bodies import CENTURY, OllamaBody
from pumice.server.ollama.lines import timestamp
from pumice.server.reply import Json
from pumice.version import VERSION

# Clients compare this with the release of Ollama that brought a feature. This one brought logprobs.
_API_VERSION = "0.12.11"
_ABILITIES = {"generate": "completion", "embed": "embedding", "rerank": "reranking"}


class ShowBody(OllamaBody):
    name: Any = Field(None, validation_alias=AliasChoices("model", "name"))


def versions() -> Json:
    return {"version": _API_VERSION, "pumice": VERSION}


def listed(card: Card) -> Json:
    """The digest tells models apart, and changes with their files. It is no hash of the weights."""
    digest = hashlib.sha256(ascii((card.name, card.quant, card.modified)).encode()).hexdigest()
    names = {"name": card.name, "model": card.name}
    return names | {"size": card.memory, "digest": digest} | _summary(card)


def running(card: Card, seconds_left: float, is_on_cpu: bool) -> Json:
    return listed(card) | {
        "expires_at": timestamp(time.time() + min(seconds_left, CENTURY)),
        "size_vram": 0 if is_on_cpu else card.memory,
        "context_length": card.context_length,
    }


def shown(card: Card) -> Json:
    facts = {
        "general.architecture": card.family,
        "general.basename": card.name.rpartition("/")[2],
        "general.parameter_count": card.parameters,
        f"{card.family}.context_length": card.context_length,
        f"{card.family}.embedding_length": card.width,
    }
    texts = {"modelfile": "", "parameters": "", "template": card.template}
    return texts | {"model_info": facts} | _summary(card)


def _summary(card: Card) -> Json:
    count = card.parameters
    details = {
        "parent_model": "",
        "format": card.format,
        "family": card.family,
        "families": [card.family],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M",
        "quantization_level": card.quant.upper(),
    }
    abilities = [_ABILITIES[card.task]]
    abilities += ["tools"] * bool(card.template) + ["thinking"] * card.thinks
    return {"modified_at": timestamp(card.modified), "details": details, "capabilities": abilities}
