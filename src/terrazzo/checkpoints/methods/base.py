"""The interface of a quantisation method, and the checks of settings that all methods use."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from terrazzo.checkpoints.encodings import Encoding, scale_name
from terrazzo.checkpoints.tensors import FLOATS, StoredTensor

Tensors: TypeAlias = Mapping[str, StoredTensor]

# ue8m0 scales come in their own type, or as its bytes.
EXPONENTS = ("F8_E8M0", "U8")
SCALES = (*FLOATS, *EXPONENTS)


class Method(ABC):
    """A checked `quantization_config`. Keys that the method does not know are ignored."""

    def __init__(self, settings: Mapping[str, Any], file: Path) -> None:
        self.file = file

    @abstractmethod
    def encoding_of(self, codes: StoredTensor, tensors: Tensors) -> Encoding | None:
        """Return the encoding of the weight whose codes this tensor holds; None for any other tensor."""

    def choice(self, settings: Mapping[str, Any], key: str, choices: Sequence[Any]) -> Any:
        """Return a setting, which must be one of `choices`; the first is the default."""
        value = choices[0] if settings.get(key) is None else settings[key]
        value = value.lower() if isinstance(value, str) else value
        if value not in choices:
            raise ValueError(f"{self.file}: {key} is {value!r}; supported: {', '.join(map(repr, choices))}")
        return value

    def block(self, sizes: Any, key: str) -> tuple[int, int]:
        if not (isinstance(sizes, list | tuple) and len(sizes) == 2 and all(map(_is_size, sizes))):
            raise ValueError(f"{self.file}: {key} is {sizes!r}; it should be two positive integers")
        return int(sizes[0]), int(sizes[1])

    def width(self, size: Any, key: str) -> int:
        if not _is_size(size):
            raise ValueError(f"{self.file}: {key} is {size!r}; it should be a positive integer")
        return int(size)


def _is_size(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < 2**31 and value % 1 == 0


def find_scale(
    codes: StoredTensor, weight: str, suffixes: Sequence[str], dtypes: Collection[str], tensors: Tensors
) -> tuple[str, str]:
    """Return the suffix and the dtype of a weight's scale tensor."""
    for suffix in suffixes:
        if scale := tensors.get(scale_name(weight, suffix)):
            if scale.dtype not in dtypes:
                raise ValueError(f"{scale} has type {scale.dtype}; supported are {', '.join(dtypes)}")
            return suffix, scale.dtype
    raise ValueError(f"{codes} is quantised, but its scale {scale_name(weight, suffixes[0])} is missing")
