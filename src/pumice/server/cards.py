"""What the server knows of a model without loading it."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import constants

from pumice.errors import PumiceError
from pumice.llm.folder import Folder, open_folder
from pumice.llm.footprint import needed_memory
from pumice.llm.packs.pack import Pack
from pumice.quantize.choice import NARROW
from pumice.store.library import Library
from pumice.store.settings import Settings


class Card(NamedTuple):
    name: str
    aliases: frozenset[str]
    """The names that find it too, in lower case."""
    task: str
    family: str
    format: str
    quant: str
    parameters: int
    width: int
    context_length: int
    memory: int
    """The bytes that it takes once it is loaded, without its cache."""
    modified: float
    template: str
    thinks: bool


def card_of(given: str, folder: Folder, quant: str | None, share_8bit: float | None = None) -> Card:
    """`given` is the model's name on the command line."""
    name = given
    if folder.adapter and folder.adapter not in (given, os.path.abspath(os.path.expanduser(given))):
        name += f"+{Path(folder.adapter).name}"
    if folder.recipe and quant == NARROW:  # it is meant for the language models beside this one
        quant = share_8bit = None
    short = Path(given).name
    quant, config, template = (
        folder.quant(quant),
        folder.config,
        None if folder.recipe else folder.template,
    )
    kind = "pack" if isinstance(folder.checkpoint, Pack) else "gguf"
    return Card(
        name=name,
        aliases=frozenset(x.lower() for x in (name, given, short, short.removesuffix(".gguf"))),
        task=folder.task,
        family=Settings.read(folder.files / "config.json").word("model_type"),
        format="safetensors" if folder.path.is_dir() else kind,
        quant=quant,
        parameters=sum(map(math.prod, config.tensors.shapes.values())),
        width=config.hidden_size,
        context_length=folder.recipe.limit if folder.recipe else config.context_length,
        memory=needed_memory(folder, quant, share=share_8bit),
        modified=os.stat(folder.path).st_mtime,
        template=template.text if template else "",
        thinks=bool(template and template.can_think),
    )


def cards_of(
    names: list[str],
    adapter: str | None,
    quant: str | None,
    share_8bit: float | None,
    note: Callable[[str], None],
) -> dict[str, Card]:
    """Downloads and checks the named models. With no name, it takes those that are on disk."""

    def card(name: str) -> Card:
        return card_of(name, open_folder(name, adapter), quant, share_8bit)

    if names:
        return {name: card(name) for name in dict.fromkeys(names)}
    stay_offline()
    cards = {}
    for name in (each.name for each in Library().downloads() if each.path):
        try:
            cards[name] = card(name)
        except (PumiceError, ValueError, OSError) as error:
            note(f"Leaving out {name}: {error}")
    if not cards:
        raise PumiceError("No model is on disk yet. Name one, as in: pumice serve OWNER/MODEL")
    return cards


def stay_offline() -> None:
    """From now on this process downloads nothing, even if a model's files have gone."""
    constants.HF_HUB_OFFLINE = True
