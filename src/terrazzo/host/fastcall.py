# TEMPORARY: the whole module. Use runtime.fastcall.
import struct
from collections.abc import Callable, Sequence

from terrazzo.host import runtime


class _Call(bytes):
    divert: Callable[..., None]


def repeater(
    entry: int, slots: bytes, address_slots: Sequence[int], divert: Callable[..., None]
) -> Callable[..., int]:
    words = entry, len(slots) // 8, 1 + len(address_slots), -1, *address_slots, 0
    call = _Call(struct.pack(f"={len(words)}q", *words) + slots)
    call.divert = divert
    return runtime._built_in_maker()(call)
