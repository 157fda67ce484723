"""Finds a GGUF file: on disk, or as OWNER/REPO:QUANT in the Hugging Face cache or on the Hub."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from pumice.errors import ModelError
from pumice.store.download import fetch, list_files
from pumice.store.gguf.header import MAGIC, PART, part_names
from pumice.store.hub import HUB_NAME
from pumice.store.small import is_present

# A repository keeps these beside its models: image encoders, calibration data and draft heads.
_NO_MODEL = re.compile(r"mmproj|imatrix|(^|/)(mtp|eagle3|dflash)-", re.IGNORECASE)
_QUANT = re.compile(r"(?:^|[-._/])((?:I?Q|TQ|B?F|FP|MXFP|NVFP)\d\w*)(?=[-.])", re.IGNORECASE)


def find_gguf(name: str | os.PathLike[str]) -> Path | None:
    """The file, or its first part, if `name` stands for one. Ollama's files have no suffix."""
    path = Path(os.path.expanduser(name))
    if is_present(path):
        with path.open("rb") as file:
            return path if file.read(4) == MAGIC or path.suffix.lower() == ".gguf" else None
    repository, _, quant = os.fspath(name).partition(":")
    if isinstance(name, str) and quant and HUB_NAME.fullmatch(repository) and not path.exists():
        return _cached(repository, quant) or _download(repository, quant)
    return None


def _cached(repository: str, quant: str) -> Path | None:
    """Downloading another file may have moved the main branch on, so older commits count too."""
    from huggingface_hub import CacheNotFound, constants, scan_cache_dir

    try:
        found = scan_cache_dir(constants.HF_HUB_CACHE).repos
    except CacheNotFound:
        return None
    mine = (each for each in found if (each.repo_type, each.repo_id) == ("model", repository))
    commits = [commit for each in mine for commit in each.revisions]
    for commit in sorted(commits, key=lambda c: ("main" not in c.refs, -c.last_modified)):
        files = {str(file.file_path.relative_to(commit.snapshot_path)) for file in commit.files}
        if len(chosen := matching(files, quant)) == 1 and files >= set(part_names(chosen[0])):
            return commit.snapshot_path / chosen[0]
    return None


def _download(repository: str, quant: str) -> Path:
    files = list_files(repository)
    if len(chosen := matching(files, quant)) > 1:
        raise ModelError(
            f"{repository} has several files for {quant}: {', '.join(chosen[:20])}. "
            "Put one of these names after the colon."
        )
    if not chosen:
        quants = {found[1] for file in _models(files) for found in _QUANT.finditer(file)}
        others = ", ".join(sorted(quants) or _models(files)[:20])
        cure = f"Choose one of {others}." if others else "Leave out the colon and what follows."
        raise ModelError(f"{repository} has no GGUF file for {quant}. {cure}")
    paths = [fetch(repository, part, None) for part in part_names(chosen[0])]
    return paths[0]


def short_names(files: Collection[str]) -> list[str]:
    """For each model among a repository's files, what finds it after the colon."""

    def short(file: str) -> str:
        quants = (found[1] for found in _QUANT.finditer(file))
        return next((quant for quant in quants if matching(files, quant) == [file]), file)

    return list(map(short, _models(files)))


def _models(files: Collection[str]) -> list[str]:
    """The files that hold a model, or the first part of one."""
    models = (f for f in sorted(files) if f.lower().endswith(".gguf") and not _NO_MODEL.search(f))
    return [file for file in models if not (part := PART.fullmatch(file)) or int(part[2]) == 1]


def matching(files: Collection[str], quant: str) -> list[str]:
    """`quant` is a file's name, or a whole word of it: F16 doesn't find BF16, nor Q6_K Q6_K_L."""
    if quant in files:
        return part_names(quant)[:1]
    word = re.compile(rf"(^|[-._/]){re.escape(quant)}[-.]", re.IGNORECASE)
    found = [file for file in _models(files) if word.search(file)]
    # Some repositories have a model both whole and in parts.
    return [f for f in found if not (part := PART.fullmatch(f)) or f"{part[1]}.gguf" not in found]
