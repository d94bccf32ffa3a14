"""Stand-ins that need nothing else of the bundle, so that any slice can import them."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

int32 = torch.int32


class Absent:
    """A type that no value in a bundle has."""


class Traced:
    """A `@tz.function`, whose code is in the binaries. It can still be passed as a constant."""

    def __init__(self, module: str, name: str) -> None:
        self.module, self.__name__ = module, name

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError(f"{self.__name__} is a @tz.function; call it from a kernel or a program")


def zeros(size: int, dtype: Any) -> Any:
    return torch.zeros(size, dtype=dtype, device="cpu")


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
