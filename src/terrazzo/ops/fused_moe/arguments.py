"""The checks that the three operators share."""

from numbers import Integral
from typing import Any

from terrazzo.formats.dtypes import bool_
from terrazzo.ops.inputs import INDICES, Input

MAX_EXPERTS, MAX_SLOTS = 4096, 127


def whole_number(value: Any, name: str, low: int, high: int) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise TypeError(f"{name} is {value!r:.80}; it should be an integer")
    if not low <= int(value) <= high:
        raise ValueError(f"{name} is {value}; it should be from {low} to {high}")
    return int(value)


def one_of(value: Any, name: str, table: dict[str, Any]) -> Any:
    if not isinstance(value, str) or value not in table:
        raise ValueError(f"{name} is {value!r:.80}; it should be one of {', '.join(table)}")
    return table[value]


def read_choices(topk_weights: Any, topk_ids: Any, tokens: int | str = "T") -> tuple[Input, Input]:
    ids = Input(topk_ids, "topk_ids", INDICES).with_shape(tokens, "k")
    whole_number(ids.shape[1], "the number of slots in topk_ids", 0, MAX_SLOTS)
    return Input(topk_weights, "topk_weights").with_shape(*ids.shape).without_gradient(), ids


def read_mask(expert_mask: Any, experts: int | str = "experts") -> Any:
    if expert_mask is None:
        return None
    mask = Input(expert_mask, "expert_mask", (bool_, *INDICES)).with_shape(experts)
    whole_number(mask.shape[0], "the length of expert_mask", 1, MAX_EXPERTS)
    return mask.tensor


def read_live_tokens(count: Any) -> Any:
    return None if count is None else Input(count, "live_tokens", INDICES).only_element()
