"""Stand-ins that need nothing else of the bundle, so that any slice can import them."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

int32 = torch.int32


class Absent:
    """A type that no value in a bundle has."""


def zeros(size: int, dtype: Any) -> Any:
    return torch.zeros(size, dtype=dtype, device="cpu")


def call_in_context(repeat: Any, addresses: Any, tensors: Any = None) -> None:
    repeat(addresses, tensors)


def like(original: Any, result: Any) -> Any:
    return result


def nothing(*args: Any, **kwargs: Any) -> None:
    """For hooks into what a bundle lacks, such as graphs and tuning."""


def no_scope(*args: Any, **kwargs: Any) -> AbstractContextManager[None]:
    return nullcontext()


def refuse_gradients(*arguments: Any) -> None:
    raise ValueError("an argument requires a gradient, which a bundle does not have; use torch.no_grad()")


def refuse_streams(*arguments: Any) -> None:
    raise RuntimeError("a bundle has none of Terrazzo's streams; copy with PyTorch")


class no_pool:
    value = 0
