"""Reads transformers' own code, to tell what a module computes and which weights it reads directly.

A class's name proves nothing, so modules are recognised by their bytecode.
"""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from types import CodeType
from typing import Any, Literal, NamedTuple, TypeAlias

from torch import nn
from transformers import PreTrainedModel
from transformers.activations import GELUActivation, GELUTanh, ReLUSquaredActivation, SiLUActivation

# Where it is installed, transformers has `kernels` wrap some of its functions.
_LIBRARIES = ("transformers", "torch", "kernels", "terrazzo")

Read: TypeAlias = Literal["dtype", "values"]

# Attributes that a stored weight has in common with the one that transformers would load.
_HARMLESS = {"device", "shape", "requires_grad", "requires_grad_"}
_NOT_INFERENCE = ("__init__", "_init_", "resize_", "_resize_", "tie_", "_tie_")
_ACTIVATIONS: dict[type, str] = {
    nn.SiLU: "silu",
    SiLUActivation: "silu",
    GELUActivation: "gelu",
    GELUTanh: "gelu_tanh",
    ReLUSquaredActivation: "relu2",
}


def modeling(model_type: str) -> Any:
    return import_module(f"transformers.models.{model_type}.modeling_{model_type}")


def _code(function: Any) -> CodeType | None:
    """Return a function's code, or None if it was patched or wrapped from outside the libraries."""

    def is_foreign(layer: Any) -> bool:
        home = getattr(layer, "__globals__", {}).get("__name__", "")  # a wrapper copies `__module__`
        return home.partition(".")[0] not in _LIBRARIES

    innermost = inspect.unwrap(function, stop=is_foreign)
    return None if is_foreign(innermost) else innermost.__code__


def is_unpatched(function: Any) -> bool:
    return _code(function) is not None


def same_code(first: Any, second: Any) -> bool:
    """Whether two unpatched functions have equal bytecode, as transformers' copies of one layer do."""
    codes = _code(first), _code(second)
    contents = [each and (each.co_code, each.co_names, repr(each.co_consts)) for each in codes]
    return None not in codes and contents[0] == contents[1]


def activation_name(activation: Any) -> str | None:
    """Return an activation module's name in `tz.ops.moe`, or None if it has none."""
    return _ACTIVATIONS.get(type(activation))


def is_grouped_linear(module: nn.Module) -> bool:
    """Whether a module is DeepSeek-V4's block-diagonal Linear layer."""
    return (
        isinstance(module, nn.Linear)
        and hasattr(module, "n_groups")
        and same_code(type(module).forward, modeling("deepseek_v4").DeepseekV4GroupedLinear.forward)
    )


def is_gated_mlp(module: nn.Module) -> bool:
    return hasattr(module, "gate_proj") and same_code(
        type(module).forward, modeling("llama").LlamaMLP.forward
    )


class _Access(NamedTuple):
    """`self.<path>.weight`, in a branch that runs only if each of the attributes `guards` is true."""

    path: str
    read: Read
    guards: tuple[str, ...]


def weight_reads(model: PreTrainedModel) -> dict[str, Read]:
    """Return, by state-dict key, what the code of a model in eval mode reads of its layers' weights.

    Our layers keep a weight as it was stored, so `x.to(self.proj.weight.dtype)` would round `x` to the
    checkpoint's type, and `self.proj.weight @ x` would meet a `QuantizedTensor`.
    """
    reads: dict[str, Read] = {}
    for prefix, module in model.named_modules():
        for path, read in _reads_by(module):
            key = f"{prefix}.{path}".removeprefix(".")
            reads[key] = "values" if reads.get(key) == "values" else read
    return reads


def _reads_by(module: nn.Module) -> Iterator[tuple[str, Read]]:
    for path, read, guards in _accesses(type(module)):  # type: ignore[arg-type]
        if not any(_is_off(module, guard) for guard in guards):
            yield f"{path}.weight", read
    if isinstance(module, PreTrainedModel):
        # A model's `dtype` is that of its first parameter. `FloatEmbedding` puts one of the right type first.
        first = next((name for name, _ in module.named_parameters()), "")
        if type(module.get_submodule(first.rpartition(".")[0])) is nn.Linear:
            yield first, "dtype"


def _is_off(owner: object, path: str) -> bool:
    for name in path.split("."):
        owner = getattr(owner, name, None)
    return owner is False


@cache
def _accesses(kind: type) -> list[_Access]:
    methods = (
        inspect.unwrap(method)
        for base in kind.__mro__
        if base.__module__.startswith("transformers.models.")
        for name, method in vars(base).items()
        if inspect.isfunction(method) and not name.startswith(_NOT_INFERENCE)
    )
    sources = (inspect.getsource(method) for method in methods if "weight" in method.__code__.co_names)
    # Indented under a statement, since `dedent` fails on a string with lines further left.
    trees = (ast.parse("if True:\n" + textwrap.indent(source, " ")) for source in sources)
    return [access for tree in trees for access in _search(tree, ())]


def _search(node: ast.AST, guards: tuple[str, ...]) -> Iterator[_Access]:
    names = _attribute_chain(node)
    if "weight" in names[1:]:
        place = names.index("weight", 1)
        attribute = names[place + 1] if place + 1 < len(names) else None
        if attribute not in _HARMLESS:
            yield _Access(".".join(names[:place]), "dtype" if attribute == "dtype" else "values", guards)
        return
    body, inner = [], guards
    if isinstance(node, ast.If):
        is_conjunction = isinstance(node.test, ast.BoolOp) and isinstance(node.test.op, ast.And)
        terms = ast.iter_child_nodes(node.test) if is_conjunction else [node.test]
        body, inner = node.body, (*guards, *(".".join(each) for each in map(_attribute_chain, terms) if each))
    for child in ast.iter_child_nodes(node):
        yield from _search(child, inner if child in body else guards)


def _attribute_chain(node: ast.AST) -> list[str]:
    """Return ["a", "b"] for `self.a.b`, and [] for any other expression."""
    names: list[str] = []
    while isinstance(node, ast.Attribute):
        names, node = [node.attr, *names], node.value
    return names if isinstance(node, ast.Name) and node.id == "self" else []
