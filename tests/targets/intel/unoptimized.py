"""Gives a SPIR-V module the form of clang's -O0, which Intel's CPU runtime needs, to run it unoptimised.

Without the marks on its functions, a kernel with sub-groups does nothing. With phis, it gives wrong results.
"""

from collections import defaultdict
from itertools import count

import numpy as np

_TYPE_POINTER, _FUNCTION, _VARIABLE, _LOAD, _STORE, _PHI, _LABEL = 32, 54, 59, 61, 62, 245, 248
_BRANCHES, _MEETINGS = (249, 250, 251), (224, 263, 345)  # the latter: barrier, broadcast and shuffle
_HEADER_WORDS, _BOUND, _PRIVATE, _NO_INLINING_OR_OPTIMIZATION = 5, 3, 7, 0x10002


def _instructions(words):
    at = _HEADER_WORDS
    while at < len(words):
        yield [words[at] & 0xFFFF, *words[at + 1 : (at := at + (words[at] >> 16))]]


def can_run_unoptimized(module):
    """If a kernel's threads never meet, the runtime may run only the first of each workgroup."""
    return any(each[0] in _MEETINGS for each in _instructions(np.frombuffer(module, np.uint32).tolist()))


def unoptimized(module):
    """Mark the functions, and turn each phi into a variable that its block's predecessors store to."""
    words = np.frombuffer(module, np.uint32).tolist()
    given, fresh = list(_instructions(words)), count(words[_BOUND])
    pointers, variables, stores = defaultdict(fresh.__next__), defaultdict(list), defaultdict(list)
    for each in given:
        if each[0] == _FUNCTION:
            each[3], function = _NO_INLINING_OR_OPTIMIZATION, each[2]
        elif each[0] == _PHI:
            (_, type, result, *edges), variable = each, next(fresh)
            variables[function].append([_VARIABLE, pointers[type], variable, _PRIVATE])
            for value, block in zip(edges[::2], edges[1::2], strict=True):
                stores[block].append([_STORE, variable, value])
            each[:] = _LOAD, type, result, variable

    types = [[_TYPE_POINTER, pointer, _PRIVATE, type] for type, pointer in pointers.items()]
    changed, block = [], None
    for each in given:
        if each[0] == _FUNCTION:
            changed, types, function = changed + types, [], each[2]
        changed += [*(stores[block] if each[0] in _BRANCHES else ()), each]
        if each[0] == _LABEL:
            changed += variables.pop(function, [])
            block = each[1]
    words[_BOUND] = next(fresh)
    body = [word for code, *operands in changed for word in (len(operands) + 1 << 16 | code, *operands)]
    return np.array(words[:_HEADER_WORDS] + body, np.uint32).tobytes()
