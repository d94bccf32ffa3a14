"""A model's config.json, with a check on each value that is read."""

from collections.abc import Collection, Mapping
from math import isfinite
from typing import Any

from terrazzo.diagnostics import printable
from terrazzo.host.operands import either

_MAX_SIZE = 2**31 - 1


class Unsupported(ValueError):
    """A model that may be valid, but that no architecture here runs. transformers may still run it."""


class Config:
    """Settings by their keys in config.json. An absent key takes its default, and null counts as unset.

    Args:
        settings: The parsed file, or one of the objects in it.
        source: What messages call the settings, such as the file's path.
    """

    def __init__(self, settings: Mapping[str, Any], source: str) -> None:
        self.settings, self.source = settings, source

    def __contains__(self, key: str) -> bool:
        return self.settings.get(key) is not None

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        return Config({**defaults, **self.settings}, self.source)

    def section(self, key: str) -> "Config":
        """Return a nested object, which is empty if it is unset."""
        value = self._value(key, {})
        self.check(isinstance(value, Mapping), key, "be an object")
        return Config(value, f"{self.source}: {key}")

    def size(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        value = self._value(key, default)
        self.check(type(value) is int and least <= value <= _MAX_SIZE, key, f"be an integer, {least} or more")
        return int(value)

    def number(self, key: str, default: float | None = None, *, is_positive: bool = True) -> float:
        value = self._value(key, default)
        is_valid = type(value) in (int, float) and abs(value) < 1e38 and isfinite(value)
        is_valid = is_valid and (value > 0 if is_positive else value >= 0)
        self.check(is_valid, key, f"be a number, {'above 0' if is_positive else '0 or more'}")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self._value(key, default)
        self.check(type(value) in (bool, int) and value in (0, 1), key, "be true or false")
        return bool(value)

    def integers(self, key: str) -> list[int]:
        """Return a list of integers, which is empty if it is unset."""
        values = self._value(key, [])
        is_valid = isinstance(values, list | tuple) and all(type(each) is int for each in values)
        self.check(is_valid, key, "be a list of integers")
        return list(values)

    def choice(self, key: str, choices: Collection[str], default: str | None = None) -> str:
        """Return one of `choices`. Any other name is `Unsupported`, since transformers may know it."""
        return self._chosen(key, self._value(key, default), choices)

    def per_layer(self, key: str, choices: Collection[str], default: list[str]) -> list[str]:
        """Return one of `choices` for each layer, as `layer_types` lists them."""
        values, layers = self._value(key, default), self.size("num_hidden_layers")
        self.check(isinstance(values, list | tuple) and len(values) == layers, key, f"list {layers} layers")
        return [self._chosen(key, each, choices) for each in values]

    def check(self, is_met: object, key: str, wanted: str) -> None:
        """Raise ValueError unless `is_met`. `wanted` continues the words "it should"."""
        if not is_met:
            raise ValueError(f"{self._describe(key)}; it should {wanted}")

    def refuse(self, *keys: str) -> None:
        """Raise `Unsupported` if any of these settings is on."""
        for key in keys:
            if self.settings.get(key):
                raise Unsupported(f"{self._describe(key)}, which is not supported")

    def fix(self, key: str, only: object) -> None:
        """Raise `Unsupported` if this setting is anything but `only`, or unset."""
        if self._value(key, only) != only:
            raise Unsupported(f"{self._describe(key)}; supported is only {only}")

    def limit(self, key: str, most: int) -> None:
        """Raise `Unsupported` if this size is set, and is above `most`."""
        if self.size(key, most) > most:
            raise Unsupported(f"{self._describe(key)}; supported is at most {most}")

    def _value(self, key: str, default: Any) -> Any:
        return self.settings[key] if key in self else default

    def _chosen(self, key: str, value: Any, choices: Collection[str]) -> str:
        self.check(isinstance(value, str), key, f"name {either(choices)}")
        if value not in choices:
            found = printable(f"{self.source}: {key} has {value!r:.80}")
            raise Unsupported(f"{found}; supported is {either(choices)}")
        return str(value)

    def _describe(self, key: str) -> str:
        found = f"{self.settings[key]!r:.80}" if key in self else "not set"
        return printable(f"{self.source}: {key} is {found}")
