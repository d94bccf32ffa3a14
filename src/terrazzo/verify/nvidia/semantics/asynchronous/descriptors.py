"""Matrix descriptors, through which wgmma and tcgen05 read shared memory. The layouts are the PTX ISA's."""

from typing import NamedTuple

from terrazzo.verify.emulation.steps import Lanes, where
from terrazzo.verify.nvidia.native import panels, state
from terrazzo.verify.nvidia.native.state import GRANULE
from terrazzo.verify.nvidia.operands import Address
from terrazzo.verify.nvidia.semantics.asynchronous.loops import each_chunk, is_among
from terrazzo.verify.nvidia.semantics.memory import Blocks, load
from terrazzo.verify.nvidia.semantics.tensor_cores import Element


def swizzled(address: Lanes, width: Lanes) -> Lanes:
    """Permutes the chunks of rows that are `width` chunks wide. The pattern follows the address itself."""
    return address ^ (address >> 7 & width - 1) << 4


class Rows(NamedTuple):
    """Some rows of an operand in shared memory, and where they go in its panels."""

    height: Lanes
    first: Lanes | int = 0
    first_in_matrix: Lanes | int = 0


class Descriptor(NamedTuple):
    start: Lanes
    leading: Lanes  # The leading dimension's byte offset.
    stride: Lanes
    width: Lanes  # The chunks in a row of the swizzle: 1 if there is none.
    rank: Lanes  # Of the CTA whose memory is read.

    @classmethod
    def of(cls, bits: Lanes, rank: Lanes, is_tcgen05: bool) -> "Descriptor":
        steps, high = bits.steps, bits.word(1)
        if is_tcgen05:
            message = "bits 46 to 48 of a shared memory descriptor are {}, and should be 1"
            steps.fail_if(bits.field(46, 3) != 1, "descriptor", message, bits.field(46, 3))
            is_special = ~is_among(high >> 29, 0, 2, 4, 6) | bits.field(52, 1)
            steps.fail_if(
                is_special, "unsupported", "32-byte swizzle atoms and absolute strides are not emulated"
            )
        start, leading, stride = (bits.field(first, 14) << 4 for first in (0, 16, 32))
        width = 1 << (4 - (high >> 30) & 3)
        steps.fail_if(bits.field(49, 3) & width - 1, "unsupported", "a swizzle's base offset is not emulated")
        message = (
            "a descriptor starts at {:#x}, past the first row of its swizzle's pattern, with no base offset"
        )
        steps.fail_if(start >> 7 & width - 1, "misaligned address", message, start)
        return cls(start, leading, stride, width, rank)

    def _row(self, row: Lanes, groups_apart: Lanes) -> Lanes:
        return self.start + (row & 7) * self.width * GRANULE + (row >> 3) * groups_apart

    def k_major(self, row: Lanes, chunk: Lanes) -> Lanes:
        """The offset of a chunk along K, of a row along M or N."""
        return self._row(row, self.stride) + chunk * where(self.width == 1, self.leading, GRANULE)

    def mn_major(self, k: Lanes, chunk: Lanes) -> Lanes:
        """The offset of a chunk along M or N. With no swizzle, the two byte offsets trade places."""
        is_plain, atom = self.width == 1, chunk // self.width
        across, down = where(is_plain, self.stride, self.leading), where(is_plain, self.leading, self.stride)
        return self._row(k, down) + (chunk & self.width - 1) * GRANULE + atom * across

    def _address(self, offset: Lanes) -> Address:
        offset = offset.minimum((1 << state.RANK_SHIFT) - GRANULE)
        return Address(offset | self.rank << state.RANK_SHIFT, state.CLUSTER_SHARED)

    def load(self, offset: Lanes, is_present: Lanes) -> Lanes:
        address = self._address(swizzled(offset, self.width))
        return load(address, is_present & GRANULE, GRANULE, state.ASYNC, state.MATRIX)

    def _read_blocks(self, offset: Lanes, is_present: Lanes) -> None:
        """Reads the chunk at each lane's offset, and those in the next seven rows of the swizzle."""
        offsets = offset.steps.lane * self.width * GRANULE
        Blocks(self._address(offset), is_present, offsets, self.width).access(state.ASYNC, state.MATRIX)

    def unpack(self, to: int, element: Element, rows: Rows, is_mn_major: Lanes) -> None:
        """Decodes some rows, of two chunks along K, into the panels at `to`."""
        steps, count = self.start.steps, element.per_chunk
        decoding, log = element.decoding(steps), count.bit_length() - 1
        with steps.unless(is_mn_major):
            is_split = (self.width > 1) & ((self.start >> 4 & self.width - 1) == self.width - 1)
            message = "a descriptor starts at {:#x}, so its 32 bytes along K leave the swizzle's row"
            steps.fail_if(is_split, "misaligned address", message, self.start)
            with each_chunk(rows.height >> 2) as (number, is_present):
                row, chunk = number >> 1 << 3, number & 1
                self._read_blocks(self.k_major(rows.first + row, chunk), is_present)
                steps.do(panels.unpack_blocks, to, rows.first_in_matrix + row, chunk << log, 0, *decoding)
        with steps.unless(is_mn_major == 0):
            message = f"an MN-major operand has {{}} rows, which is no multiple of {count}"
            steps.fail_if(rows.height & count - 1, "descriptor", message, rows.height)
            with each_chunk(rows.height >> 2) as (number, is_present):
                k, row = number << 3 & 2 * count - 1, number << 2 & -count
                self._read_blocks(self.mn_major(k, rows.first + row >> log), is_present)
                steps.do(panels.unpack_blocks, to, rows.first_in_matrix + row, k, 1, *decoding)
