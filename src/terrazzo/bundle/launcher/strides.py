"""Run a variant built for contiguous rows on strided inputs, such as autograd's expanded gradients."""

import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from terrazzo.host.tensors import Signature


def inputs_to_copy(wanted: str, built: str, writes: Sequence[str]) -> list[str] | None:
    """The arguments whose contiguous copies would make a call's variant the built one. None if none would."""
    pairs = list(zip(wanted.split(" "), built.split(" "), strict=False))
    names = [ours.partition("=")[0] for ours, theirs in pairs if ours != theirs]
    copied = [f"{ours[:-2]}]" if ours != theirs and ours.endswith("::]") else ours for ours, theirs in pairs]
    is_match = len(pairs) == wanted.count(" ") + 1 and " ".join(copied) == built
    return names if is_match and not set(names) & set(writes) else None


def _contiguous(address: int, shape: Sequence[int], strides: Sequence[int], kind: Signature) -> Any:
    """A copy, as bytes along one more axis. Operators pass on only a tensor's address, not the tensor."""
    import torch

    size, device = kind.dtype.itemsize, torch.device(f"cuda:{kind.place.ordinal}" if kind.place else "cpu")
    extent = size * (1 + sum((count - 1) * stride for count, stride in zip(shape, strides, strict=True)))
    storage = torch._C._construct_storage_from_data_pointer(address, device, extent)
    view = torch.empty(0, dtype=torch.uint8, device=device)
    view.set_(storage, 0, (*shape, size), (*(stride * size for stride in strides), 1))
    return view.clone(memory_format=torch.contiguous_format)


class CopyingCode:
    """Stands for a `Code`, and gives it contiguous copies of the arguments in `names`."""

    def __init__(self, code: Any, kinds: Mapping[str, Any], names: Sequence[str]) -> None:
        self._code, self.written = code, code.written
        self._copied: dict[int, Signature] = {}  # by the slot of the address
        slot = 0
        for name, kind in kinds.items():
            if name in names:
                self._copied[slot] = kind
            slot += 1 + 2 * kind.ndim if isinstance(kind, Signature) else isinstance(kind, type)

    def run(self, slots: bytes) -> None:
        words, copies = memoryview(slots).cast("q").tolist(), []
        for slot, kind in self._copied.items():
            shape, strides = (slice(slot + 1 + n * kind.ndim, slot + 1 + (n + 1) * kind.ndim) for n in (0, 1))
            copies.append(copy := _contiguous(words[slot], words[shape], words[strides], kind))
            words[slot] = copy.data_ptr()
            words[strides] = [stride // kind.dtype.itemsize for stride in copy.stride()[:-1]]
        self._code.run(struct.pack(f"={len(words)}q", *words))

    def repeater(self, slots: bytes, address_slots: Sequence[int]) -> Callable[..., None]:
        return patching_repeater(self.run, slots, address_slots)


def patching_repeater(
    run: Callable[[bytes], None], slots: bytes, address_slots: Sequence[int]
) -> Callable[..., None]:
    """A function of the tensors' addresses, which writes them into a copy of `slots` and runs that."""

    def repeat(*addresses: int) -> None:
        patched = bytearray(slots)
        for slot, address in zip(address_slots, addresses, strict=True):
            struct.pack_into("=Q", patched, 8 * slot, address)
        run(bytes(patched))

    return repeat
