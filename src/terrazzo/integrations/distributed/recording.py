"""Collectives as steps of a `tz.Graph` or of a stream, between the operators' own."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from terrazzo.host.scopes import is_diverted
from terrazzo.host.tensors import owners_of, region_of, torch_library
from terrazzo.runtime.streams.cpu import python_work
from terrazzo.runtime.streams.dispatch import submit


def fill(out: Tensor, compute: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor:
    """Copies `compute(*inputs)` to `out`. A graph that is recording will call it again at each replay."""
    _fill(out, compute, inputs)
    return out


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _fill(out: Tensor, compute: Callable[..., Tensor], inputs: Sequence[Tensor]) -> None:
    def collective() -> None:
        with torch.inference_mode():  # which may write tensors of either mode
            out.copy_(compute(*inputs))

    if out.is_cpu and is_diverted():
        tensors, read = [out, *inputs], torch_library().read
        regions = [region_of("tensor", *read(each, "tensor"), each is out) for each in tensors]
        submit(python_work("a collective", collective, regions.copy, owners_of(tensors)))
    else:
        collective()
