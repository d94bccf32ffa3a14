"""A second opinion on gfx1250's `s_wait_alu` and `s_wait_xcnt`, with none of the checker's analysis.

It runs random paths through a kernel, with a plain list of the operations that may be unfinished. Each
stays there until one of the facts below removes it.
"""

import random
import re
from dataclasses import dataclass

from terrazzo.verify.amd.isa.instructions import EXEC, NULL, Register, destination_count

PATHS, LONGEST_PATH = 6, 4000

# A pattern of opcodes, their pipe, and the counter that says that they are wholly done.
UNITS = (
    (r"v_wmma", "matrix", None),
    (r"v_(s_)?(exp|log|rcp|rsq|sqrt)_", "transcendental", None),
    (r"v_", "plain", None),
    (r"ds_", "lds", "dscnt"),
    (r"global_load_async", "global", "asynccnt"),
    (r"(global|buffer)_load", None, "loadcnt"),
    (r"(global|buffer)_store", None, "storecnt"),
    (r"s_load", "scalar", "kmcnt"),
)
ALU, MEMORY = ("matrix", "transcendental", "plain"), ("lds", "global", "buffer")
TRANSLATED = ("loadcnt", "storecnt", "kmcnt")
DRAINS_TRANSLATIONS = ("s_branch", "s_cbranch", "s_barrier", "s_set_vgpr_msb", "s_setreg", "s_sendmsg")


@dataclass(eq=False)
class Operation:
    pipe: str | None
    counter: str | None
    reads: set
    writes: set


def registers(operands):
    return {
        (operand.file, operand.first + word, half)
        for operand in operands
        if isinstance(operand, Register) and (operand.file, operand.first) != ("s", NULL)
        for word in range(operand.width)
        for half in operand.half or "lh"
    }


def operation_of(instruction):
    opcode, parts = instruction.opcode, instruction.halves or [instruction]
    pipe, counter = next((unit[1:] for unit in UNITS if re.match(unit[0], opcode)), (None, None))
    reads = registers(o for part in parts for o in part.operands[destination_count(part) :])
    writes = registers(o for part in parts for o in part.operands[: destination_count(part)])
    lanes = registers([Register("s", EXEC)])
    reads |= lanes if counter in ("loadcnt", "storecnt") else set()
    writes |= lanes if "saveexec" in opcode or "cmpx" in opcode else set()
    return Operation(pipe or (counter and opcode.split("_")[0]), counter, reads, writes)


def vectors(found):
    return {register for register in found if register[0] == "v"}


def keep_newest(operations, count, belongs):
    """Drops all but the newest `count` of the operations that belong."""
    members = [operation for operation in operations if belongs(operation)]
    return [o for o in operations if o not in members[: max(0, len(members) - count)]]


def sources_are_safe(instructions):
    rng = random.Random(0)
    return all(path_is_safe(instructions, rng) for _ in range(PATHS))


def path(instructions, rng):
    index_at, index = {i.address: index for index, i in enumerate(instructions)}, 0
    for _ in range(LONGEST_PATH):
        yield (instruction := instructions[index])
        if instruction.opcode == "s_endpgm":
            return
        jumps = instruction.opcode == "s_branch" or (instruction.branch_target and rng.random() < 0.4)
        index = index_at[instruction.branch_target] if jumps else index + 1


def path_is_safe(instructions, rng):
    computing, unread, translating, issued = [], [], [], []
    for instruction in path(instructions, rng):
        opcode, count, now = instruction.opcode, instruction.immediate, operation_of(instruction)
        if opcode == "s_wait_alu":
            for pipe in ALU if count >> 12 < 15 else ():  # No WMMA finishes before an earlier instruction.
                left = keep_newest(
                    computing, count >> 12, lambda o, pipe=pipe: o and o.pipe in (pipe, "matrix")
                )
                computing = [o if o in left or (o and o.pipe != pipe) else None for o in computing]
            for pipe in MEMORY if count >> 2 & 7 < 7 else ():
                unread = keep_newest(unread, count >> 2 & 7, lambda o, pipe=pipe: o.pipe == pipe)
        elif opcode == "s_wait_xcnt" and (count == 0 or all(o.pipe != "scalar" for o in translating)):
            translating = keep_newest(translating, count, bool)
        elif opcode.startswith("s_wait_"):  # An operation that is done has read its sources.
            issued = keep_newest(issued, count, lambda o, counter=opcode[7:]: o.counter == counter)
            unread, translating = ([o for o in pending if o in issued] for pending in (unread, translating))
        if opcode.startswith(DRAINS_TRANSLATIONS):
            translating = []
        if now.counter in TRANSLATED:  # Scalar and vector accesses drain each other.
            translating = [o for o in translating if (o.pipe == "scalar") == (now.pipe == "scalar")]

        if any(vectors(now.writes) & o.reads for o in unread):
            return False
        for earlier in translating:
            if now.writes & earlier.reads:
                if now.counter not in ("loadcnt", "storecnt"):
                    return False
                translating = [o for o in translating if o is not earlier]  # Translations are in order.
        for at, earlier in enumerate(computing):
            if earlier and vectors(earlier.writes & (now.reads | now.writes) | earlier.reads & now.writes):
                if now.pipe in MEMORY:
                    return False
                if now.pipe in ALU and now.pipe != earlier.pipe:  # The VALU orders its own pipes.
                    computing[: at + 1] = [
                        None if o and o.pipe == earlier.pipe else o for o in computing[: at + 1]
                    ]

        if now.pipe in ALU:  # At most 15 are in flight, and at most 9 overtake one.
            computing = [
                *computing,
                *[Operation(now.pipe, None, set(), set())] * ("wmma_scale" in opcode),
                now,
            ][-24:]
        elif now.counter:
            issued.append(now)
            unread += [now] * (now.pipe in MEMORY)
            translating += [now] * (now.counter in TRANSLATED)
    return True
