"""LLVM line tables, in which a "line" is any number that the caller gave an operation.

They hold no file name, and only a compile report asks for one: no binary is built from such a module.
"""

import re
from collections.abc import Mapping, Sequence

_FIRST = 1000  # above the emitters' own metadata
_FILE, _UNIT, _SCOPE, _VERSION = range(_FIRST - 4, _FIRST)
_HEADER = f"""
!llvm.dbg.cu = !{{!{_UNIT}}}
!llvm.module.flags = !{{!{_VERSION}}}
!{_VERSION} = !{{i32 2, !"Debug Info Version", i32 3}}
!{_FILE} = !DIFile(filename: "kernel", directory: "")
!{_UNIT} = distinct !DICompileUnit(language: DW_LANG_C, file: !{_FILE}, isOptimized: true,
    emissionKind: DebugDirectivesOnly)
!{_SCOPE} = distinct !DISubprogram(name: "kernel", file: !{_FILE}, unit: !{_UNIT},
    type: !DISubroutineType(types: !{{}}), spFlags: DISPFlagDefinition | DISPFlagOptimized)
"""


def numbered_instructions(lines: Sequence[str], starts: Mapping[int, int]) -> list[str]:
    """Give each instruction a number. `starts` maps the index of a line to the number from there on."""
    result, number = [], 0
    for index, line in enumerate(lines):
        number = starts.get(index, number)
        result.append(line if line.endswith(":") else f"{line}, !dbg !{_FIRST + number}")
    return result


def with_line_table(definition: str, highest: int) -> str:
    """Add the metadata for numbers up to `highest` to the text that defines one function."""
    locations = (f"!{_FIRST + n} = !DILocation(line: {n}, scope: !{_SCOPE})\n" for n in range(highest + 1))
    definition = re.sub(r"(?m)^(define .*) \{$", rf"\1 !dbg !{_SCOPE} {{", definition, count=1)
    return "".join([definition, _HEADER, *locations])
