"""What a recipe's `[ops]` tables mean: the variants that they ask for, and the names that a bundle gets."""

import re
from collections.abc import Iterator, Mapping
from itertools import product
from math import prod
from typing import Any

from terrazzo.bundle.library.cases import OPERATORS as OPERATORS
from terrazzo.bundle.library.cases import Option
from terrazzo.bundle.library.cases import Options as Options
from terrazzo.diagnostics import choose

MAX_COMBINATIONS = 1000


def _checked(option: Option, value: Any, key: str) -> Any:
    choices = option.choices
    if isinstance(choices, range) and not (type(value) is int and value in choices):
        raise ValueError(f"{key} has {value!r:.80}; it should be from {choices[0]} to {choices[-1]}")
    if not isinstance(choices, re.Pattern):
        return choose(value, choices, key)
    if not (isinstance(value, str) and choices.fullmatch(value)):
        raise ValueError(f"{key} has {value!r:.80}; it should be of the form {option.default}")
    return value


def kernel_name(program: str) -> str:
    return program.removesuffix("_program")


def exports(operator: str) -> dict[str, str]:
    """The names that an operator adds to a bundle, each with its module."""
    names = {"QuantizedTensor": "terrazzo.ops"}
    if operator != "dequantize":  # a method
        names[operator] = "terrazzo.bundle.library.functions" if operator == "linear" else "terrazzo.ops"
    names |= {"PackedRows": "terrazzo.ops"} if operator.endswith("mla") else {}
    return names | dict.fromkeys(OPERATORS[operator].layers, "terrazzo.bundle.library.layers")


def variants_of(operator: str, table: Mapping[str, Any]) -> Iterator[Options]:
    """Every combination of the options in a table of build.toml. An empty one gives the default variants."""
    options, key = OPERATORS[operator].options, f"ops.{operator}"
    lists = {}
    for name, given in table.items():
        option, listed = options[choose(name, options, key)], given if isinstance(given, list) else [given]
        if not listed:
            raise ValueError(f"{key}.{name} is empty; it should have a value, such as {option.default!r}")
        lists[name] = [_checked(option, each, f"{key}.{name}") for each in listed]
    if (count := prod(map(len, lists.values()))) > MAX_COMBINATIONS:
        raise ValueError(f"{key} has {count:,} combinations; it should have at most {MAX_COMBINATIONS:,}")
    chosen = [dict(zip(lists, each, strict=True)) for each in product(*lists.values())]
    for departures in chosen if table else OPERATORS[operator].variants:
        yield {name: option.default for name, option in options.items()} | departures


def case_name(operator: str, options: Options) -> str:
    """The name of one run of a case, which lists the options that are not at their defaults."""
    known = OPERATORS[operator].options
    departures = [f"{name}={value}" for name, value in options.items() if value != known[name].default]
    return f"{operator}[{','.join(departures)}]" if departures else operator
