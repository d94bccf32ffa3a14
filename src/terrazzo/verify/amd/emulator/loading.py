"""Finds a kernel in a file, and remembers its translation."""

import functools

from terrazzo.verify.amd.emulator.translation import Translation, translate
from terrazzo.verify.amd.isa.code_object import CodeObject, Source, read_code_objects


class _Key:
    """A kernel, equal to any other with the same bytes."""

    def __init__(self, code_object: CodeObject, kernel_name: str | None) -> None:
        self.code_object, self.kernel = code_object, code_object.kernel(kernel_name)
        self.contents = (code_object.chip, self.kernel.name, self.kernel.arguments, code_object.segments)

    def __hash__(self) -> int:
        return hash(self.contents)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Key) and self.contents == other.contents


@functools.lru_cache(maxsize=32)
def _translated(key: _Key) -> Translation:
    return translate(key.code_object, key.kernel)


def load_kernel(source: Source, kernel_name: str | None, chip: str | None = None) -> Translation:
    objects = [each for each in read_code_objects(source) if chip in (None, each.chip)]
    if not objects:
        raise ValueError(f"chip is {chip!r}, but the file has no code object for it")
    holders = [each for each in objects if any(kernel_name in (None, kernel.name) for kernel in each.kernels)]
    if len(chips := dict.fromkeys(each.chip for each in holders)) > 1:
        raise ValueError(f"the file has the kernel for {', '.join(chips)}; choose one with chip=")
    return _translated(_Key((holders or objects)[0], kernel_name))


@functools.lru_cache(maxsize=64)
def load_binary(code: bytes, kernel_name: str) -> Translation:
    """Quicker than `load_kernel` for the same bytes again, since it does not read them."""
    return load_kernel(code, kernel_name)


def forget_translations() -> None:
    _translated.cache_clear()
    load_binary.cache_clear()
