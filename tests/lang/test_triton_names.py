import ast
import re
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import terrazzo as tz
from terrazzo.lang.triton_names import KEYWORDS, NAMES, for_method, for_name

PAGE = Path(__file__).parents[2] / "docs/guides/from-triton.md"
X = np.zeros(8, np.float32)


def triton_source(file):
    """Triton is read, since importing it is slow."""
    spec = find_spec("triton") or pytest.skip("Triton is not installed")
    return ast.parse((Path(spec.origin).parent / "language" / file).read_text()).body


def test_each_of_tritons_names_is_ours_or_has_advice():
    (names,) = (
        ast.literal_eval(node.value)
        for node in triton_source("__init__.py")
        if isinstance(node, ast.Assign) and node.targets[0].id == "__all__"
    )
    assert len(names) > 100
    assert [name for name in names if (name in tz.__all__) == bool(for_name(name))] == []


def test_each_of_tritons_methods_is_ours_or_has_advice():
    (tensor,) = (node for node in triton_source("core.py") if getattr(node, "name", "") == "tensor")
    methods = [node.name for node in tensor.body if isinstance(node, ast.FunctionDef) and node.name[0] != "_"]
    advice = [for_method(name) for name in methods if not hasattr(tz.Tile, name)]
    assert len(advice) > 40 and all(advice)
    assert set(re.findall(r"tz\.(\w+)", " ".join(advice))) <= set(tz.__all__)


def test_advice_hides_no_name_of_ours_and_names_only_what_exists():
    assert not [name for name in tz.__all__ if for_name(name)]
    assert not [name for name in " ".join(NAMES).split() if find_spec(f"terrazzo.{name}")]
    assert set(re.findall(r"tz\.(\w+)", PAGE.read_text())) <= set(tz.__all__)


def test_the_page_has_the_same_tables():
    rows = [
        f"| {', '.join(f'`{name}{suffix}`' for name in names.split())} | {text[0].upper()}{text[1:]} |"
        for table, suffix in ((NAMES, ""), (KEYWORDS, "="))
        for names, text in table.items()
    ]
    shown = PAGE.read_text().partition("## Spellings")[2].replace("\\|", "|").splitlines()
    assert [line for line in shown if line.startswith("| `")] == rows


def test_outside_a_kernel():
    assert not hasattr(tz, "arange")
    with pytest.raises(AttributeError, match=r"no attribute 'jit'; for Triton's jit, use `@tz.kernel`"):
        tz.jit  # noqa: B018


@tz.kernel
def mistaken(x: tz.Tensor, case: tz.Const[int]) -> None:
    cols = tz.span(0, 8)
    square = x[cols][:, None] * x[cols]
    if case == 0:
        tz.arange(0, 8)
    elif case == 1:
        x + cols
    elif case == 2:
        tz.dot(square, square, allow_tf32=False)
    elif case == 3:
        square.trans()
    elif case == 4:
        cols.cast(tz.int32)
    elif case == 5:
        square.sum()
    elif case == 6:
        x.load(cols, other=1)
    elif case == 7:
        tz.permute(square, (1, 0))
    elif case == 8:
        x.load(cols, cols < 4)
    elif case == 9:
        square.to(x.dtype.element_ty)
    elif case == 10:
        x[cols if len(x) > 4 else cols * 2] = 0
    else:
        foreign_load(x)


def foreign_load(pointer):
    pass


foreign_load.__module__, foreign_load.__name__ = "triton.language.core", "load"
ADVICE = ["`tz.span(start, size)`", "write x[offsets] for x + offsets", "no TF32", "`t.T`", "`t.to(dtype)`"]
ADVICE += ["the function `tz.sum`", "`fill=`", "tz.transpose", "pass a mask as `mask=`", "use `x.dtype`"]
ADVICE += ["makes a span a tile", "index the tensor"]


@pytest.mark.parametrize(("case", "advice"), list(enumerate(ADVICE)))
def test_inside_a_kernel(case, advice):
    with pytest.raises(tz.CompileError, match=re.escape(advice)) as caught:
        mistaken[1](X, case)
    assert caught.value.location.file == __file__


@tz.program
def staged(x: tz.Tensor) -> None:
    mistaken[1](x, 0, num_stages=3)


def test_launch_options():
    for kernel in (mistaken, tz.autotune({"case": [0]})(mistaken)):
        with pytest.raises(TypeError, match=r"'num_warps'; for Triton's num_warps, call `tz.set_workgroup"):
            kernel[1](X, case=0, num_warps=4)
    with pytest.raises(tz.CompileError, match="the compiler pipelines loops"):
        staged(X)
