"""The Jinja dialect of chat templates, in a sandbox that bounds their time and their output."""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

MAX_SOURCE_CHARACTERS = 1 << 20
MAX_CHARACTERS = 32 << 20
MAX_SECONDS = 5.0
_MAX_BITS = 1 << 16

_deadline = ContextVar[float]("deadline")


def compile_template(source: str) -> Callable[[Mapping[str, Any]], str]:
    """Return a function that renders `source` with the given variables."""
    if len(source) > MAX_SOURCE_CHARACTERS:
        raise TemplateError(f"it has {len(source):,} characters; the limit is {MAX_SOURCE_CHARACTERS:,}")
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
    sandbox.filters |= {"tojson": _tojson, "_timed": _timed, "_bounded": _bounded}
    sandbox.globals |= {"raise_exception": _raise_exception, "strftime_now": _strftime_now}
    template = sandbox.from_string(_AddBounds().visit(sandbox.parse(source)).set_environment(sandbox))

    def render(variables: Mapping[str, Any]) -> str:
        _deadline.set(time.thread_time() + MAX_SECONDS)
        pieces, size = [], 0
        for piece in template.generate(variables):
            pieces.append(piece)
            _check_size(size := size + len(piece))
        return "".join(pieces)

    return render


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**"})

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _check_time()
        return _bounded(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            if left.bit_length() * (right if operator == "**" else 1) > _MAX_BITS:
                raise TemplateError(f"it computes a number of over {_MAX_BITS:,} bits")
        elif operator == "*":
            for items, count in ((left, right), (right, left)):
                if isinstance(items, str | list | tuple) and isinstance(count, int):
                    _check_size(len(items) * count)
        return _bounded(super().call_binop(context, operator, left, right))


class _AddBounds(NodeTransformer):
    """Checks loops and `~`, for which the sandbox has no hook."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = _filtered(node.iter, "_timed")
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        return _filtered(node, "_bounded")


def _filtered(node: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _check_time() -> None:
    if time.thread_time() > _deadline.get():
        raise TemplateError(f"it ran for over {MAX_SECONDS:g} s")


def _check_size(size: int) -> None:
    if size > MAX_CHARACTERS:
        raise TemplateError(f"it makes over {MAX_CHARACTERS:,} characters")


def _timed(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _check_time()
        yield item


def _bounded(value: Any) -> Any:
    if isinstance(value, str | list | tuple):
        _check_size(len(value))
    return value


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own filter, this keeps the order of keys and escapes no HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
