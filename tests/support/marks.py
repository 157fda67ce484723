"""Marks for single cases of a parametrised test."""

import pytest


def slow(*values):
    """A case that only `make test-slow` runs: the full size, or one more combination."""
    return pytest.param(*values, marks=pytest.mark.slow)
