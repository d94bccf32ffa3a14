"""The operators that a bundle can hold, their options, and the variants that are built by default."""

import re
from collections.abc import Collection, Iterator, Mapping
from itertools import product
from math import prod
from typing import Any, NamedTuple

from terrazzo.bundle.choices import choose
from terrazzo.formats import SCHEMES
from terrazzo.ops.fused_moe.activations import ACTIVATIONS
from terrazzo.ops.fused_moe.routing import SCORES

MAX_COMBINATIONS = 1000

Options = dict[str, Any]


class Option(NamedTuple):
    default: Any
    choices: Collection[Any] | re.Pattern[str]

    def checked(self, value: Any, key: str) -> Any:
        if isinstance(self.choices, range) and not (type(value) is int and value in self.choices):
            raise ValueError(
                f"{key} has {value!r:.80}; it should be from {self.choices[0]} to {self.choices[-1]}"
            )
        if not isinstance(self.choices, re.Pattern):
            return choose(value, self.choices, key)
        if not (isinstance(value, str) and self.choices.fullmatch(value)):
            raise ValueError(f"{key} has {value!r:.80}; it should be of the form {self.default}")
        return value


class Operator(NamedTuple):
    options: dict[str, Option]
    # The default variants, each as its departures from the options' defaults.
    variants: tuple[Options, ...] = ({},)
    layers: tuple[str, ...] = ()


_FLOATS = ("f32", "bf16", "f16")
_FLOAT, _F32 = Option("bf16", _FLOATS), Option("f32", _FLOATS)
_OPTIONAL, _FLAG = Option("none", ("none", *_FLOATS)), Option(False, (False, True))
_IDS, _SCHEME = Option("i32", ("i32", "i64")), Option("none", ("none", *SCHEMES))
_WEIGHTS = {"weight": Option("fp8-block128", (*SCHEMES, *_FLOATS)), "packed": _FLAG}
_GEMM = {"x": Option("bf16", (*_FLOATS, *SCHEMES)), **_WEIGHTS, "bias": _OPTIONAL}
_ROWS = Option("bf16", (*_FLOATS, "e4m3", "e4m3fnuz"))
_MLA = {
    "q": _ROWS,
    "kv": _ROWS,
    "width": Option(576, (512, 576)),
    "heads": Option(16, (16, 32, 128)),
    "ids": _IDS,
}
_INDEXER = {
    "q": Option("e4m3", ("e4m3", "e4m3fnuz", "bf16")),
    "width": Option(128, (32, 64, 128)),
    "ids": _IDS,
}
_BLOCKS = {"scheme": Option("fp8-block128", tuple(SCHEMES)), "axes": Option(2, (2, 3))}

OPERATORS = {
    "linear": Operator(
        _GEMM
        | {
            "out_dtype": Option("default", ("default", *_FLOATS)),
            "precision": Option("exact", ("exact", "fast")),
        },
        ({}, {"x": "f32"}, {"packed": True}),
        ("FP8Linear",),
    ),
    "batched_linear": Operator(_GEMM),
    "grouped_linear": Operator(_GEMM | {"ids": _IDS}),
    "moe": Operator(
        {
            "x": _FLOAT,
            **_WEIGHTS,
            "activation": Option("silu", tuple(ACTIVATIONS)),
            "scores": _F32,
            "ids": _IDS,
        },
        layers=("FP8Experts",),
    ),
    "moe_route": Operator(
        {
            "logits": _F32,
            "score": Option("softmax", tuple(SCORES)),
            "bias": _OPTIONAL,
            "shape": Option("128x1x8", re.compile(r"[1-9]\d{0,3}x[1-9]\d?x[1-9]\d{0,2}")),
        }
    ),
    "moe_sort": Operator({"scores": _F32, "ids": _IDS}),
    "sparse_mla": Operator(_MLA),
    "paged_mla": Operator(_MLA),
    "attention": Operator(
        {
            "q": _FLOAT,
            "width": Option(128, range(1, 257)),
            "group": Option(4, range(1, 129)),
            "page_size": Option(0, range(1025)),
            "ids": _IDS,
        }
    ),
    "append_kv": Operator({"x": _FLOAT, "paged": _FLAG, "ids": _IDS}),
    "indexer_logits": Operator(_INDEXER),
    "paged_indexer_logits": Operator(_INDEXER),
    "top_k_indices": Operator({"logits": _F32, "ids": _IDS}),
    "quantize": Operator({"x": _FLOAT, **_BLOCKS}),
    "dequantize": Operator(_BLOCKS),
    "rms_norm": Operator({"x": _FLOAT, "residual": _FLAG, "scheme": _SCHEME}, layers=("RMSNorm",)),
    "silu_mul": Operator({"x": _FLOAT, "scheme": _SCHEME}, layers=("SiluAndMul",)),
    "rope": Operator({"x": _FLOAT, "tables": _F32, "interleaved": _FLAG, "ids": Option("i64", _IDS.choices)}),
    "gather_scale": Operator({"x": _FLOAT, "scores": _F32, "scheme": _SCHEME, "ids": _IDS}),
    "scatter_add": Operator({"x": _FLOAT, "ids": _IDS}),
}

# The programs' names in a bundle, where dropping `_program` does not give them.
_KERNEL_NAMES = {
    "_for_each_band": "pack",
    "_unpack_bands": "unpack",
    "append_program": "append_kv",
    "convert_blocks": "dequantize",
    "logits_program": "indexer_logits",
    "paged_logits_program": "paged_indexer_logits",
    "route_program": "moe_route",
    "sort_program": "moe_sort",
    "stacked_program": "stacked_linear",
    "top_k_program": "top_k_indices",
}


def kernel_name(program: str) -> str:
    return _KERNEL_NAMES.get(program, program.removesuffix("_program"))


def exports(operator: str) -> dict[str, str]:
    """The module of each name that it adds to a bundle."""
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
        lists[name] = [option.checked(each, f"{key}.{name}") for each in listed]
    if (count := prod(map(len, lists.values()))) > MAX_COMBINATIONS:
        raise ValueError(f"{key} has {count:,} combinations; it should have at most {MAX_COMBINATIONS:,}")
    chosen = [dict(zip(lists, each, strict=True)) for each in product(*lists.values())]
    for departures in chosen if table else OPERATORS[operator].variants:
        yield {name: option.default for name, option in options.items()} | departures


def case_name(operator: str, options: Options) -> str:
    """With the options that are not at their defaults."""
    known = OPERATORS[operator].options
    departures = [f"{name}={value}" for name, value in options.items() if value != known[name].default]
    return f"{operator}[{','.join(departures)}]" if departures else operator
