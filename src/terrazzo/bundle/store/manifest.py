"""A bundle's manifest, and the files that follow from it. Every later release has to read these."""

import base64
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast, get_args, get_origin, get_type_hints, is_typeddict

FORMAT, FORMAT_VERSION = "terrazzo-bundle", 1
# The version of the context, the slots and the launch table. A library runs only programs of its own.
ABI_VERSION = 1
# Names the layout of packed weights, which a rollback may not change. Another layout needs another name.
PACKING = "9cdc0a287a9fc47053402d5d4ffb9b722bb5950a35dad950a1e5113eef20d0ce"
SHORT = 12  # digits of a hash, when it is shown
UNVERIFIED = "only compiled"
BUILD, MANIFEST, PACKAGE, HISTORY = "build", "manifest.json", "torch-universal", "history"
INDEX, METADATA = f"{PACKAGE}/index.tsv", f"{PACKAGE}/metadata.json"
# The starts of the paths whose contents follow from the builds.
DERIVED = (f"{PACKAGE}/bin/", f"{HISTORY}/", INDEX, METADATA)
_MAX_BYTES = 256 << 20
_PLAIN_PATH = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*")


class Binary(TypedDict):
    file: str
    sha256: str
    bytes: int
    resources: dict[str, Any]
    verified: str  # as its variant, unless it is a GPU's kernel that no test launched
    symbol: NotRequired[str]  # of a GPU's kernel
    hazards: NotRequired[str]  # the checker's verdict


class Variant(TypedDict):
    flavour: str
    arguments: str
    writes: list[str]
    source_sha256: str
    ir_sha256: str
    options: dict[str, Any]
    verified: str
    tests: list[str]
    binaries: list[Binary]  # the program, then its GPU kernels


class Build(TypedDict):
    """The variants of one kernel for one target, which a rollback replaces together."""

    kernel: str
    target: str
    hash: str
    convention: dict[str, Any]
    python_sha256: str
    toolchain: dict[str, str]
    variants: list[Variant]


class Rollback(TypedDict):
    kernel: str
    target: str
    withdrawn: str
    restored: str
    reason: str
    time: str


class Flavour(TypedDict):
    name: str
    target: str
    platform: str
    features: list[str]
    caps: list[str]
    facts: dict[str, Any]


class Manifest(TypedDict):
    format: str
    format_version: int
    name: str
    version: int
    license: str
    recipe: dict[str, Any]
    sources: dict[str, str]
    flavours: list[Flavour]
    builds: list[Build]
    history: list[Build]  # the oldest first
    rollbacks: list[Rollback]
    files: dict[str, str]


class DamagedManifest(ValueError):
    """A manifest is not as a build wrote it."""


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def canonical(value: Any) -> bytes:
    return json.dumps(value, indent=1, sort_keys=True).encode() + b"\n"


def binaries_of(build: Build) -> Iterator[Binary]:
    return (binary for variant in build["variants"] for binary in variant["binaries"])


def files_of(variant: Variant) -> list[str]:
    """The paths of a variant's binaries, each of which is named after its contents."""
    return [binary["file"] for binary in variant["binaries"]]


def title_of(build: Build | Rollback) -> str:
    """A build's kernel and target, as messages show them. A bundle has one build of each title."""
    return f"{build['kernel']} for {build['target']}"


def builds_of(manifest: Manifest) -> dict[str, Build]:
    return {title_of(build): build for build in manifest["builds"]}


def variants_of(build: Build) -> dict[tuple[str, str], Variant]:
    return {(variant["flavour"], variant["arguments"]): variant for variant in build["variants"]}


def to_bytes(manifest: Manifest) -> bytes:
    return canonical({**manifest, "checksum": sha256(canonical(manifest))})


def read(folder: Path) -> Manifest:
    path = folder / BUILD / MANIFEST
    if not path.is_file():
        raise FileNotFoundError(f"{folder} is not a bundle: it has no {BUILD}/{MANIFEST}")
    if path.stat().st_size > _MAX_BYTES:
        raise DamagedManifest(f"{path} is larger than {_MAX_BYTES >> 20} MiB, which no manifest is")
    data = path.read_bytes()
    try:
        found = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise DamagedManifest(f"{path} is damaged: {error}") from None
    if (
        not isinstance(found, dict)
        or found.get("format") != FORMAT
        or type(found.get("format_version")) is not int
    ):
        raise DamagedManifest(f"{path} is not the manifest of a Terrazzo bundle")
    if found["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {found['format_version']}, but this Terrazzo reads only up to "
            f"{FORMAT_VERSION}; install a newer one"
        )
    manifest: Any = {key: value for key, value in found.items() if key != "checksum"}
    if to_bytes(manifest) != data:
        raise DamagedManifest(f"{path} has been changed: it does not match its checksum")
    if wrong := next(chain(_misfits(manifest, Manifest, "the manifest"), _stray_paths(manifest)), None):
        raise DamagedManifest(f"{path} is damaged: {wrong}")
    return cast(Manifest, manifest)


def _misfits(value: Any, kind: Any, name: str) -> Iterator[str]:
    """Where a JSON value does not have the type `kind`. Keys that this release does not know are allowed."""
    expected = dict if is_typeddict(kind) else get_origin(kind) or kind
    if kind is not Any and type(value) is not expected:
        yield f"{name} should be a {expected.__name__}"
    elif is_typeddict(kind):
        yield from (f"{name} has no {key}" for key in sorted(kind.__required_keys__ - value.keys()))
        for key, inner in get_type_hints(kind).items():
            yield from _misfits(value[key], inner, key) if key in value else ()
    elif expected in (list, dict):
        for each in value.values() if expected is dict else value:
            yield from _misfits(each, get_args(kind)[-1], f"an entry of {name}")


def _stray_paths(manifest: Manifest) -> Iterator[str]:
    binaries = [each for build in manifest["builds"] + manifest["history"] for each in binaries_of(build)]
    for path in (*manifest["files"], *(each[key] for each in binaries for key in ("file", "sha256"))):
        if not _PLAIN_PATH.fullmatch(path):
            yield f"{path!r} is not a path inside the bundle"


def index(manifest: Manifest) -> bytes:
    """The index of flavours and variants that the bundle's library reads."""
    lines = [["bundle", manifest["name"].replace("-", "_")]]
    for each in manifest["flavours"]:
        needs = [" ".join(each["features"]), " ".join(each["caps"])]
        lines.append(
            ["flavour", each["name"], each["platform"], *needs, json.dumps(each["facts"], sort_keys=True)]
        )
    for build in manifest["builds"]:
        for variant in build["variants"]:
            file = variant["binaries"][0]["file"].removeprefix(f"{PACKAGE}/")
            writes = " ".join(variant["writes"])
            lines.append(["variant", variant["flavour"], build["kernel"], variant["arguments"], file, writes])
    return "".join("\t".join(line) + "\n" for line in lines).encode()


def metadata(manifest: Manifest, hashes: Mapping[str, str]) -> bytes:
    """Hugging Face's metadata. `kernels` imports a package once for each id, so the id hashes every file."""
    digests = {
        path.removeprefix(f"{PACKAGE}/"): base64.b64encode(bytes.fromhex(digest)).decode()
        for path, digest in hashes.items()
        if path.startswith(f"{PACKAGE}/") and path != METADATA
    }
    return canonical(
        {
            "name": manifest["name"],
            "id": f"_{manifest['name'].replace('-', '_')}_{sha256(canonical(digests))[:16]}",
            "version": manifest["version"],
            "license": manifest["license"],
            "python-depends": [],
            "backend": {"type": "cpu"},  # it is required, and a universal build's is not looked at
            "digest": {"algorithm": "sha256", "files": digests},
        }
    )
