"""How an architecture's file in `models/` describes its GGUF form."""

from collections.abc import Callable
from typing import Any, NamedTuple

from pumice.host.types import Array, Floats
from pumice.store.settings import Settings


class Undo(NamedTuple):
    """Takes back what llama.cpp's converter did to one tensor."""

    rows: Array | None = None
    """For each row of the original, its number in the file."""
    columns: Array | None = None
    values: Callable[[Floats], Floats] | None = None


class Dialect(NamedTuple):
    model_type: str
    settings: Callable[[Settings, dict[str, Any]], dict[str, Any]] = lambda metadata, config: {}
    """Its own keys of config.json, from the metadata under its prefix and the common keys."""
    undo: Callable[[Any, str], Undo] = lambda config, name: Undo()
    """Given the architecture's config and the original name of a tensor."""
    has_experts: bool = False
