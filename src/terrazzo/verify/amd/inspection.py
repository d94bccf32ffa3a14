"""Lists what an AMD binary holds, for `terrazzo inspect`: kernels, arguments, resources and instructions."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from terrazzo.verify.amd.isa.code_object import CodeObject, Kernel, Source, read_code_objects
from terrazzo.verify.amd.isa.disassembler import decode
from terrazzo.verify.amd.isa.resources import resources_of

Entry = dict[str, Any]


def inspect_file(
    source: Source, name: str | None, chip: str | None, disassembles: bool
) -> dict[str, list[Entry]]:
    """The file's `kernels` and other `functions`, as JSON. `name` and `chip` select among them."""
    objects = read_code_objects(source)
    if chip not in (None, *(chips := dict.fromkeys(each.chip for each in objects))):
        raise ValueError(f"chip is {chip!r}, but the file has code objects for {', '.join(chips)}")
    found: dict[str, list[Entry]] = {"kernels": [], "functions": []}
    for code_object in (each for each in objects if chip in (None, each.chip)):
        for kernel in (each for each in code_object.kernels if name in (None, each.name)):
            extent = range(kernel.address, kernel.address + len(kernel.code))
            entry = _function(code_object, kernel.name, extent, kernel.descriptor.wave_size, disassembles)
            found["kernels"].append(entry | _interface(kernel))
        # A function runs in its caller's waves, and a code object's kernels have one size of those.
        lanes = next((each.descriptor.wave_size for each in code_object.kernels), None)
        for callee, extent in code_object.callees.items():
            if name in (None, callee):
                found["functions"].append(_function(code_object, callee, extent, lanes, disassembles))
    if name is not None and not any(found.values()):
        raise ValueError(f"the file has no kernel or function {name!r}; without --kernel, all are listed")
    return found


def _function(
    code_object: CodeObject, name: str, extent: range, lanes: int | None, disassembles: bool
) -> Entry:
    entry: Entry = {"name": name, "chip": code_object.chip, "address": extent.start}
    entry["code_bytes"] = extent.stop - extent.start
    if disassembles:
        code = code_object.read(extent.start, entry["code_bytes"])
        entry["instructions"] = [
            {"address": each.address, "words": each.words, "text": each.text, "target": each.branch_target}
            for each in decode(code, code_object.chip, extent.start, lanes)
        ]
    return entry


def _interface(kernel: Kernel) -> Entry:
    resources = {name: value for name, value in resources_of(kernel).items() if value is not None}
    return {"resources": resources, "arguments": [asdict(each) for each in kernel.arguments]}


def describe(found: dict[str, list[Entry]]) -> Iterator[str]:
    """The lines that show the result of `inspect_file`."""
    for kind, entries in found.items():
        for entry in entries:
            place = f"{entry['code_bytes']} bytes at {entry['address']:#x}"
            yield f"{kind.removesuffix('s')} {entry['name']} ({entry['chip']}, {place})"
            yield from (f"  {name:<20}{value}" for name, value in entry.get("resources", {}).items())
            if entry.get("arguments"):
                yield "  offset  size  argument"
            for each in entry.get("arguments", ()):
                yield f"  {each['offset']:>6}  {each['size']:>4}  {each['kind']} {each['name']}".rstrip()
            targets = {each["target"] for each in entry.get("instructions", ())}
            for each in entry.get("instructions", ()):
                branch = "" if each["target"] is None else f"  -> {each['target']:#x}"
                mark = ">" if each["address"] in targets else " "
                yield f"{mark} {each['address']:#x}: {each['text']}{branch}"
