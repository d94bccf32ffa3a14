"""Describe Terrazzo's public surface as data, and list the changes to it that would break a caller.

Objects are found by import path. Where they are defined, and their annotations, are no part of the surface.
"""

import ast
import dataclasses
import importlib
import inspect
import re
import textwrap
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from inspect import Parameter
from typing import Literal, get_args, get_origin, get_type_hints

import typer

import terrazzo as tz

# Special methods that give a class syntax of its own. Those that every class or dataclass has are left out.
_PROTOCOLS = re.compile(
    r"__(call|enter|exit|[gs]etitem|iter|len|contains|bool|index|int|float|neg|invert|abs|dlpack"
    r"|r?(add|sub|mul|matmul|truediv|floordiv|mod|pow|and|or|xor|[lr]shift))__"
)
_MARKERS = {Parameter.VAR_POSITIONAL: "*", Parameter.VAR_KEYWORD: "**"}
_MAX_KEYS = 32  # A larger mapping is a table of hardware facts, not a list of choices.


def find(path):
    """The object at `module` or `module:name`."""
    module, _, name = path.partition(":")
    found = importlib.import_module(module)
    return getattr(found, name) if name else found


def _is_ours(kind):
    return kind.__module__.partition(".")[0] == "terrazzo"


def _default_text(value):
    if isinstance(value, set | frozenset):
        return repr(sorted(value))
    if callable(value) and hasattr(value, "__name__"):
        return value.__name__
    return "<object>" if " at 0x" in repr(value) else repr(value)


def parameters(function):
    """As in a `def`, such as `["x", "/", "eps=1e-06", "*", "out=None"]`. None if Python cannot tell."""
    try:
        listed = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    words = []
    for each in listed:
        if each.kind is Parameter.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        default = "" if each.default is Parameter.empty else f"={_default_text(each.default)}"
        words.append(f"{_MARKERS.get(each.kind, '')}{each.name}{default}")
    if count := sum(each.kind is Parameter.POSITIONAL_ONLY for each in listed):
        words.insert(count, "/")
    return words


def _instance_attributes(kind):
    """Those that the class declares, or that its methods assign to `self`."""
    names = set(inspect.get_annotations(kind))
    with suppress(OSError):  # a generated class has no source
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(kind)))):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                names |= {node.attr} if ast.unparse(node.value) == "self" else set()
    return names


def _describe_class(kind):
    names = set()
    for base in filter(_is_ours, kind.__mro__):
        names |= vars(base).keys() | _instance_attributes(base)
    members = {}
    for name in sorted(each for each in names if not each.startswith("_") or _PROTOCOLS.fullmatch(each)):
        member = getattr(kind, name, None)
        is_method = inspect.isfunction(inspect.unwrap(member)) or inspect.ismethod(member)
        members[name] = parameters(member) if is_method else None
    bases = [each for each in kind.__mro__[1:] if not _is_ours(each) or issubclass(each, Exception)]
    description = {
        "members": members,
        "bases": [each.__name__ for each in bases if each.__module__ not in ("typing", "abc")],
    }
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):  # callers unpack it
        description["fields"] = list(kind._fields)
    if not issubclass(kind, Enum):  # whose signature varies with Python's version
        description["parameters"] = parameters(kind)
    return description


def describe(value):
    if inspect.ismodule(value):
        return {"names": sorted(getattr(value, "__all__", ()))}
    if inspect.isclass(value):
        return _describe_class(value) if _is_ours(value) else {}
    if isinstance(value, tz.DType):
        return {"names": [value.name]}
    if isinstance(value, Mapping):
        return {"names": sorted(map(str, value))} if len(value) <= _MAX_KEYS else {}
    if callable(value) and not dataclasses.is_dataclass(value) and type(value).__module__ != "typing":
        return {"parameters": parameters(value)}
    return {}


def _parse(words):
    """The parameters that can be passed by position, those that can by keyword, and `*` and `**`."""
    positional, keywords, variadic, is_positional = [], {}, set(), True
    for word in words:
        if word == "/":
            keywords.clear()
        elif word.startswith("**"):
            variadic.add("**")
        elif word.startswith("*"):
            is_positional = False
            variadic |= {"*"} if word != "*" else set()
        else:
            name, _, default = word.partition("=")
            keywords[name] = default
            positional += [(name, default)] if is_positional else []
    return positional, keywords, variadic


def signature_breaks(old, new):
    """Why some call that the `old` parameters took would fail, or mean something else, with the `new`."""
    if new is None:
        yield "is no longer a function"
        return
    old_positional, old_keywords, old_variadic = _parse(old)
    positional, keywords, variadic = _parse(new)
    yield from (f"no longer takes {each}arguments" for each in sorted(old_variadic - variadic))
    pairs = {name: (default, keywords[name]) for name, default in old_keywords.items() if name in keywords}
    yield from (f"no longer takes the keyword {name}" for name in old_keywords if name not in keywords)
    for place, (name, default) in enumerate(old_positional):
        if place >= len(positional) or (name in old_keywords and positional[place][0] != name):
            yield f"no longer takes {name} as argument {place}"
        else:
            pairs[name] = default, positional[place][1]
    for name, (before, now) in pairs.items():
        if before and before != now:
            yield f"changed the default of {name} from {before} to {now or 'none'}"
    added = dict(positional[len(old_positional) :])
    if added and "*" in old_variadic:
        yield f"takes {min(added)} out of *arguments"
    added |= {name: each for name, each in keywords.items() if name not in dict(positional)}
    yield from (f"now requires {name}" for name, each in added.items() if not each and name not in pairs)


def breaks(old, new):
    """The incompatible differences between two results of `describe`."""
    for key in ("names", "bases", "members"):
        yield from (
            f"lost {name} from its {key}" for name in old.get(key, ()) if name not in new.get(key, ())
        )
    if old.get("fields") not in (None, new.get("fields")):
        yield f"changed its fields from {old['fields']} to {new.get('fields')}"
    if old.get("parameters") is not None:
        yield from signature_breaks(old["parameters"], new.get("parameters"))
    for name, member in old.get("members", {}).items():
        if member is not None and name in new.get("members", ()):
            yield from (f"{name} {each}" for each in signature_breaks(member, new["members"][name]))


def _choices(hint):
    """From the type that typer was given, since its own record of them varies with its version."""
    if get_origin(hint) is Literal:
        return list(map(str, get_args(hint)))
    if inspect.isclass(hint) and issubclass(hint, Enum):
        return [str(each.value) for each in hint]
    return [choice for each in get_args(hint) for choice in _choices(each)]


def _describe_option(command, option):
    default = option.default
    return {
        "default": None if option.required or not default else str(default),
        "required": option.required,
        "values": 0 if getattr(option, "is_flag", False) else option.nargs,
        "repeats": option.multiple,
        "choices": _choices(get_type_hints(command.callback)[option.name]),
    }


def commands():
    """By command line: its flags by each of their spellings, and its arguments by their place."""
    from terrazzo.bench import emulator
    from terrazzo.cli import app

    root, benchmark = typer.main.get_command(app), typer.Typer(add_completion=False)
    benchmark.command()(emulator.main)
    found = {"terrazzo": root, "python -m terrazzo.bench.emulator": typer.main.get_command(benchmark)}
    found |= {f"terrazzo {name}": command for name, command in root.commands.items()}
    described = {}
    for name, command in found.items():
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        flags = [each for each in command.params if each.param_type_name == "option"]
        options = {f"argument {place}": each for place, each in enumerate(arguments)}
        options |= {spelling: each for each in flags for spelling in (*each.opts, *each.secondary_opts)}
        described[name] = {spelling: _describe_option(command, each) for spelling, each in options.items()}
    return described


def command_breaks(old, new):
    for name, before in old.items():
        if (now := new.get(name)) is None:
            yield f"lost {name}"
            continue
        for key in ("values", "repeats", *(() if before["required"] else ("required", "default"))):
            if before[key] != now[key]:
                yield f"changed {key} of {name} from {before[key]} to {now[key]}"
        if now["choices"] and not (before["choices"] and set(before["choices"]) <= set(now["choices"])):
            yield f"narrowed {name} to {now['choices']}"
    yield from (f"now requires {name}" for name, now in new.items() if now["required"] and name not in old)


def torch_operators():
    """The parameters of each of `torch.ops.terrazzo`, which exported programs name."""
    import torch

    importlib.import_module("terrazzo.integrations.torch")
    described = {}
    for schema in torch._C._jit_get_all_schemas():
        if schema.name.startswith("terrazzo::"):
            words = described[f"{schema.name}.{schema.overload_name or 'default'}"] = []
            for each in schema.arguments:
                words += ["*"] if each.kwarg_only and "*" not in words else []
                words.append(each.name + (f"={each.default_value!r}" if each.has_default_value() else ""))
    return described
