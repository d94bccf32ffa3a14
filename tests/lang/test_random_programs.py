"""Random programs give the same results, effects and errors compiled as in CPython."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
from lang.generated import load_source, seeds
from lang.random_programs import LOG_SIZE, ProgramWriter

PROGRAMS = 4
PLAIN_PYTHON = SimpleNamespace(function=lambda f: f, kernel=lambda f: f, unrolled=range)


def outcome(run, which, data, log, out, scalars):
    try:
        run(which, data, log, out, *scalars)
        error = None
    except (ValueError, IndexError, ZeroDivisionError, AssertionError) as raised:
        error = type(raised)
    return error, [*map(int, data)], [*map(int, log)], [float(each).hex() for each in out]


@pytest.mark.parametrize("seed", seeds(10))
def test_random_programs_match_cpython(seed, tmp_path):
    source = ProgramWriter(seed).module(PROGRAMS)
    compiled, plain = load_source(tmp_path, source)["run"][1], {"tz": PLAIN_PYTHON}
    exec(source, plain)
    inputs = random.Random(seed)
    for which in [*range(PROGRAMS)] * 40:
        memory = [inputs.randint(-20, 20) for _ in range(8)], [0] * LOG_SIZE, [0.0, 0.0]
        scalars = [inputs.randint(-9, 9) for _ in range(3)] + [inputs.randint(-20, 20) / 5 for _ in range(2)]
        got = outcome(compiled, which, *map(np.array, memory), scalars)
        assert got == outcome(plain["run"], which, *memory, scalars), f"case{which}{scalars} in {tmp_path}"
