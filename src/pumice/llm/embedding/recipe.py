"""A folder's sentence-transformers settings, which say what surrounds its network.

`modules.json` lists the steps from a text to its vector, and each step has a folder of its own.
A setting that would change a result is followed, or refused by its name.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from pumice.errors import ModelError
from pumice.llm.embedding.pooling import ACTIVATIONS, POOLINGS, Dense, Step, normalised
from pumice.store.checkpoint import SINGLE_FILE, Checkpoint, is_inside_folder
from pumice.store.settings import Settings
from pumice.store.small import MODULES_FILE, Bundled, Place, damaged, is_present, read_text
from pumice.store.sources import Sources

Find = Callable[[str], Place]
"""Gives the path that a file of the model has, or would have. It may download the file."""

_OLD_POOLING_KEYS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_UNFOLLOWED = ("processing_kwargs", "query_length", "document_length", "query_expansion")
_MOST_MODULES = 16


@dataclass(frozen=True)
class Recipe:
    limit: int
    """The most tokens in a text."""
    size: int
    """The length of a vector after its `steps`."""
    dimensions: int | None
    """How many of its first values the folder asks for."""
    lower_case: bool
    cuts_start: bool
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    poolings: tuple[str, ...] = ("mean",)
    pools_prompt: bool = True
    steps: tuple[Step, ...] = ()
    """What follows the pooling, or a cross-encoder's logit."""


def pools(folder: Place) -> bool:
    """Whether the folder makes one vector of a text. A decoder is then an embedder."""
    return any(kind == "Pooling" for kind, _ in _modules(folder / MODULES_FILE))


def read_recipe(find: Find, files: Bundled, size: int, context: int, labels: int) -> Recipe:
    """`size` and `context` are the network's, and `labels` the outputs of its classifier."""
    modules = _modules(listing := find(MODULES_FILE))
    text, model = (
        Settings.read(find(name)) if modules else Settings({}, name)
        for name in ("sentence_bert_config.json", "config_sentence_transformers.json")
    )
    config, tokenizer = (Settings.read(files / f"{x}config.json") for x in ("", "tokenizer_"))
    _refuse_unfollowed(text, config)
    prompts = model.section("prompts")
    limit = text.count("max_seq_length", int(min(tokenizer.number("model_max_length", 1e9), 1e9)))
    recipe = Recipe(
        limit=min(limit, context),
        size=size,
        dimensions=model.count("truncate_dim") if "truncate_dim" in model else None,
        lower_case=text.flag("do_lower_case"),
        cuts_start=tokenizer.word("truncation_side", "right") == "left",
        prompts={name: prompts.word(name) for name in prompts.values},
        default_prompt=prompts.word(model.word("default_prompt_name", ""), ""),
    )
    if labels > 1:
        raise config.refusal(
            f"it classifies into {labels} labels, but a reranker has one. "
            "Run it in PyTorch, with pumice.torch.offload."
        )
    kinds = [kind for kind, _ in modules]
    if modules[:1] != [("Transformer", "")] * bool(modules) or (labels and kinds[1:]):
        raise _unsupported(listing, kinds)
    if labels:
        return replace(recipe, steps=(_score_activation(model, config),))
    if modules and (kinds[1:2] != ["Pooling"] or set(kinds[2:]) - {"Dense", "Normalize"}):
        raise _unsupported(listing, kinds)
    for kind, folder in modules[1:]:
        if kind == "Normalize":
            recipe = replace(recipe, steps=(*recipe.steps, normalised))
        elif is_present(path := find(f"{folder}/config.json")):
            settings = Settings.read(path)
            is_pooling = kind == "Pooling"
            recipe = (
                _pooled(recipe, settings) if is_pooling else _dense(recipe, settings, find, folder)
            )
        else:
            raise damaged(path, f"is missing, though {MODULES_FILE} lists its folder")
    return recipe


def _modules(path: Place) -> list[tuple[str, str]]:
    """The class and the folder of each step. Dropout does nothing outside training."""
    if not is_present(path):
        return []
    try:
        listed = [(each["type"], each["path"]) for each in json.loads(read_text(path))]
        found = [(_class_of(kind), folder) for kind, folder in listed]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise damaged(path, "is not a JSON list of modules, each with a type and a path") from None
    if len(found) > _MOST_MODULES or not all(is_inside_folder(folder) for _, folder in found):
        raise damaged(path, f"has over {_MOST_MODULES} modules, or one outside its folder")
    return [module for module in found if module[0] != "Dropout"]


def _class_of(kind: str) -> str:
    """Another package's class keeps its full name, since it may do anything."""
    return kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind


def _unsupported(path: Place, kinds: list[str]) -> ModelError:
    return ModelError(
        f"{path}: its modules are {', '.join(kinds):.200}. Supported are a Transformer in the "
        "model's own folder, then Pooling, then any of Dense and Normalize."
    )


def _refuse_unfollowed(text: Settings, config: Settings) -> None:
    for key in _UNFOLLOWED:
        if text.values.get(key):
            raise text.refusal(f"'{key}' is not supported.")
    if "message" in text.section("modality_config"):
        raise text.refusal("it puts texts into a chat template, which is not supported.")
    if not config.flag("is_causal", True):
        raise config.refusal("is_causal is false, but a decoder's attention is always causal here.")


def _pooled(recipe: Recipe, settings: Settings) -> Recipe:
    old = [name for name, key in _OLD_POOLING_KEYS.items() if settings.flag(key)]
    modes = tuple(settings.items("pooling_mode", str) or old or ["mean"])
    if unknown := set(modes) - set(POOLINGS):
        raise settings.refusal(f"the pooling mode '{min(unknown):.60}' is not supported.")
    pools_prompt = settings.flag("include_prompt", True)
    return replace(recipe, poolings=modes, pools_prompt=pools_prompt, size=len(modes) * recipe.size)


def _dense(recipe: Recipe, settings: Settings, find: Find, folder: str) -> Recipe:
    if settings.flag("use_residual"):
        raise settings.refusal("'use_residual' is not supported.")
    if not isinstance(path := find(f"{folder}/{SINGLE_FILE}"), Path) or not is_present(path):
        raise ModelError(f"{path} is missing. Save the model again with sentence-transformers.")
    weights, size = Checkpoint(path.parent, Sources(), SINGLE_FILE), settings.count("out_features")
    has_bias = settings.flag("bias", True)
    weights.require(
        [("linear.weight", (size, recipe.size)), *[("linear.bias", (size,))] * has_bias]
    )
    bias = weights.float32("linear.bias") if has_bias else np.zeros(size, np.float32)
    activation = _activation(settings, "activation_function", "Tanh")
    step = Dense(weights.float32("linear.weight"), bias, activation)
    return replace(recipe, steps=(*recipe.steps, step), size=size)


def _score_activation(model: Settings, config: Settings) -> Step:
    """Each release of sentence-transformers has kept it in another place."""
    for settings in (model, config.section("sentence_transformers")):
        if "activation_fn" in settings:
            return _activation(settings, "activation_fn", "")
    return _activation(config, "sbert_ce_default_activation_function", "Sigmoid")


def _activation(settings: Settings, key: str, default: str) -> Step:
    name = settings.word(key, f"torch.{default}")
    if not name.startswith("torch.") or name.rpartition(".")[2] not in ACTIVATIONS:
        raise settings.refusal(f"{key} '{name:.60}' is not one of {', '.join(ACTIVATIONS)}.")
    return ACTIVATIONS[name.rpartition(".")[2]]
