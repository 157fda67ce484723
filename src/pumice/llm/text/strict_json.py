"""Reads only such JSON as can be written again: Python's reader lets more through."""

import json
import math
import re
from typing import Any

MAX_DEPTH = 64

_SURROGATE = re.compile("[\ud800-\udfff]")
_TOO_DEEP = f"it nests deeper than {MAX_DEPTH} levels"
# Models write line breaks inside strings as they are.
_LENIENT = json.JSONDecoder(strict=False)


def read_json(content: str | bytes) -> Any:
    """Raises ValueError, with the reason as a clause."""
    try:
        return _checked(json.loads(content))
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None


def read_leading_json(text: str) -> tuple[Any, int]:
    """The value that a model's text starts with, and where it ends. Raises ValueError."""
    try:
        value, end = _LENIENT.raw_decode(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    return _checked(value), end


def _checked(value: Any) -> Any:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for item in level:
            if isinstance(item, dict):
                below += [*item, *item.values()]
            elif isinstance(item, list):
                below += item
            elif isinstance(item, float) and not math.isfinite(item):
                raise ValueError("a number is NaN or infinite")
            elif isinstance(item, str) and _SURROGATE.search(item):
                raise ValueError("a string has a lone surrogate, which is not Unicode")
        if not below:
            return value
        level = below
    raise ValueError(_TOO_DEEP)
