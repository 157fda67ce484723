"""The folders in which pumice keeps things for a user, by the XDG specification."""

import os
from pathlib import Path


def cache_folder() -> Path:
    return _home("XDG_CACHE_HOME", "~/.cache")


def state_folder() -> Path:
    return _home("XDG_STATE_HOME", "~/.local/state")


def _home(variable: str, default: str) -> Path:
    home = Path(os.environ.get(variable, ""))
    return (home if home.is_absolute() else Path(os.path.expanduser(default))) / "pumice"
