"""A kernel's hot path, loop by loop and line by line.

The instructions are the binary's own. To learn their source lines, the kernel is compiled a second time with
a line table, and the two listings are matched, so that asking for a report can change no binary.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from terrazzo.ir import nodes
from terrazzo.ir.nodes import Function, Location, Op
from terrazzo.targets.gpu.assembly import Block, Instruction, InstructionMix, Listing, between
from terrazzo.targets.gpu.target import GpuTarget
from terrazzo.targets.remarks import SourceLine, remarked_lines, shown_location

# What these kinds of access are, unless an operation asked for them.
_SPILLS = {"private store": "spill", "private load": "reload", "lane read": "scalar reload"}


class Site(NamedTuple):
    """Where an operation of the thread IR is."""

    location: Location | None = None
    loop: Location | None = None  # of the innermost loop around it
    is_cold: bool = False
    asks_for: str = ""  # "private" or "lane", if it makes accesses that look like spills


def _is_cold(op: Op, arm: nodes.Block) -> bool:
    is_fallback = "usually" in op.attrs and arm is op.blocks[1]
    return is_fallback or (op.name == "if" and any(each.name == "fail" for each in arm.ops))


def _sites_of(block: nodes.Block, outer: Site) -> Iterator[tuple[Op, Site]]:
    for op in block.ops:
        location = shown_location(op.location) or outer.location
        is_private = any(var.type.space == "private" for var in op.operands)
        asks_for = "private" if is_private else "lane" if op.name == "wave_shuffle" else ""
        site = Site(location, location if op.name == "loop" else outer.loop, outer.is_cold, asks_for)
        yield op, site
        for inner in op.blocks:
            yield from _sites_of(inner, site._replace(is_cold=site.is_cold or _is_cold(op, inner)))


@dataclass
class HotPath:
    """What one pass of a loop runs, or the kernel outside its loops, if nothing fails and no tile is ragged.

    Nested loops are left to `loops`. Both arms of the kernel's own branches count.
    """

    source: str | None  # of the loop's statement, as "file:line"
    mix: InstructionMix
    cold_instructions: int
    lines: list[SourceLine] = field(default_factory=list)
    loops: list[HotPath] = field(default_factory=list)

    def walk(self) -> Iterator[HotPath]:
        yield self
        for loop in self.loops:
            yield from loop.walk()

    def as_dict(self) -> dict[str, Any]:
        lines, loops = ([each.as_dict() for each in part] for part in (self.lines, self.loops))
        return {**vars(self), "mix": self.mix.as_dict(), "lines": lines, "loops": loops}

    def describe(self, is_loop: bool = False) -> list[str]:
        heading = f"Loop at {self.source or 'an unknown line'}, each pass" if is_loop else "Outside loops"
        cold = f"; {self.cold_instructions} more are cold" if self.cold_instructions else ""
        inner = [self.mix.describe_classes(), *(text for line in self.lines for text in line.describe())]
        inner += [text for loop in self.loops for text in loop.describe(is_loop=True)]
        return [f"{heading}: {self.mix.describe_count()}{cold}", *(f"  {text}" for text in inner)]


def _located(kernel: Function, target: GpuTarget, listing: Listing) -> dict[Instruction, Site]:
    numbers = {Site(): 0}
    by_op = {op: numbers.setdefault(site, len(numbers)) for op, site in _sites_of(kernel.body, Site())}
    numbered, sites = target.backend.numbered_listing(kernel, target, by_op), list(numbers)
    if numbered is None:
        return {}
    return {each: sites[number] for each, number in listing.line_numbers(numbered).items()}


def trace_hot_path(kernel: Function, target: GpuTarget, listing: Listing) -> HotPath:
    """Trace the hot path through the listing that was built from this thread IR."""
    tracer, blocks = _Tracer(listing, _located(kernel, target, listing)), listing.blocks
    path = tracer.trace(blocks[0], blocks, blocks, is_loop=False)
    for remarked in remarked_lines([kernel]):
        if lines := [line for loop in path.walk() for line in loop.lines if line.source == remarked.source]:
            lines[-1].remarks += remarked.remarks  # in the innermost loop
        else:
            path.lines.append(remarked)
    return path


class _Tracer:
    def __init__(self, listing: Listing, sites: dict[Instruction, Site]) -> None:
        self.listing, self.sites = listing, defaultdict(Site, sites)

    def is_mostly_cold(self, block: Block) -> bool:
        return 2 * sum(self.sites[each].is_cold for each in block.instructions) > len(block.instructions)

    def is_anchored(self, block: Block) -> bool:
        """Whether a block has a hot access, which LLVM leaves on its own path, unlike arithmetic."""
        accesses = (self.listing.access(each) for each in block.instructions if not self.sites[each].is_cold)
        return any(access and access[0].startswith(("global", "LDS")) for access in accesses)

    def hot_blocks(self, start: Block, ends: Collection[Block], blocks: Collection[Block]) -> set[Block]:
        """Drop the blocks that a branch can skip, if they are mostly cold, or only jumps of no line."""

        def without(hot: set[Block], unwanted: set[Block], kept: set[Block]) -> set[Block]:
            for block in filter(unwanted.__contains__, self.listing.blocks):
                rest = between(start, ends, hot - {block}) if block in hot else hot
                hot = rest if start in rest and kept <= rest else hot
            return hot

        hot = between(start, ends, blocks)
        hot = without(hot, {*filter(self.is_mostly_cold, hot)}, {*filter(self.is_anchored, hot)})
        located = {block for block in hot if any(self.sites[each].location for each in block.instructions)}
        return without(hot, {block for block in hot - located if located and block.successors}, located)

    def trace(self, start: Block, ends: list[Block], blocks: Collection[Block], *, is_loop: bool) -> HotPath:
        listing, hot = self.listing, self.hot_blocks(start, ends, blocks)
        inside = [loop for loop in listing.loops if loop.header is not start and loop.header in hot]
        nested = [loop for loop in inside if not any(loop.blocks < other.blocks for other in inside)]
        own = set(blocks).difference(*(loop.blocks for loop in nested))
        instructions = listing.instructions(own & hot)
        loops = [self.trace(loop.header, loop.latches, loop.blocks, is_loop=True) for loop in nested]
        # What LLVM hoisted out of a nested loop still names that one.
        inner = {each.source for loop in loops for each in loop.walk()}
        votes = Counter(loop.brief for each in instructions if is_loop and (loop := self.sites[each].loop))
        source = max(votes, key=lambda name: (name not in inner, votes[name]), default=None)
        cold = len(listing.instructions(own - hot))
        return HotPath(source, listing.mix(instructions), cold, self.lines(instructions), loops)

    def lines(self, instructions: list[Instruction]) -> list[SourceLine]:
        lines: dict[Location | None, SourceLine] = {}
        for each in instructions:
            location = self.sites[each].location
            line = lines.setdefault(location, SourceLine.at(location))
            line.instructions += 1
            if access := self.listing.access(each):
                kind, width = access
                is_asked_for = kind.split()[0] == self.sites[each].asks_for
                line.count(kind if is_asked_for else _SPILLS.get(kind, kind), width)
        return [lines[location] for location in sorted(lines, key=lambda each: each or ())]
