"""A bundle's Python is cut from the operators' own, so a change to them can break it. Nothing is compiled."""

from contextlib import suppress

import numpy as np
import pytest
from bundle_support import edit, terrazzo

import terrazzo as tz
from terrazzo.bundle.builder import test_run
from terrazzo.bundle.builder.project import imported_draft, opened_project, python_files
from terrazzo.bundle.builder.recipe import read_recipe
from terrazzo.bundle.builder.targets import TARGETS
from terrazzo.bundle.library.cases import OPERATORS
from terrazzo.host.programs import Code


def test_every_operator_can_be_shipped():
    assert {name for name in tz.ops.__all__ if name.islower()} <= OPERATORS.keys()


class _Idle(Code):
    def run(self, *slots, tensors=None):
        pass


def test_every_operators_python_reaches_its_program(tmp_path, monkeypatch):
    """If this fails after a change to an operator, it may need an `if can_compile():`."""
    reached = []
    monkeypatch.setattr(test_run, "_code_of", lambda key, scratch: _Idle("idle", key.kinds, ()))
    monkeypatch.setattr(test_run.TestRun, "compile", lambda self, kernel, key: reached.append(kernel) or key)
    with (
        opened_project(read_recipe(None, "all")) as project,
        imported_draft(python_files(project), tmp_path) as package,
    ):
        draft = test_run.Draft(package, project.slicer.modules(), tmp_path)
        for target in ("avx2", "gfx950"):
            for name, case in project.library_cases.items():
                reached.clear()
                run = test_run.TestRun(draft, TARGETS[target][0])
                draft.provider.install(lambda run=run: run)
                draft.provider.chosen_target.set(run)
                with suppress(AssertionError), np.errstate(all="ignore"):
                    case(package)  # no program ran, so its result is wrong
                assert reached, name


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("out = torch.empty(", "import numpy; out = numpy.empty(", "it needs numpy, but a bundle has only"),
        ("    out = torch", "    tz.simulate('sm_90')\n    out = torch", "scale_rows -> terrazzo.verify"),
        ('"scale_rows"]', '"scale_row"]', "did you mean scale_rows?"),
        ("import torch\n", "import torch\n1 / 0\n", "operators.py:4 raised ZeroDivisionError"),
        ("x: tz.Tensor", "x: tz.Table", "takes no tz.Table; pass a tuple"),
    ],
)
def test_what_cannot_be_shipped_is_refused(old, new, message, tmp_path):
    terrazzo("build", "--init", tmp_path)
    edit(tmp_path / "operators.py", old, new)
    assert message in terrazzo("build", tmp_path, "-o", tmp_path / "bundle", status=2).stderr


def test_a_dataclass_keeps_its_class_variables(tmp_path):
    terrazzo("build", "--init", tmp_path / "source")
    imports = "from dataclasses import dataclass\nfrom typing import ClassVar\n\nimport torch\n"
    definition = "@dataclass\nclass Sizes:\n    limit: ClassVar[int] = 4\n    rows: int\n"
    edit(tmp_path / "source/operators.py", "import torch\n", imports + definition)
    edit(tmp_path / "source/operators.py", "    out = torch", "    Sizes(1)\n    out = torch")
    with (
        opened_project(read_recipe(tmp_path / "source", None)) as project,
        imported_draft(python_files(project), tmp_path) as package,
    ):
        assert callable(package.scale_rows)
