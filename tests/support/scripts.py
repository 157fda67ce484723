"""Loads the checkout's scripts, which are not part of the package."""

import runpy
from pathlib import Path
from types import SimpleNamespace

ROOT = Path(__file__).parents[2]


def script(path):
    return SimpleNamespace(**runpy.run_path(str(ROOT / path)))
