"""Everything that a model folder says, read and checked before any weight is touched."""

import os
from dataclasses import dataclass
from pathlib import Path

from pumice.llm.adapter import Adapted
from pumice.llm.checkpoint import Checkpoint
from pumice.llm.files import read_json
from pumice.llm.hub import find_folder
from pumice.llm.models import read_config
from pumice.llm.models.llama import EMBEDDING, HEAD, Config
from pumice.llm.sampling import Sampling
from pumice.llm.settings import Settings
from pumice.llm.template import ChatTemplate, read_template
from pumice.llm.tokenizer import Tokenizer


@dataclass(frozen=True)
class Folder:
    path: Path
    config: Config
    checkpoint: Checkpoint
    tokenizer: Tokenizer
    template: ChatTemplate | None
    sampling: Sampling
    end_ids: frozenset[int]


def open_folder(
    name_or_folder: str | os.PathLike[str], adapter: str | os.PathLike[str] | None = None
) -> Folder:
    path = find_folder(name_or_folder)
    config = read_config(path)
    checkpoint = Checkpoint(path)
    if config.tied_head:
        checkpoint.tie(EMBEDDING, HEAD)
    checkpoint.require(config.tensors())
    if adapter is not None:
        checkpoint = Adapted(checkpoint, adapter, config.tensors())
    tokenizer_settings = _read_settings(path / "tokenizer_config.json")
    tokenizer = Tokenizer(path, tokenizer_settings)
    generation = _read_settings(path / "generation_config.json")
    end_ids = generation.items("eos_token_id", int)
    if not end_ids:
        end_ids = [*config.end_ids, tokenizer.named_id("eos_token")]
    return Folder(
        path=path,
        config=config,
        checkpoint=checkpoint,
        tokenizer=tokenizer,
        template=read_template(path, tokenizer_settings),
        sampling=Sampling.read(generation),
        end_ids=frozenset(id for id in end_ids if id is not None),
    )


def _read_settings(path: Path) -> Settings:
    return Settings(read_json(path), str(path))
