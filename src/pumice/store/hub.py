"""Finds a model's folder: on disk, in the Hugging Face cache, or by downloading what is needed.

A model that is wholly in the cache is used as it is, with no connection.
"""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from pumice.errors import ModelError
from pumice.runtime.packs.container import is_pack
from pumice.store.adapter import CONFIG_FILE, WEIGHTS_FILE
from pumice.store.checkpoint import (
    INDEX_FILE,
    SINGLE_FILE,
    read_index,
    refusal_of_other_formats,
    weight_files,
)
from pumice.store.download import downloaded_like, fetch, fetch_those_present, list_files
from pumice.store.small import MODULES_FILE, SMALL_FILES, check_is_not_a_stand_in

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_HUB_ADDRESS = re.compile(r"(?:https?://)?(?:www\.)?(?:hf\.co|huggingface\.co)/([^?#]*).*", re.I)
_PLACE_IN_REPOSITORY = re.compile(
    r"([^/]+/[^/]+)(?:/(?:tree|blob|resolve)/main(?:/(.+\.gguf))?)?/?"
)
_OLLAMA_NAME = re.compile(r"[a-z-]+[0-9:][a-z0-9.:-]*(_\w+)?")
_NOT_OLLAMA = " For Ollama's qwen3:1.7b, that is Qwen/Qwen3-1.7B: look yours up on huggingface.co."
_ALWAYS_FETCHED = (*SMALL_FILES, MODULES_FILE)
_Name = TypeVar("_Name", bound=str | os.PathLike[str])


def plain_name(name: _Name) -> _Name | str:
    """The Hub name in an address from a browser or from Ollama. Any other name stays as it is."""
    if not isinstance(name, str) or os.path.exists(name):
        return name
    if not (address := _HUB_ADDRESS.fullmatch(name)):
        return name
    if not (place := _PLACE_IN_REPOSITORY.fullmatch(address[1])):
        raise ModelError(
            f"{name} is not the page of a model, or of a GGUF file on its main branch. "
            "Give OWNER/MODEL, or download that revision with `hf download` and give its folder."
        )
    return f"{place[1]}:{place[2]}" if place[2] else place[1].removesuffix(":latest")


def find_adapter(name: str | os.PathLike[str]) -> str | os.PathLike[str]:
    """Its folder, which is downloaded if the name is a Hub name."""
    if not _is_remote(name):
        return name
    if cached := cached_adapter(name := os.fspath(name)):
        return cached
    if missing := {CONFIG_FILE, WEIGHTS_FILE} - list_files(name):
        raise ModelError(f"{name} has no {min(missing)}. Give a PEFT adapter in safetensors.")
    folder = fetch(name, CONFIG_FILE, None).parent
    fetch_those_present(name, list(SMALL_FILES), folder.name)
    return fetch(name, WEIGHTS_FILE, folder.name).parent


def is_lone_adapter(name: str | os.PathLike[str]) -> bool:
    """Whether a name that was given for a model has only an adapter."""
    if not _is_remote(name):
        folder = Path(os.path.expanduser(name))
        return (folder / CONFIG_FILE).is_file() and not _has_weights(folder)
    if cached_model(name := os.fspath(name)):
        return False
    if cached_adapter(name):
        return True
    files = list_files(name)
    return CONFIG_FILE in files and files.isdisjoint([SINGLE_FILE, INDEX_FILE])


def cached_model(name: str) -> Path | None:
    folder = _cached_snapshot(name)
    return folder if folder and _has_weights(folder) else None


def cached_adapter(name: str) -> Path | None:
    folder = _cached_snapshot(name, CONFIG_FILE)
    is_whole = folder and (folder / WEIGHTS_FILE).is_file() and _has_small_files(name, folder)
    return folder if is_whole else None


def _is_remote(name: str | os.PathLike[str]) -> bool:
    is_name = isinstance(name, str) and HUB_NAME.fullmatch(name) and not os.path.exists(name)
    return bool(is_name) and not os.fspath(name).lower().endswith(".gguf")


def find_pack(name: str | os.PathLike[str]) -> Path | None:
    """The file of that name, if its content is a pack's."""
    path = Path(os.path.expanduser(name))
    return path if is_pack(path) else None


def find_folder(
    name_or_folder: str | os.PathLike[str], check: Callable[[Path], object] | None = None
) -> Path:
    """`check` sees a download when only its config is there, and may raise to spare the rest."""
    name = os.fspath(name_or_folder)
    path = Path(os.path.expanduser(name))
    if name and path.is_dir():
        return path
    if is_pack(path):
        raise ModelError(
            f"{name} is a pack, which holds only rounded weights. "
            "Give the model that it was packed from."
        )
    if path.suffix.lower() == ".gguf":
        if not path.exists():
            raise ModelError(f"There is no GGUF file '{name}'. Check the path.")
        raise ModelError(f"{name} is a GGUF file. Give the model that it was converted from.")
    if path.is_file():
        with path.open("rb") as file:
            check_is_not_a_stand_in(path, file.read(256))
        raise ModelError(
            f"{name} is a file, but doesn't start as a pack or a GGUF file does. "
            "Give the model's folder, which holds config.json, or an undamaged pack."
        )
    if not isinstance(name_or_folder, str) or not HUB_NAME.fullmatch(name):
        raise ModelError(
            f"There is no folder or pack '{name}'. Give one, or a Hub name as OWNER/MODEL."
            + (downloaded_like(name) or _NOT_OLLAMA * bool(_OLLAMA_NAME.fullmatch(name)))
        )
    return _from_hub(name, check)


def find_config_folder(name: str) -> Path:
    """A folder with the model's config.json, which is all that it may hold."""
    path = Path(os.path.expanduser(name))
    if path.name == "config.json" and path.is_file():
        return path.parent
    if path.exists() or path.suffix.lower() == ".gguf" or not HUB_NAME.fullmatch(name):
        return find_folder(name)
    if cached := _cached_snapshot(name):
        return cached
    if "config.json" not in (files := list_files(name)):
        raise refusal_of_other_formats(name, files)
    return fetch(name, "config.json", None).parent


def find_file(name_or_folder: str | os.PathLike[str], folder: Path, file: str) -> Path:
    """A further file in what `find_folder` gave. If the path leads nowhere, the model has none."""
    if (folder / file).is_file() or Path(os.path.expanduser(name_or_folder)).is_dir():
        return folder / file
    from huggingface_hub import get_cached_repo_tree, try_to_load_from_cache
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    name = os.fspath(name_or_folder)
    try:
        exists = file in {each.path for each in get_cached_repo_tree(name)}
    except CachedRepoTreeNotFoundError:  # the cache may have a mark that the file doesn't exist
        if not try_to_load_from_cache(name, file):
            list_files(name)  # which fails without a connection, as the next call doesn't
            fetch_those_present(name, [file], folder.name)  # later loads need no connection
        return folder / file
    return fetch(name, file, revision=folder.name) if exists else folder / file


def _cached_snapshot(name: str, config_file: str = "config.json") -> Path | None:
    """The cache's folder for the main branch, if it has the config."""
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(name, config_file)
    except (OSError, ValueError):  # the download then says what is wrong with the name or the disk
        return None
    return Path(config).parent if isinstance(config, str) else None


def _from_hub(name: str, check: Callable[[Path], object] | None) -> Path:
    cached = _cached_snapshot(name)
    if cached and _has_weights(cached) and _has_small_files(name, cached):
        return cached
    try:
        files = list_files(name)
    except ModelError:
        if cached and _has_weights(cached):
            return cached
        raise
    return _download(name, files, check)


def _shards(file: Path) -> list[str]:
    return sorted(set(read_index(file).values())) if file.suffix == ".json" else []


def _has_weights(folder: Path) -> bool:
    for file in weight_files(folder / "config.json"):
        if (folder / file).is_file():
            return all((folder / shard).is_file() for shard in _shards(folder / file))
    return False


def _has_small_files(name: str, snapshot: Path) -> bool:
    """Whether the cache holds each small file, or the Hub's word that there is none."""
    from huggingface_hub import get_cached_repo_tree, try_to_load_from_cache
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    try:
        listed = {file.path for file in get_cached_repo_tree(name)}
    except CachedRepoTreeNotFoundError:
        # transformers stores no listing. It leaves a mark for each file that it asked for in vain.
        # It never asks for the one file that tells Qwen3-Embedding from a language model.
        wanted = _ALWAYS_FETCHED if "embed" in name.lower() else SMALL_FILES
        return all(try_to_load_from_cache(name, file) for file in wanted if "/" not in file)
    return all((snapshot / file).is_file() for file in _ALWAYS_FETCHED if file in listed)


def _download(name: str, files: set[str], check: Callable[[Path], object] | None) -> Path:
    if "config.json" not in files or not any(file.endswith(".safetensors") for file in files):
        raise refusal_of_other_formats(name, files)
    folder = fetch(name, "config.json", revision=None).parent
    if check:
        check(folder)
    weights = next((file for file in weight_files(folder / "config.json") if file in files), None)
    if weights is None:
        raise refusal_of_other_formats(name, files)
    fetch_those_present(name, list(_ALWAYS_FETCHED), folder.name)
    for shard in _shards(fetch(name, weights, revision=folder.name)):
        fetch(name, shard, revision=folder.name)
    return folder
