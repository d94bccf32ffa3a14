"""What a tool's JSON schema says about one parameter, for dialects that write strings without quotes."""

from collections.abc import Mapping
from typing import Any

from pydantic_core import from_json

Schema = Mapping[str, Any]

DEFINITIONS = ("$defs", "definitions")
ANNOTATIONS = frozenset({"title", "description", "default", "examples", "deprecated", "$schema", "$comment"})
_MAX_STEPS = 100


def parse_json(text: str | bytes, subject: str) -> Any:
    """Parse strictly: NaN, lone surrogates and nesting past 200 levels raise ValueError."""
    try:
        return from_json(text, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise ValueError(f"{subject} is not valid JSON: {error}") from None


def parameter_schema(parameters: Schema, key: str) -> Any:
    properties = parameters.get("properties")
    return properties.get(key, {}) if isinstance(properties, dict) else {}


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """Return the schemas of which a value has to satisfy one, past `$ref`, `anyOf` and lists of types."""
    found, pending = list[Schema](), [schema]
    for _ in range(_MAX_STEPS):
        if not pending:
            return found
        each = pending.pop()
        each = {key: each[key] for key in each.keys() - ANNOTATIONS} if isinstance(each, dict) else each
        match each:
            case {"$ref": str(path), **others} if not others and (target := _resolve(path, root)):
                pending.append(target)
            case {"anyOf": list(options), **others} if not others:
                pending += options
            case {"type": list(types)}:
                pending += [{**each, "type": kind} for kind in types]
            case _:
                found.append(each if isinstance(each, dict) else {} if each else {"not": {}})
    return [schema]


def is_bare_string(schema: Schema) -> bool:
    """Whether an alternative is any string, or one from a list. Only these are enforced without quotes."""
    if schema.keys() - {"type", "enum"} or schema.get("type", "string") != "string":
        return False
    choices = schema.get("enum")
    if choices is None:
        return "type" in schema
    return isinstance(choices, list) and all(isinstance(each, str) for each in choices)


def allows_as_json(schema: Schema, value: Any) -> bool:
    """Whether an alternative may have been written as the JSON of `value`, going by its type."""
    kinds = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
    kind, wanted = kinds.get(type(value), "null"), schema.get("type")
    if is_bare_string(schema):
        return False
    return wanted in (None, kind) or (kind in ("integer", "number") and wanted in ("integer", "number"))


def _resolve(path: str, root: Schema) -> Any:
    for section in DEFINITIONS:
        if path.startswith(f"#/{section}/") and isinstance(root.get(section), dict):
            return root[section].get(path.removeprefix(f"#/{section}/"))
    return None
