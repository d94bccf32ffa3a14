"""Runs a module's collective so that a `tz.Graph` records it, and `torch.compile` leaves it alone.

The engine has no use for this module, whose decorator takes seconds to import the compiler.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from terrazzo.host.scopes import is_diverted
from terrazzo.host.tensors import owners_of, region_of, torch_library
from terrazzo.integrations.distributed.ranks import in_inference_mode, submit_collective


def run_collective(out: Tensor, compute: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor:
    """Copy `compute(*inputs)` to `out`. A graph that is recording will call it again at each replay."""
    _run_collective(out, compute, inputs)
    return out


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run_collective(out: Tensor, compute: Callable[..., Tensor], inputs: Sequence[Tensor]) -> None:
    def collective() -> None:
        out.copy_(compute(*inputs))

    if out.is_cpu and is_diverted():
        tensors, read = [out, *inputs], torch_library().read
        regions = [region_of("tensor", *read(each, "tensor"), each is out) for each in tensors]
        submit_collective(collective, regions, owners_of(tensors))
    else:
        in_inference_mode(collective)
