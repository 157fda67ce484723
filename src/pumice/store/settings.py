"""Typed access to a model's JSON settings, so that a wrong value is refused by its name."""

from collections.abc import Mapping
from typing import Any

from pumice.errors import ModelError
from pumice.store.small import Place, read_json

_FLOAT32_MAX = 3.4e38


class Settings:
    """A JSON object, in which null means the same as absent. `source` names it in errors."""

    def __init__(self, values: Mapping[str, Any], source: str) -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self.source = source
        self._nulls = dict.fromkeys(values.keys() - self.values.keys())

    @staticmethod
    def read(path: Place) -> "Settings":
        """Those of a file, or none if there is no such file."""
        return Settings(read_json(path), str(path))

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def with_defaults(self, **defaults: Any) -> "Settings":
        return Settings(self._nulls | defaults | self.values, self.source)

    def is_null(self, key: str) -> bool:
        """For the few keys where null switches off what is on by default."""
        return key in self._nulls

    def refusal(self, reason: str) -> ModelError:
        return ModelError(f"{self.source}: {reason}")

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self.values.get(key, default)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int or not least <= value < 2**31:
            raise self._wrong(key, f"a whole number of at least {least}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value: Any = self.values.get(key, default)
        if type(value) not in (int, float) or not 0 < value < _FLOAT32_MAX:
            raise self._wrong(key, "a positive number")
        return float(value)

    def share(self, key: str, default: float) -> float:
        value: Any = self.values.get(key, default)
        if type(value) not in (int, float) or not 0 <= value <= 1:
            raise self._wrong(key, "a number from 0 to 1")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.values.get(key, default)
        if value not in (True, False):
            raise self._wrong(key, "true or false")
        return bool(value)

    def word(self, key: str, default: str | None = None) -> str:
        value = self.values.get(key, default)
        if not isinstance(value, str):
            raise self._wrong(key, "a string")
        return value

    def items(self, key: str, kind: type) -> list[Any]:
        """A list of values of one type. A lone value counts as a list of one."""
        value = self.values.get(key, [])
        values = value if isinstance(value, list) else [value]
        if any(type(each) is not kind for each in values):
            raise self._wrong(key, f"a list of {kind.__name__} values")
        return values

    def section(self, key: str) -> "Settings":
        value = self.values.get(key, {})
        if not isinstance(value, dict):
            raise self._wrong(key, "an object")
        return Settings(value, f"{self.source}, {key}")

    def _wrong(self, key: str, wanted: str) -> ModelError:
        found = f"{self.values[key]!r:.60}" if key in self.values else "missing"
        return self.refusal(f"'{key}' must be {wanted}, but is {found}.")
