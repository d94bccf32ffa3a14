import ast
import inspect
from pathlib import Path

import pytest
import tiers
from gpu_builds import with_tools

from terrazzo.bench.counts.cases import CASES, TOLERANCE
from terrazzo.bench.counts.measure import count_ours, count_triton
from terrazzo.bench.examples import FOLDER

STANDARD = [case for case in CASES.values() if case.example.startswith("kernels/")]


def functions_of(path):
    return {node.name: node for node in ast.parse(path.read_text()).body if isinstance(node, ast.FunctionDef)}


def body_lines(name, functions):
    """The lines of a function's body and of its helpers' bodies, without docstrings."""
    function = functions[name]
    first = function.body[bool(ast.get_docstring(function))]
    helpers = {node.id for node in ast.walk(function) if isinstance(node, ast.Name)} & functions.keys()
    return function.end_lineno - first.lineno + 1 + sum(body_lines(helper, functions) for helper in helpers)


def test_every_standard_kernel_is_counted():
    kernels = {
        (f"kernels/{path.stem}", name)
        for path in FOLDER.glob("kernels/*.py")
        for name, function in functions_of(path).items()
        if ast.unparse(function.decorator_list).startswith("tz.kernel")
    }
    assert kernels == {(case.example, case.kernel_name) for case in STANDARD}


@pytest.mark.parametrize("case", STANDARD, ids=lambda case: case.name)
def test_no_example_is_longer_than_its_triton_form(case):
    theirs = functions_of(Path(inspect.getfile(case.build)).with_name("triton_kernels.py"))
    ours = functions_of(FOLDER / f"{case.example}.py")
    assert body_lines(case.kernel_name, ours) <= body_lines(case.name, theirs)


@pytest.mark.parametrize("name", CASES)
def test_a_kernel_that_writes_nothing_is_wrong(name):
    assert not CASES[name].problem().error() <= TOLERANCE


@tiers.slow
@pytest.mark.parametrize("chip", ["gfx942", "gfx950", "gfx1250"])
@pytest.mark.parametrize("name", CASES)
def test_both_contenders_are_right(name, chip):
    pytest.importorskip("triton")
    case, target = CASES[name], with_tools(chip)
    ours = count_ours(case, case.kernel(), target)
    theirs = count_triton(case, target, ours.threads)
    assert ours.error <= TOLERANCE and theirs.error <= TOLERANCE
    assert ours.threads == theirs.threads and ours.findings == 0
