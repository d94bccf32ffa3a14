"""No change to anything that a kernel reads leaves it stale."""

import enum
import importlib.util
import math
from dataclasses import dataclass, replace
from types import MappingProxyType, ModuleType, SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch
from runtime.processes import run, write_script

import terrazzo as tz
from terrazzo.host.provider import use_target
from terrazzo.runtime.jit.compile_key import CompileKey
from terrazzo.runtime.jit.specialization import Specialization
from terrazzo.targets.cpu.host import host_target

FACTOR = 2


def result_of(kernel, *arguments):
    out = np.zeros(1)
    kernel[1](out, *arguments)
    return out[0]


@tz.function
def scaled(x):
    return x * FACTOR


@tz.function
def plus_one(x):
    return x + 1


@tz.kernel
def use_helper(out: tz.Tensor):
    out[0] = scaled(10)


@tz.kernel
def apply(out: tz.Tensor, helper: tz.Const[object]):
    out[0] = helper(10)


def test_a_rebound_global_or_helper(monkeypatch):
    assert result_of(use_helper) == 20
    monkeypatch.setitem(globals(), "FACTOR", 3)
    assert result_of(use_helper) == 30
    monkeypatch.setitem(globals(), "scaled", plus_one)
    assert result_of(use_helper) == 11
    monkeypatch.undo()
    assert result_of(use_helper) == 20


def test_a_helper_passed_as_a_constant(monkeypatch):
    assert (result_of(apply, scaled), result_of(apply, plus_one)) == (20, 11)
    monkeypatch.setitem(globals(), "FACTOR", 5)
    assert result_of(apply, scaled) == 50


def test_a_global_that_comes_to_hide_a_builtin(monkeypatch):
    @tz.kernel
    def kernel(out: tz.Tensor):
        out[0] = abs(-4)

    assert result_of(kernel) == 4
    monkeypatch.setitem(globals(), "abs", plus_one)
    assert result_of(kernel) == -3


def test_a_rebound_closure_cell():
    @tz.kernel
    def kernel(out: tz.Tensor):
        out[0] = value

    for value in (1, 2, 0.0, -0.0):
        assert repr(float(result_of(kernel))) == repr(float(value))


class Settings:
    size = 1


class Computed:
    size = property(lambda self: self.hidden * 1.0, lambda self, size: setattr(self, "hidden", size))


@dataclass(slots=True)
class Slotted:
    size: int = 1


@pytest.mark.parametrize("owner", [ModuleType("m"), Settings(), Settings, Computed(), Slotted()])
def test_a_changed_attribute(owner):
    outer = Settings()
    outer.inner = (owner,)

    @tz.kernel
    def kernel(out: tz.Tensor):
        out[0] = outer.inner[0].size

    for owner.size in (3, 4):
        assert result_of(kernel) == owner.size


def test_mutated_lists_and_dicts():
    table = {"sizes": [1, 2]}

    @tz.kernel
    def kernel(out: tz.Tensor):
        out[0] = sum(table["sizes"]) + table.get("extra", 0)

    assert result_of(kernel) == 3
    table["sizes"][0] = 5
    assert result_of(kernel) == 7
    table["sizes"].append(10)
    assert result_of(kernel) == 17
    table["extra"] = 100
    assert result_of(kernel) == 117


def test_a_dict_that_is_reached_indirectly():
    table = {"a": 1}
    proxy, values, items, get = MappingProxyType(table), table.values(), table.items(), table.get

    @tz.kernel
    def through_proxy(out: tz.Tensor):
        out[0] = proxy["a"]

    @tz.kernel
    def through_values(out: tz.Tensor):
        out[0] = sum(values)

    @tz.kernel
    def through_items(out: tz.Tensor):
        out[0] = dict(items)["a"]

    @tz.kernel
    def through_method(out: tz.Tensor):
        out[0] = get("a")

    for table["a"] in (1, 2):
        for kernel in (through_proxy, through_values, through_items, through_method):
            assert result_of(kernel) == table["a"], kernel


class Pair(NamedTuple):
    first: int


def test_captured_values_of_each_kind_are_told_apart():
    def spelling(value):
        @tz.kernel
        def kernel(out: tz.Tensor):
            out[0] = sum(f"{value}".encode())

        return kernel

    color = enum.Enum("Color", "RED GREEN")
    ours = {"module": "terrazzo.example"}
    values = [1j, 2j, *color, *enum.Enum("Ours", "A B", **ours), Pair(1), Pair(2), math.sin, math.cos]
    values += [tz.int8, tz.uint8, tz.Layout(4, 1), tz.Layout(4, 2), frozenset([1]), frozenset([2])]
    for value in values:
        assert result_of(spelling(value)) == sum(f"{value}".encode()), value


def test_a_captured_array_is_refused():
    table = np.ones(2)

    @tz.kernel
    def kernel(out: tz.Tensor):
        out[0] = table[0]

    with pytest.raises(tz.CompileError, match="cannot capture"):
        result_of(kernel)


def test_targets_whose_atoms_share_a_name():
    @tz.kernel
    def kernel(out: tz.Tensor):
        out[0] = tz.target().atoms[0](tz.splat(10.0, 2, tz.float64))[0]

    for body, expected in ((scaled, 20), (plus_one, 11)):
        atom = tz.Atom("same", ((tz.float64, 2),), (tz.float64, 2), body)
        with use_target(replace(host_target(), atoms=(atom,))):
            assert result_of(kernel) == expected


def test_a_change_during_tracing_is_not_filed_under_the_old_value(monkeypatch):
    @tz.kernel
    def kernel(out: tz.Tensor):
        out[0] = value

    def change_then_trace(request, target):
        nonlocal value
        value = 2
        return trace(request, target)

    value, trace = 1, CompileKey.trace
    with monkeypatch.context() as patch:
        patch.setattr(CompileKey, "trace", change_then_trace)
        assert result_of(kernel) == 2
    value = 1
    assert result_of(tz.kernel(kernel.python)) == 1


MODULE = """\
from __future__ import annotations
import terrazzo as tz

@tz.kernel
def kernel(out: tz.Tensor, count: tz.Const[int], extra: tz.Tensor | None = None):
    out[0] = len(tz.unrolled(count)) * {factor}
"""


def imported(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_a_file_with_string_annotations_that_is_edited_after_import(tmp_path):
    path = tmp_path / "edited.py"
    path.write_text(MODULE.format(factor=1))
    old = imported(path)
    path.write_text(MODULE.format(factor=100))
    assert result_of(old.kernel, 3) == 3
    assert result_of(imported(path).kernel, 3) == 300
    assert result_of(old.kernel, 4) == 4


FACTORY = """
import terrazzo as tz
FIRST, SECOND = 1, 2

def make():
    @tz.kernel
    def kernel(out: tz.Tensor):
        out[0] = [FIRST for FIRST in [FIRST]][0]
    return kernel
"""


def test_the_globals_of_the_text_that_is_traced_are_guarded(tmp_path):
    path = tmp_path / "factory.py"
    path.write_text(FACTORY)
    module = imported(path)
    path.write_text(FACTORY.replace("[FIRST]]", "[SECOND]]"))
    kernel = module.make()
    assert result_of(kernel) == 2
    module.SECOND = 5
    assert result_of(kernel) == 5


def test_a_namespace_may_be_captured():
    settings = SimpleNamespace(value=3)

    @tz.kernel
    def kernel(out: tz.Tensor):
        out[0] = settings.value

    assert result_of(kernel) == 3
    settings.value = 4
    assert result_of(kernel) == 4


def test_an_atom_with_an_untracked_body_is_refused():
    with pytest.raises(TypeError, match=r"should be a @tz\.function"):
        tz.Atom("double", ((tz.float32, 2),), (tz.float32, 2), lambda x: 2 * x)


def test_a_warm_index_needs_no_tracing(monkeypatch):
    assert result_of(use_helper) == 20
    monkeypatch.delattr(CompileKey, "trace")
    assert result_of(tz.kernel(use_helper.python)) == 20


HELPERS = """\
import os
import terrazzo as tz
OFFSET = int(os.environ["OFFSET"])

@tz.function
def helper(x):
    return x * {factor} + OFFSET
"""
USES_HELPERS = """
    import helpers

    @tz.kernel
    def kernel(out: tz.Tensor):
        out[0] = helpers.helper(out[0])

    out = np.ones(1, np.int64)
    kernel[1](out)
    print(out[0])
"""


def test_an_edited_helper_or_global_between_processes(tmp_path):
    script = write_script(tmp_path, USES_HELPERS)
    for factor, offset in ((2, 0), (30, 0), (30, 5)):
        (tmp_path / "helpers.py").write_text(HELPERS.format(factor=factor))
        assert run(script, OFFSET=offset) == [str(factor + offset)]


@tz.kernel
def use_libraries(out: tz.Tensor):
    """Its attribute names, such as `shape` and `dtype`, also exist on the modules that it captures."""
    out[0] = (tz.splat(np.pi + torch.e + math.tau, 2, out.dtype) * out.T.shape[0])[0]


def test_guards_on_large_libraries_hold(monkeypatch):
    expected = np.pi + torch.e + math.tau
    assert result_of(use_libraries) == expected
    monkeypatch.delattr(Specialization, "__init__")
    assert result_of(use_libraries) == expected
