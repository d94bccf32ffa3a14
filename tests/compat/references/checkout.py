"""Runs AITER's own PyTorch references on the CPU, out of the checkout that TERRAZZO_AITER names.

AITER's files build kernels and run benchmarks when they are imported. So a file is only parsed, and each of
its top-level statements runs when a name that it binds is first needed.
"""

import __future__

import ast
import builtins
import os
from copy import copy
from functools import cache
from pathlib import Path

import pytest
import torch

from terrazzo.compat import aiter

# What AITER asks the GPU or its C++ for. These are names and constants, and compute nothing.
_STAND_INS = {name: getattr(aiter, name) for name in ("dtypes", "QuantType", "ActivationType", "get_gfx")}
_STAND_INS |= {"get_arch": aiter.get_gfx, "get_fp8_e4m3_dtype": lambda: aiter.dtypes.fp8}
_STAND_INS["get_fp8_dtypes"] = lambda: (torch.float8_e5m2, aiter.dtypes.fp8)


def _bound(node):
    """The names that a top-level statement binds."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        return [each.asname or each.name.partition(".")[0] for each in node.names]
    if isinstance(node, ast.Assign):
        return [each.id for target in node.targets for each in ast.walk(target) if isinstance(each, ast.Name)]
    return [node.name] if isinstance(node, ast.FunctionDef | ast.ClassDef) else []


class Module(dict):
    """The globals of a file or a package, each of which is made on demand."""

    def __init__(self, root, name):
        super().__init__(__name__=__name__, __builtins__=vars(builtins) | {"__import__": self._import})
        path = root.joinpath(*name.split("."))
        file = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
        text = file.read_text("utf-8") if file.exists() or not path.is_dir() else ""
        body = ast.parse(text.replace('"cuda"', '"cpu"').replace(".cuda()", "")).body
        self.root, self.name, self.path, self.file = root, name, path, file
        self.statements = {each: node for node in body for each in _bound(node)}

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        if name in self or name in self.statements or name in _STAND_INS:
            return self[name]
        if (self.path / name).is_dir() or (self.path / f"{name}.py").exists():
            return _module(self.root, f"{self.name}.{name}")
        return getattr(_module(self.root, "aiter.ops.quant"), name) if self.name == "aiter" else self[name]

    def __missing__(self, name):
        if name in _STAND_INS:
            return _STAND_INS[name]
        node = self.statements[name]
        if isinstance(node, ast.Import | ast.ImportFrom):  # its other names may need a GPU
            node = copy(node)
            node.names = [node.names[_bound(node).index(name)]]
        elif isinstance(node, ast.FunctionDef):  # the decorators time it on the GPU
            node.decorator_list = []
        exec(compile(ast.Module([node], []), self.file, "exec", __future__.annotations.compiler_flag), self)
        return self[name]

    def _import(self, name, scope=None, inner=None, names=(), level=0):
        path = ".".join(filter(None, [*self.name.split(".")[:-level], name]))
        if (top := path.partition(".")[0]) in ("aiter", "op_tests"):
            return _module(self.root, path if names else top)
        pytest.importorskip(top)
        return __import__(name, scope, inner, names)


_module = cache(Module)


def upstream(name):
    """A module of the checkout, such as "op_tests.test_mla"."""
    root = Path(os.environ.get("TERRAZZO_AITER", ""))
    if not (root / "op_tests").is_dir():
        pytest.skip("set TERRAZZO_AITER to a checkout of AITER")
    return _module(root, name)


def triton_test(name):
    return upstream(f"op_tests.triton_tests.{name}")
