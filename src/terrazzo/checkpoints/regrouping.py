"""From a file's blocks, of any size, to a scheme that operators take.

Scales are repeated over smaller blocks until those fit. No code changes, so nothing is lost.
"""

from collections.abc import Sequence

import numpy as np

from terrazzo.checkpoints.encodings import Encoding
from terrazzo.checkpoints.tensors import Array
from terrazzo.formats import SCHEMES, Scheme
from terrazzo.formats.dtypes import float32
from terrazzo.formats.schemes import GROUP_WIDTHS, REGROUPED


def block_numbers(lengths: Sequence[int], block: int | None) -> Array:
    """The block of each place along an axis, where pieces of these lengths follow each other."""
    numbers, count = [], 0
    for length in lengths:
        numbers.append(count + np.arange(length) // (block or length))
        count = numbers[-1][-1] + 1
    return np.concatenate(numbers)


def scheme_for(encoding: Encoding, down: Array, across: Array, columns: Array, subject: str) -> Scheme:
    """The first in which no block straddles two of the file's. `down` and `across` number those."""
    per_byte = encoding.scheme.codes_per_byte
    if len(columns) % per_byte == 0 and _is_even(columns // per_byte, per_byte):
        for scheme in _candidates(encoding):
            if _is_even(down, scheme.block[0]) and _is_even(across, scheme.block[1]):
                return scheme
    raise ValueError(
        f"{subject} has blocks of width {encoding.block[1]}, or is cut within them; "
        f"they should begin at multiples of {_candidates(encoding)[-1].block[1]} columns"
    )


def _candidates(encoding: Encoding) -> list[Scheme]:
    family, (height, width) = encoding.scheme, encoding.block
    if family.scale is not float32:
        return [family]
    if encoding.block == (1, 32) and encoding.held_scale_dtype.itemsize == 1:
        return [SCHEMES["mxfp8"], REGROUPED["fp8-group16"]]
    schemes = [
        scheme
        for scheme in (SCHEMES | REGROUPED).values()
        if (scheme.element, scheme.scale) == (family.element, float32)
        # A small matrix fits any block, but should share the kernels of the model's larger ones.
        and (scheme.block[0] or np.inf) <= (height or np.inf)
        and (scheme.block[1] or np.inf) <= max(width or np.inf, GROUP_WIDTHS[-1])
    ]
    return sorted(schemes, key=lambda scheme: [-(size or np.inf) for size in scheme.block[::-1]])


def _is_even(numbers: Array, block: int | None) -> bool:
    """Whether they are constant within each block."""
    block = block or len(numbers)
    return bool((numbers == numbers[::block].repeat(block)[: len(numbers)]).all())


def coarsened(scheme: Scheme, scale: Array) -> tuple[Scheme, Array]:
    """Joins groups whose scales only repeat, as in files whose groups have to divide the rows."""
    while scheme in REGROUPED and scheme.block[1] != GROUP_WIDTHS[0] and scale.shape[-1] > 1:
        if not (scale[..., 1::2] == scale[..., :-1:2]).all():
            break
        wider = f"{scheme.name.partition('group')[0]}group{2 * (scheme.block[1] or 0)}"
        scheme, scale = (SCHEMES | REGROUPED)[wider], np.ascontiguousarray(scale[..., ::2])
    return scheme, scale
