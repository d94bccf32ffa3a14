"""The manual lists every adapter's signature, and no argument goes unread without its saying so."""

import dis
import inspect
import subprocess
import sys
from enum import Enum
from pathlib import Path

import pytest
import torch

from terrazzo.compat import aiter, fbgemm

PAGE = Path(__file__).parents[2] / "docs/reference/compat.md"
LIBRARIES = {"AITER": aiter, "FBGEMM": fbgemm}


def adapters_of(library):
    return [each for name in library.__all__ if hasattr(each := getattr(library, name), "refuses")]


every_adapter = pytest.mark.parametrize(
    "function", [*adapters_of(aiter), *adapters_of(fbgemm)], ids=lambda each: each.__name__
)


def fixed(function):
    """The arguments that have one supported value, where None and False count as one."""
    return {name for name, each in function.supported.items() if len({value or None for value in each}) == 1}


def row_of(function):
    parts = []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY and r"\*" not in parts:
            parts.append(r"\*")
        default = parameter.default.name if isinstance(parameter.default, Enum) else repr(parameter.default)
        text = name if parameter.default is parameter.empty else f"{name}={default.removeprefix('torch.')}"
        mark = "~~" if name in fixed(function) else "*" * (name in function.scheduling)
        parts.append(f"{mark}{text}{mark}")
    return f"| `{function.__name__}` | {', '.join(parts)} |"


@pytest.mark.parametrize("title", LIBRARIES)
def test_the_table_is_true(title):
    section = PAGE.read_text().partition(f"### {title}'s functions\n")[2].partition("\n#")[0]
    listed = [line for line in section.splitlines() if line.startswith("| `")]
    assert sorted(listed) == sorted(map(row_of, adapters_of(LIBRARIES[title])))


@every_adapter
def test_no_argument_is_ignored(function):
    body, names = inspect.unwrap(function), set(inspect.signature(function).parameters)
    declared = {*fixed(function), *function.scheduling}
    assert {*function.supported, *function.writes, *function.fills} <= names
    loads = [each.argval for each in dis.get_instructions(body) if "LOAD_FAST" in each.opname]
    read = {name for each in loads for name in (each if isinstance(each, tuple) else [each])}
    read |= set(body.__code__.co_cellvars)
    assert declared <= names and ("kwargs" in read or names - read <= declared)


@every_adapter
def test_refusals_name_the_argument(function):
    parameters = inspect.signature(function).parameters
    valid = {name: next(iter(choices)) for name, choices in function.supported.items()}
    for name in function.supported:
        for value in (torch.ones(3), 77):
            by_position = [(valid | {name: value}).get(each) for each in parameters]
            for args, kwargs in ((), valid | {name: value}), (by_position, {}):
                with pytest.raises(ValueError, match=f"^{name} is .* does not support"):
                    function(*args, **kwargs)
    first = next(iter(parameters.values()), None)
    if first and first.annotation is torch.Tensor and first.name not in function.scheduling:
        with pytest.raises(TypeError, match=f"^{first.name} is a list"):
            function([1.0], **valid)


def test_without_torch_the_extra_is_named():
    script = "import sys; sys.modules['torch'] = None; import terrazzo.compat.aiter"
    assert (
        '".[models]"' in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    )


@pytest.mark.parametrize(
    "function", [each for each in adapters_of(aiter) if each.fills], ids=lambda f: f.__name__
)
def test_filled_outputs_are_checked(function):
    valid = {name: next(iter(choices)) for name, choices in function.supported.items()}
    for name in function.fills:
        with pytest.raises(ValueError, match=f"^{name} .*should not repeat elements"):
            function(**valid, **{name: torch.ones(1).expand(3)})
        with pytest.raises(ValueError, match=f"^{name} requires a gradient"):
            function(**valid, **{name: torch.ones(3, requires_grad=True)})
    if len(function.fills) > 1:
        with pytest.raises(ValueError, match="shares memory with"):
            function(**valid, **dict.fromkeys(function.fills, torch.ones(3)))
