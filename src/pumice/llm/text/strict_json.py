"""Reads only such JSON as can be written again: Python's reader lets more through."""

import json
import math
import re
from typing import Any

MAX_DEPTH = 64

_SURROGATE = re.compile("[\ud800-\udfff]")
_TOO_DEEP = f"it nests deeper than {MAX_DEPTH} levels"


def read_json(content: str | bytes) -> Any:
    """Raises ValueError, with the reason as a clause."""
    try:
        return _checked(json.loads(content))
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None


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
