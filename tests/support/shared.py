"""Third-party traces and ABI tables, which may lie beside the checkout but aren't part of it."""

from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[3] / "shared"

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="no reference material in ../shared")
