"""The disk cache. An entry appears whole or not at all, and one that is damaged counts as absent."""

import hashlib
import os
import sys
import tempfile
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Literal

from terrazzo.diagnostics import warn_once

Shelf = Literal["objects", "index", "tunings", "runtime"]

_DIGEST_BYTES = hashlib.sha256().digest_size
_IMPORTED_AT = time.time()


def folder() -> Path:
    """Return `TERRAZZO_CACHE`, or else a folder in the user's cache, where XDG or macOS puts that."""
    if chosen := os.environ.get("TERRAZZO_CACHE"):
        return Path(os.path.expanduser(chosen))
    base = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(base):
        base = os.path.expanduser("~/Library/Caches" if sys.platform == "darwin" else "~/.cache")
    return Path(base, "terrazzo")


def key_of(*parts: object) -> str:
    """Return the key of an entry that depends on `parts`, through their reprs."""
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()


@cache
def package_key() -> str:
    """Return a hash of Terrazzo's Python, which stands for its version and follows edits to a checkout."""
    root = Path(__file__).parents[1]
    with suppress(OSError):
        sources = sorted(root.rglob("*.py"))
        key = hashlib.sha256(b"\0".join(path.read_bytes() for path in sources)).hexdigest()
        if not any(_IMPORTED_AT < path.stat().st_ctime <= time.time() for path in sources):
            return key
    # Upgraded or edited since the import: the files are not the code that is running.
    warn_once("Terrazzo's files changed after it was imported, so this process traces every kernel again")
    return os.urandom(_DIGEST_BYTES).hex()


def _seal(key: str, contents: bytes) -> bytes:
    return hashlib.sha256(key.encode() + contents).digest()


def read(shelf: Shelf, key: str) -> bytes | None:
    """Return an entry's contents, or None if the entry is absent or damaged."""
    try:
        stored = (folder() / shelf / key).read_bytes()
    except OSError:
        return None
    seal, contents = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return contents if seal == _seal(key, contents) else None


def write(shelf: Shelf, key: str, contents: bytes) -> None:
    """Store an entry. A read-only or full folder gives only a warning, since the cache only saves time."""
    try:
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds code that will be run
        (folder() / shelf).mkdir(exist_ok=True)
        descriptor, draft = tempfile.mkstemp(dir=folder() / shelf, prefix=".")
        try:
            with open(descriptor, "wb") as file:
                file.write(_seal(key, contents) + contents)
            os.chmod(draft, 0o644)
            os.replace(draft, folder() / shelf / key)
        except BaseException:
            os.unlink(draft)
            raise
    except OSError as error:
        warn_once(
            "cannot write to the cache in %s (%s), so the next process will compile and tune again; "
            "set TERRAZZO_CACHE to a writable folder",
            folder(),
            error.strerror,
        )
