"""The files of a checkpoint folder: their names, the limits on their size, and reading the small ones."""

import json
import math
import re
import shutil
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from os.path import basename
from pathlib import Path
from typing import Any

from terrazzo.diagnostics import printable

# The manual states these limits. Each is checked before the work that it bounds.
MAX_CONFIG_BYTES = 16 << 20
MAX_JSON_BYTES = 128 << 20
MAX_JSON_VALUES = 4_000_000
MAX_CONFIG_DEPTH = 32
MAX_FILE_TENSORS = 250_000
MAX_TENSORS = 1_000_000
MAX_SHARDS = 10_000
MAX_GROUPS = 64
MAX_BUFFER_BYTES = 1 << 30

# transformers makes a Python object for each of these as it reads a config, or builds the model.
_MAX_COUNTS = {
    re.compile(r"(.*_)?(layers?|depths?)|(num|n)_(.*_)?(layers?|blocks)(_.*)?"): 1_000,
    re.compile(r"(.*_)?experts"): 65_536,
    re.compile(r"num_(labels|classes)"): 100_000,
}

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"

VOCABULARIES = ("tokenizer.json", "tekken.json", "vocab.json", "vocab.txt", "*.model", "*.tiktoken")
LICENCES = ("LICENSE*", "NOTICE*")

# What travels with the weights. No Python file is among them, since none is ever run.
COMPANIONS = (
    *VOCABULARIES,
    GENERATION_CONFIG,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "*processor_config.json",
    *LICENCES,
)


def check_limit(count: int, limit: int, subject: object, unit: str) -> None:
    if count > limit:
        raise ValueError(f"{subject} has {count:,} {unit}; the limit is {limit:,}")


def check_config(value: Any, file: Path, keys: tuple[str, ...] = (), depth: int = 0) -> None:
    """Refuse deep nesting, NaN, and too many layers, experts or labels, at any level of a config."""
    if isinstance(value, dict | list) and depth == MAX_CONFIG_DEPTH:
        raise ValueError(f"{file}: {keys[0]} nests more than {MAX_CONFIG_DEPTH} deep, which is the limit")
    if isinstance(value, dict):
        for key, item in value.items():
            check_config(item, file, (*keys, key), depth + 1)
    elif isinstance(value, list):
        for item in value:
            check_config(item, file, keys, depth + 1)
    elif isinstance(value, float) and math.isnan(value):
        raise ValueError(f"{file}: {'.'.join(keys)} is NaN; it should be a number")
    elif isinstance(value, int | float):
        for pattern, limit in _MAX_COUNTS.items():
            if value > limit and len(keys[-1]) < 100 and pattern.fullmatch(keys[-1]):
                raise ValueError(f"{file}: {'.'.join(keys)} is {value:,}; the limit is {limit:,}")


def matches_any(relative_path: str, patterns: Iterable[str]) -> bool:
    depth = relative_path.count("/")
    return any(fnmatchcase(relative_path, pattern) for pattern in patterns if pattern.count("/") == depth)


def is_checkpoint_file(relative_path: str) -> bool:
    weights = INDEX, WEIGHTS, "model-*-of-*.safetensors"
    return matches_any(relative_path, (CONFIG, MODELOPT_CONFIG, *weights, *COMPANIONS))


def refuse_gguf(place: str, files: Collection[str]) -> None:
    """Raise if the only weights among the `files` of a folder or repository are GGUF."""
    suffixes = {Path(file).suffix.lower() for file in files}
    if ".gguf" in suffixes and ".safetensors" not in suffixes:
        raise ValueError(
            f"{place} holds GGUF weights, which are not supported; use the model's safetensors checkpoint"
        )


def settings_file(folder: Path) -> Path:
    """Return the file with the generation settings, which in older checkpoints is the model's config."""
    file = folder / GENERATION_CONFIG
    return file if file.is_file() else folder / CONFIG


def version_of(file: Path) -> tuple[int, int, int, int]:
    """Return what any write to a file changes: inode, size, and the times of its content and its inode."""
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def read_text(path: Path) -> str:
    """Decode a file as `json.loads` would, so that templates may be saved in any way that configs may."""
    content = path.read_bytes()
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not valid text: {error}") from None


def read_json(path: Path) -> dict[str, Any]:
    limit = MAX_CONFIG_BYTES if path.name in (CONFIG, GENERATION_CONFIG, MODELOPT_CONFIG) else MAX_JSON_BYTES
    check_limit(path.stat().st_size, limit, path, "bytes")
    text = path.read_bytes()
    check_limit(text.count(b","), MAX_JSON_VALUES, path, "comma-separated values")
    return parse_json(text, path)


def parse_json(text: bytes, path: Path) -> dict[str, Any]:
    """Parse a file's JSON object. Given bytes, `json` itself accepts UTF-16 and byte-order marks."""
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} should hold a JSON object, not a {type(content).__name__}")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def copy_companions(source: Path, destination: Path) -> None:
    """Copy the tokenizer, templates and the like, as plain UTF-8, which is all that transformers reads."""
    for path in {path for pattern in COMPANIONS for path in source.glob(pattern) if path.is_file()}:
        copy = destination / path.relative_to(source)
        copy.parent.mkdir(exist_ok=True)
        if path.suffix in (".json", ".jinja"):
            if path.suffix == ".json":
                read_json(path)
            copy.write_bytes(read_text(path).encode())
        else:
            shutil.copyfile(path, copy)


def read_weight_map(index: Path) -> dict[str, str]:
    """Return the name of the file that holds each tensor, from a safetensors index."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ValueError(f"{index} has no weight_map")
    check_limit(len(weight_map), MAX_TENSORS, index, "tensors")
    for tensor, shard in weight_map.items():
        if not isinstance(shard, str) or basename(shard) != shard or not shard.endswith(".safetensors"):
            raise ValueError(
                f"{index} puts {printable(tensor)} in {shard!r}, not in a .safetensors file beside it"
            )
    check_limit(len(set(weight_map.values())), MAX_SHARDS, index, "shards")
    return weight_map
