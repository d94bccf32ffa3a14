"""Clang's offload bundles, plain and compressed, in which HIP ships one code object for each chip."""

import struct
import sys
import zlib
from collections.abc import Iterator

__all__ = ["MAX_BYTES", "is_bundle", "unbundle"]

MAX_BYTES = 2 << 30

_PLAIN = b"__CLANG_OFFLOAD_BUNDLE__"
_COMPRESSED = b"CCOB"
# By version: what follows the magic, the version and the method. The last two are the plain size and a hash.
_COMPRESSED_HEADERS = {1: struct.Struct("<IQ"), 2: struct.Struct("<IIQ"), 3: struct.Struct("<QQQ")}
_ENTRY = struct.Struct("<QQQ")


def is_bundle(data: bytes) -> bool:
    return data.startswith((_PLAIN, _COMPRESSED))


def unbundle(data: bytes) -> Iterator[bytes]:
    """The AMD GPU entries of one bundle, or of several with padding between, as in `.hip_fatbin`."""
    at = 0
    while at < len(data):
        if data.startswith(_COMPRESSED, at):
            plain, at = _decompress(data, at)
            yield from _entries(plain, 0)[0]
        elif data.startswith(_PLAIN, at):
            entries, at = _entries(data, at)
            yield from entries
        elif data[at] == 0:
            at += 1
        else:
            raise ValueError(f"the offload bundle is followed by unknown data at byte {at}")


def _unpack(layout: struct.Struct, data: bytes, at: int) -> tuple[int, ...]:
    if at + layout.size > len(data):
        raise ValueError("the offload bundle is truncated")
    return layout.unpack_from(data, at)


def _entries(data: bytes, start: int) -> tuple[list[bytes], int]:
    if not data.startswith(_PLAIN, start):
        raise ValueError("the compressed data is not an offload bundle")
    (count,) = _unpack(struct.Struct("<Q"), data, start + len(_PLAIN))
    at = end = start + len(_PLAIN) + 8
    entries = []
    for _ in range(count):
        offset, size, name_size = _unpack(_ENTRY, data, at)
        at += _ENTRY.size + name_size
        end = max(end, at, start + offset + size)
        if end > len(data):
            raise ValueError("the offload bundle is truncated")
        if size and b"amdgcn" in data[at - name_size : at]:
            entries.append(data[start + offset : start + offset + size])
    return entries, end


def _decompress(data: bytes, start: int) -> tuple[bytes, int]:
    version, method = _unpack(struct.Struct("<4xHH"), data, start)
    if version not in _COMPRESSED_HEADERS or method not in (0, 1):
        raise ValueError(f"compressed offload bundles of version {version}, method {method} are unknown")
    header = _COMPRESSED_HEADERS[version]
    *total, size, _ = _unpack(header, data, start + 8)
    if size > MAX_BYTES:
        raise ValueError(f"the offload bundle expands to {size} bytes; the limit is {MAX_BYTES}")
    end = start + total[0] if total else len(data)
    plain = (_inflate, _unzstd)[method](data[start + 8 + header.size : end], size + 1)
    if len(plain) != size or not start < end <= len(data):
        raise ValueError("the compressed offload bundle is truncated or damaged")
    return plain, end


def _inflate(data: bytes, limit: int) -> bytes:
    try:
        return zlib.decompressobj().decompress(data, limit)
    except zlib.error as error:
        raise ValueError(f"the compressed offload bundle is damaged: {error}") from None


def _unzstd(data: bytes, limit: int) -> bytes:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    try:
        return zstd.ZstdDecompressor().decompress(data, limit)
    except zstd.ZstdError as error:
        raise ValueError(f"the compressed offload bundle is damaged: {error}") from None
