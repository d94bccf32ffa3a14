"""Runs a kernel that takes matrices over stacks of them, such as a layer's experts."""

from typing import Any

import terrazzo as tz


@tz.function
def launch_on_matrices(kernel: Any, workgroups: Any, stacks: Any, *others: Any) -> None:
    """One launch for each index into the leading axes, which the stacks share."""
    if stacks[0].ndim == 2:
        kernel[workgroups](*stacks, *others)
    else:
        for index in range(stacks[0].shape[0]):
            launch_on_matrices(kernel, workgroups, [each[index] for each in stacks], *others)


@tz.kernel
def _copy_row(source: tz.Tensor, destination: tz.Tensor) -> None:
    row, width = tz.program_id(0), 256
    for start in range(0, source.shape[1], width):
        destination[row, tz.span(start, width)] = source[row, tz.span(start, width)]


@tz.program
def copy_matrices(source: tz.Tensor, destination: tz.Tensor) -> None:
    """For memory that its library cannot copy for us."""
    launch_on_matrices(_copy_row, source.shape[-2], (source, destination))
