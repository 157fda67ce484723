"""The models in the Hugging Face cache, which other programs share, and their removal."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import (
    CachedFileInfo,
    CachedRepoInfo,
    CacheNotFound,
    HFCacheInfo,
    constants,
    scan_cache_dir,
)

from pumice.errors import ModelError
from pumice.store.download import downloaded_like
from pumice.store.gguf.finding import matching, short_names
from pumice.store.gguf.header import part_names
from pumice.store.hub import cached_adapter, cached_model


class Download(NamedTuple):
    name: str
    path: Path | None
    """Its folder or its first GGUF file, if all of it is here."""
    nbytes: int
    is_unfinished: bool


class Library:
    def __init__(self) -> None:
        try:
            self._cache = scan_cache_dir(constants.HF_HUB_CACHE)
        except CacheNotFound:
            self._cache = None  # type: ignore[assignment]
        repos = self._cache.repos if self._cache else ()
        self._repos = {each.repo_id: each for each in repos if each.repo_type == "model"}

    def downloads(self) -> Iterator[Download]:
        for name, repo in sorted(self._repos.items()):
            partial = sum(x.stat().st_size for x in repo.repo_path.glob("blobs/*.incomplete"))
            files, size = _files(repo), repo.size_on_disk + partial
            for quant in (quants := short_names(files)):
                parts = _gguf_parts(repo, quant)
                own = sum({part.blob_path: part.size_on_disk for part in parts}.values())
                is_whole = files.keys() >= set(part_names(first := matching(files, quant)[0]))
                yield Download(
                    f"{name}:{quant}",
                    files[first].file_path if is_whole else None,
                    own,
                    not is_whole,
                )
                size -= own
            if (path := cached_model(name) or cached_adapter(name)) or partial or not quants:
                yield Download(name, path, size, bool(partial) and not path)

    def require(self, name: str) -> None:
        """That the name is one download's. A near miss is never taken for it."""
        repository, _, quant = name.partition(":")
        if Path(name).expanduser().exists() and repository not in self._repos:
            raise ModelError(
                f"{name} is your own file or folder, so pumice leaves it. "
                f"`pumice cache clear {name}` deletes what was cached for it."
            )
        if repository not in self._repos:
            cure = downloaded_like(repository) or " See `pumice list`."
            raise ModelError(f"{name} is not downloaded.{cure}")
        files = _files(self._repos[repository])
        if quant and len(matching(files, quant)) != 1:
            held = ", ".join(short_names(files)) or "no GGUF file"
            raise ModelError(f"{name} names no single download. That repository has {held} here.")

    def remove(self, name: str) -> int:
        """Gives the bytes that were freed. Without a colon, the whole repository goes."""
        repository, _, quant = name.partition(":")
        repo = self._repos[repository]
        # A copy of a repository has the same commits, so the others must be out of sight.
        alone: HFCacheInfo = replace(self._cache, repos=frozenset([repo]))
        parts = _gguf_parts(repo, quant) if quant else []
        if parts and len(parts) < sum(len(commit.files) for commit in repo.revisions):
            deletion = alone.delete_files(*parts)
        else:
            deletion = replace(
                alone.delete_revisions(*(commit.commit_hash for commit in repo.revisions)),
                repos=frozenset([repo.repo_path]),
            )
        deletion.execute()
        if any(path.exists() for path in (*deletion.repos, *deletion.blobs)):
            raise ModelError(f"Can't delete all of {repo.repo_path}. Check who owns it.")
        return deletion.expected_freed_size


def _files(repo: CachedRepoInfo) -> dict[str, CachedFileInfo]:
    return dict(_each_file(repo))


def _each_file(repo: CachedRepoInfo) -> Iterator[tuple[str, CachedFileInfo]]:
    for commit in sorted(repo.revisions, key=lambda each: "main" in each.refs):
        for file in commit.files:
            yield str(file.file_path.relative_to(commit.snapshot_path)), file


def _gguf_parts(repo: CachedRepoInfo, quant: str) -> list[CachedFileInfo]:
    names = part_names(matching(_files(repo), quant)[0])
    return [file for name, file in _each_file(repo) if name in names]
