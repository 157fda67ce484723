"""Asks the Hugging Face Hub for listings and files, and says why it didn't give them.

huggingface_hub takes long to import, so each function imports what it needs.
"""

import fcntl
import hashlib
import re
from difflib import get_close_matches
from pathlib import Path

from pumice.errors import ModelError

_TIMEOUT_SECONDS = 10
_LARGE_FILES = (".safetensors", ".gguf")


def list_files(name: str) -> set[str]:
    from huggingface_hub import HfApi

    # The Hub client's errors share no base: they come from whichever HTTP library it uses.
    try:
        listing = HfApi().model_info(name, timeout=_TIMEOUT_SECONDS)
    except Exception as error:
        raise _failure(name, "", error) from error
    return {file.rfilename for file in listing.siblings or ()}


def fetch(name: str, file: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        if file.lower().endswith(_LARGE_FILES):
            _fetch_resuming(name, file, revision)
        return Path(hf_hub_download(name, file, revision=revision))
    except Exception as error:
        raise _failure(name, f"/{file}", error) from error


def fetch_those_present(name: str, files: list[str], revision: str) -> None:
    """It also stores the repository's listing in the cache."""
    from huggingface_hub import snapshot_download

    try:
        snapshot_download(name, revision=revision, allow_patterns=files)
    except Exception as error:
        raise _failure(name, "", error) from error


def _fetch_resuming(name: str, file: str, revision: str | None) -> None:
    """Puts the file's content where the client looks for it. Its own downloads start afresh."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url
    from huggingface_hub.file_download import http_get
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    planned = hf_hub_download(name, file, revision=revision, dry_run=True)
    if not planned.will_download:
        return
    url = hf_hub_url(name, file, revision=planned.commit_hash)
    digest, size = get_hf_file_metadata(url).etag or "", planned.file_size or 0
    if not re.fullmatch("[0-9a-f]{64}", digest):  # nothing could check the pieces
        return
    blob = Path(planned.local_path).parents[file.count("/") + 2] / "blobs" / digest
    blob.parent.mkdir(parents=True, exist_ok=True)
    with (part := blob.with_suffix(".pumice.incomplete")).open("a+b") as content:
        fcntl.flock(content, fcntl.LOCK_EX)
        if blob.exists():  # another process has just got it
            return part.unlink(missing_ok=True)
        if (held := content.seek(0, 2)) > size:
            held = content.truncate(0)
        headers = build_hf_headers()
        http_get(
            url,
            content,
            resume_size=held,
            headers=headers,
            expected_size=size,
            displayed_filename=file,
        )
        content.seek(0)
        found = hashlib.sha256()
        while block := content.read(1 << 20):
            found.update(block)
        if found.hexdigest() != digest:
            part.unlink()
            raise OSError("it came damaged, and the next try starts afresh")
        part.replace(blob)


def downloaded_like(name: str) -> str:
    """A suggestion, if the cache has a model of nearly this name."""
    from huggingface_hub import constants

    folders = Path(constants.HF_HUB_CACHE).glob("models--*")
    names = [folder.name.removeprefix("models--").replace("--", "/") for folder in folders]
    known = {form.lower(): x for x in names if x != name for form in (x, x.rpartition("/")[2])}
    near = get_close_matches(name.lower()[:200], known, 1, 0.8)
    return f" Did you mean {known[near[0]]}?" if near else ""


def _failure(name: str, file: str, error: Exception) -> ModelError:
    from huggingface_hub.errors import GatedRepoError

    causes = [error, error.__cause__, error.__cause__ and error.__cause__.__cause__]
    if any(isinstance(cause, GatedRepoError) for cause in causes):
        return ModelError(
            f"{name} is gated: its owner must grant you access. Ask for that at "
            f"https://huggingface.co/{name}, and then run 'hf auth login'."
        )
    statuses = (getattr(getattr(cause, "response", None), "status_code", 0) for cause in causes)
    if status := next((each for each in statuses if each in (401, 403, 404)), None):
        return ModelError(
            f"'{name}{file}' is not on this machine, and the Hub doesn't give it (HTTP {status})."
            + ((not file and downloaded_like(name)) or " Check the name.")
            + " For a private model, run 'hf auth login'."
        )
    reason = str(error).partition("\n")[0] or type(error).__name__
    return ModelError(
        f"'{name}{file}' is not wholly on this machine and can't be downloaded ({reason}). Check "
        "the connection and the disk, or give the path of a model's folder."
        + ("" if file else downloaded_like(name))
    )
