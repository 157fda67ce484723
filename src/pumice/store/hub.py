"""Finds a model's folder: on disk, in the Hugging Face cache, or by downloading what is needed.

A model that is wholly in the cache is used as it is, with no connection.
"""

import os
import re
from collections.abc import Callable
from pathlib import Path

from pumice.errors import ModelError
from pumice.runtime.packs.container import is_pack
from pumice.store.checkpoint import (
    read_index,
    refusal_of_other_formats,
    weight_files,
)
from pumice.store.small import MODULES_FILE, SMALL_FILES, check_is_not_a_stand_in

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_TIMEOUT_SECONDS = 10
_ALWAYS_FETCHED = (*SMALL_FILES, MODULES_FILE)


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
        )
    return _from_hub(name, check)


def find_config_folder(name: str) -> Path:
    """A folder with the model's config.json, which is all that it may hold."""
    path = Path(os.path.expanduser(name))
    if path.name == "config.json" and path.is_file():
        return path.parent
    if path.exists() or path.suffix.lower() == ".gguf" or not HUB_NAME.fullmatch(name):
        return find_folder(name)
    cached = _cached_snapshot(name)
    return cached or fetch(name, "config.json", None).parent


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
        exists = not try_to_load_from_cache(name, file) and file in list_files(name)
    return fetch(name, file, revision=folder.name) if exists else folder / file


def _cached_snapshot(name: str) -> Path | None:
    """The cache's folder for the main branch, if it has the config."""
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(name, "config.json")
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


def list_files(name: str) -> set[str]:
    from huggingface_hub import HfApi

    # The Hub client's errors share no base: they come from whichever HTTP library it uses.
    try:
        listing = HfApi().model_info(name, timeout=_TIMEOUT_SECONDS)
    except Exception as error:
        raise _download_failure(name, error) from error
    return {file.rfilename for file in listing.siblings or ()}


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
        return all(try_to_load_from_cache(name, file) for file in SMALL_FILES if "/" not in file)
    return all((snapshot / file).is_file() for file in _ALWAYS_FETCHED if file in listed)


def _download(name: str, files: set[str], check: Callable[[Path], object] | None) -> Path:
    from huggingface_hub import snapshot_download

    if "config.json" not in files or not any(file.endswith(".safetensors") for file in files):
        raise refusal_of_other_formats(name, files)
    folder = fetch(name, "config.json", revision=None).parent
    if check:
        check(folder)
    weights = next((file for file in weight_files(folder / "config.json") if file in files), None)
    if weights is None:
        raise refusal_of_other_formats(name, files)
    try:  # this call also stores the repository's listing
        snapshot_download(name, revision=folder.name, allow_patterns=list(_ALWAYS_FETCHED))
    except Exception as error:
        raise _download_failure(name, error) from error
    for shard in _shards(fetch(name, weights, revision=folder.name)):
        fetch(name, shard, revision=folder.name)
    return folder


def fetch(name: str, file: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, file, revision=revision))
    except Exception as error:
        raise _download_failure(f"{name}/{file}", error) from error


def _download_failure(what: str, error: Exception) -> ModelError:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404):
        return ModelError(
            f"'{what}' is not on this machine, and the Hub doesn't give it (HTTP {status}). "
            "Check the name. For a gated or private model, get access and run 'hf auth login'."
        )
    reason = str(error).partition("\n")[0] or type(error).__name__
    return ModelError(
        f"'{what}' is not wholly on this machine and can't be downloaded ({reason}). "
        "Check the connection and the disk, or give the path of a model's folder."
    )
