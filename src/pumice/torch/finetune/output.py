"""The output folder, kept so that a kill or a power cut at any moment loses only recent steps.

A run works in a subfolder. A checkpoint there counts once it is marked as whole, and an earlier
result stays until the new one is complete. The folder is locked while a run uses it.
"""

import fcntl
import json
import os
import shutil
from pathlib import Path
from typing import Any

SUMMARY = "finetune.json"
PLOT = "loss.svg"
FORMAT = 1
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)
_RESULT_FILES = (
    SUMMARY,
    PLOT,
    "adapter_config.json",
    "adapter_model.*",
    "config.json",
    "generation_config.json",
    "model.safetensors*",
    "model-*-of-*.safetensors",
    *TOKENIZER_FILES,
)
_WHOLE = "whole"


class Output:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.work = folder / "pumice-unfinished"
        self.staging = self.work / "result"
        self._run = self.work / "run.json"
        self._lock: int | None = None

    def claim(self, settings: dict[str, Any], overwrite: bool) -> None:
        """Takes the folder for a run with these settings, new or resumed."""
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
        earlier = self._earlier_settings()
        if earlier == settings:
            return
        if not overwrite:
            self._check_nothing_is_lost(earlier, settings)
        self._clear_work()
        self.work.mkdir()
        self._run.write_text(json.dumps({"format": FORMAT, "settings": settings}), "utf-8")
        _sync(self._run, self.work, self.folder)

    def release(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def checkpoint(self, step: int) -> Path:
        """Where the Trainer saves after `step`."""
        return self.work / f"checkpoint-{step}"

    def whole_steps(self) -> set[int]:
        marks = self.work.glob(f"checkpoint-*/{_WHOLE}")
        return {int(mark.parent.name.rpartition("-")[2]) for mark in marks}

    def mark_whole(self, step: int) -> None:
        folder = self.checkpoint(step)
        _sync(*folder.iterdir(), folder)
        (folder / _WHOLE).touch()
        _sync(folder, self.work)

    def keep_only(self, step: int | None) -> None:
        for folder in self.work.glob("checkpoint-*"):
            if step is None or folder != self.checkpoint(step):
                (folder / _WHOLE).unlink(missing_ok=True)
                shutil.rmtree(folder)

    def new_staging(self) -> Path:
        """An empty folder in which to write the result."""
        shutil.rmtree(self.staging, ignore_errors=True)
        self.staging.mkdir()
        return self.staging

    def publish(self) -> None:
        """Moves the result into place. Its summary comes last, and so vouches for the rest."""
        files = sorted(_result_files(self.staging), key=lambda path: path.name == SUMMARY)
        _sync(*files)
        for path in _result_files(self.folder):
            path.unlink()
        for path in files:
            path.replace(self.folder / path.name)
        _sync(self.folder)
        self._clear_work()

    def _earlier_settings(self) -> dict[str, Any] | None:
        try:
            settings: dict[str, Any] = json.loads(self._run.read_bytes())["settings"]
        except (FileNotFoundError, ValueError):  # a kill came before or while it was written
            return None
        return settings

    def _check_nothing_is_lost(self, earlier: dict[str, Any] | None, now: dict[str, Any]) -> None:
        if earlier and self.whole_steps():
            raise ValueError(
                f"{self.folder} holds an unfinished run that differs in {differences(earlier, now)}"
                ". Repeat its command to resume it, or add --overwrite to start afresh."
            )
        if found := _result_files(self.folder):
            raise ValueError(
                f"{self.folder} already holds a result ({found[0].name}). "
                "Choose another folder, or add --overwrite to replace it."
            )

    def _clear_work(self) -> None:
        self._run.unlink(missing_ok=True)  # first, so that nothing resumes from what is half gone
        if self.work.exists():
            shutil.rmtree(self.work)


def differences(first: dict[str, Any], second: dict[str, Any]) -> str:
    changed = [key for key in first | second if first.get(key) != second.get(key)]
    return ", ".join(f"{key} ({first.get(key)}, not {second.get(key)})" for key in changed)


def _result_files(folder: Path) -> list[Path]:
    return [path for pattern in _RESULT_FILES for path in sorted(folder.glob(pattern))]


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
