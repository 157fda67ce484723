"""The output folder, kept so that a kill or a power cut at any moment loses only recent steps.

A run works in a subfolder. A checkpoint there counts once it is marked as whole, and an earlier
result stays until the new one is complete. Only files that a run wrote are ever deleted. The folder
is locked while a run uses it.
"""

import fcntl
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pumice.errors import PumiceError
from pumice.host.draft import replacing, sync
from pumice.torch.finetune import ownership
from pumice.torch.finetune.ownership import SUMMARY

FORMAT = 1
_WHOLE = "whole"
_CHECKPOINT = re.compile(r"checkpoint-([0-9]+)")


class Output:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.work = folder / "pumice-unfinished"
        self.staging = self.work / "result"
        self._run = self.work / "run.json"
        self._lock: int | None = None

    def claim(
        self, settings: dict[str, Any], overwrite: bool, weights: Iterable[Path] = ()
    ) -> None:
        """Takes the folder for a run, new or resumed, with these settings and base weights."""
        if self.folder.exists() and not self.folder.is_dir():
            raise ValueError(f"{self.folder} is a file. Give a folder for the output.")
        self.folder.mkdir(parents=True, exist_ok=True)
        self._lock = os.open(self.folder, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(
                f"Another run is writing to {self.folder}. Wait for it, or choose another folder."
            ) from None
        earlier, own = self._earlier_settings(settings, weights), self._own_files()
        ownership.require_own(self.folder, ownership.names_in_the_way(settings["full"]), own)
        if earlier != settings:
            if not overwrite:
                self._check_nothing_is_lost(earlier, settings, own)
            self.keep_only(None)
        with writing(self.work):
            self.work.mkdir(exist_ok=True)
            self._record(settings, own)

    def release(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def checkpoint(self, step: int) -> Path:
        """Where the Trainer saves after `step`."""
        return self.work / f"checkpoint-{step}"

    def whole_steps(self) -> set[int]:
        return {step for step in self._steps() if (self.checkpoint(step) / _WHOLE).exists()}

    def mark_whole(self, step: int) -> None:
        folder = self.checkpoint(step)
        sync(*folder.iterdir(), folder)
        (folder / _WHOLE).touch()
        sync(folder, self.work)

    def keep_only(self, step: int | None) -> None:
        for folder in map(self.checkpoint, self._steps() - {step}):
            (folder / _WHOLE).unlink(missing_ok=True)
            shutil.rmtree(folder)
            sync(self.work)

    def new_staging(self) -> Path:
        """An empty folder in which to write the result."""
        shutil.rmtree(self.staging, ignore_errors=True)
        self.staging.mkdir()
        return self.staging

    def publish(self, settings: dict[str, Any]) -> None:
        """Moves the result into place. Its summary comes last, and so vouches for the rest."""
        names, old = ownership.files_in(self.staging), self._own_files()
        ownership.require_own(
            self.folder, [*names, *ownership.names_in_the_way(settings["full"])], old
        )
        sync(*(self.staging / name for name in names))
        # The record always names what is in the folder, so a run that is killed here can go on.
        self._record(settings, old)
        for name in sorted(old, key=lambda name: name != SUMMARY):
            (self.folder / name).unlink()
        sync(self.folder)
        self._record(settings, json.loads((self.staging / SUMMARY).read_bytes())["files"])
        for name in sorted(names, key=lambda name: name == SUMMARY):
            (self.folder / name).parent.mkdir(exist_ok=True)
            (self.staging / name).replace(self.folder / name)
        sync(self.folder)
        self._run.unlink()  # first, so that nothing resumes from what is half gone
        self.keep_only(None)
        shutil.rmtree(self.staging)
        with suppress(OSError):  # the user may have put something there
            self.work.rmdir()

    def _steps(self) -> set[int]:
        matches = (_CHECKPOINT.fullmatch(path.name) for path in self.work.glob("*"))
        return {int(match[1]) for match in matches if match}

    def _record(self, settings: dict[str, Any], files: dict[str, str]) -> None:
        with replacing(self._run) as file:
            file.write(
                json.dumps({"format": FORMAT, "settings": settings, "files": files}).encode()
            )
        sync(self.folder)

    def _own_files(self) -> dict[str, str]:
        own = {}
        if summary := ownership.read_record(self.folder / SUMMARY):
            own = ownership.recorded_files(self.folder, summary)
            own |= ownership.digests(self.folder, [SUMMARY])
        run = ownership.read_record(self._run)
        # A record that lists no files has moved some into place only if its result was complete.
        if run and ("files" in run or (not summary and (self.staging / SUMMARY).exists())):
            own |= ownership.recorded_files(self.folder, run)
        return own

    def _earlier_settings(
        self, now: dict[str, Any], weights: Iterable[Path]
    ) -> dict[str, Any] | None:
        if not (run := ownership.read_record(self._run)):
            return None
        settings: dict[str, Any] = run["settings"]
        if "base" not in settings:  # a record without the digest: its time tells instead
            started = self._run.stat().st_mtime_ns
            is_same = all(path.stat().st_mtime_ns <= started for path in weights)
            settings["base"] = now.get("base") if is_same else "older files"
        return settings

    def _check_nothing_is_lost(
        self, earlier: dict[str, Any] | None, now: dict[str, Any], own: dict[str, str]
    ) -> None:
        if earlier and self.whole_steps() and earlier | {"base": now.get("base")} == now:
            raise ValueError(
                f"{self.folder} holds an unfinished run, but the model in {now['model']} has "
                "changed since it began. Put its files back to resume the run, or add --overwrite "
                "to start afresh."
            )
        if earlier and self.whole_steps():
            raise ValueError(
                f"{self.folder} holds an unfinished run that differs in {differences(earlier, now)}"
                ". Repeat its command to resume it, or add --overwrite to start afresh."
            )
        if own:
            raise ValueError(
                f"{self.folder} already holds a result ({min(own)}). "
                "Choose another folder, or add --overwrite to replace it."
            )


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure to write at `path` into one line."""
    try:
        yield
    except Exception as error:  # safetensors and PyTorch raise errors of their own
        if (failure := write_failure(path, error)) is None:
            raise
        raise failure from error


def write_failure(path: Path, error: Exception) -> PumiceError | None:
    """None unless the error says that a write failed."""
    if isinstance(error, OSError):
        cause = error.strerror
    elif code := re.search(r"os error (\d+)", str(error)):  # safetensors
        cause = os.strerror(int(code[1]))
    elif "inline_container" in str(error) or "iostream error" in str(error):  # torch.save
        cause = "the disk is full, or takes no more"
    else:
        return None
    return PumiceError(
        f"Can't write {path}: {cause}. Make room there, then repeat the command to resume the run."
    )


def differences(first: dict[str, Any], second: dict[str, Any]) -> str:
    changed = [key for key in first | second if first.get(key) != second.get(key)]
    return ", ".join(f"{key} ({first.get(key)}, not {second.get(key)})" for key in changed)
