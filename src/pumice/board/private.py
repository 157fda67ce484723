"""Takes out of a report whatever could say whose board it is."""

import getpass
import re
import socket
from contextlib import suppress
from typing import Any

_PRIVATE_KEYS = ("serial", "report", "refit_stored_in", "cure")
# These hold the kernel's or a library's words, in which a name may turn up.
_FREE_TEXTS = ("text", "detail", "failure", "host", "driver")
_PATTERNS = {
    "ADDRESS": r"\w+://[^\s)]+|[\w.+-]+@[\w.-]+|\b(\d{1,3}\.){3}\d{1,3}\b|\b0x[0-9a-f]{7,}\b"
    r"|(?<![\w:])([0-9a-f]{0,4}:){3,7}[0-9a-f]{1,4}\b|\b[0-9a-f]{1,4}::[0-9a-f]+\b",
    "PATH": r"(?<![\w/])~?/[^\s,;'\"`)]+",
}


def without_private(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {k: without_private(x, k) for k, x in value.items() if k not in _PRIVATE_KEYS}
    if isinstance(value, list):
        return [without_private(item, key) for item in value]
    if not isinstance(value, str):
        return value
    for stand_in, pattern in _PATTERNS.items():
        value = re.sub(pattern, stand_in, value, flags=re.IGNORECASE)
    for name in _own_names() if key in _FREE_TEXTS else ():
        value = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", "NAME", value, flags=re.I)
    return value


def _own_names() -> list[str]:
    names = [host := socket.gethostname(), host.partition(".")[0]]
    with suppress(KeyError, OSError):  # a container's user may have no name
        names.append(getpass.getuser())
    return [name for name in names if name not in ("", "root")]
