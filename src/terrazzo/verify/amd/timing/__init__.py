"""Estimates the time of AMD kernels without the GPU. docs/guides/estimate-time.md describes it.

`tracing` follows sample workgroups through the emulator's steps, and `model` times the trace.
Both are imported on first use, since they need the gpu extra.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from terrazzo.diagnostics import warn_once
from terrazzo.verify.amd.isa.chips import CHIPS

if TYPE_CHECKING:
    from terrazzo.verify.amd.timing.programs import Estimator
    from terrazzo.verify.amd.timing.report import Estimate


def estimate(
    path: str | os.PathLike[str] | bytes,
    kernel_name: str | None,
    grid: int | Sequence[int],
    block: int | Sequence[int],
    args: Sequence[Any] | bytes,
    dynamic_lds: int = 0,
    buffers: Sequence[Any] | Mapping[str, Any] = (),
    *,
    cluster: int | Sequence[int] | None = None,
    chip: str | None = None,
    compute_units: int | None = None,
    warm: bool = False,
) -> Estimate:
    """Estimates the time of a launch that is given as to `run_code_object`.

    No tensor is written, and only what steers a branch or an address is read, so the others may be
    `np.empty`. `compute_units` picks a GPU other than the chip's usual one. Inputs start in DRAM, or
    with `warm` in the Infinity Cache.
    """
    from terrazzo.verify.amd.timing import model, tracing

    launch = path, kernel_name, grid, block, args, dynamic_lds, buffers, cluster, chip, compute_units
    profile = tracing.profile_code_object(*launch)
    if profile.strays:
        warn_once(
            "%s reaches memory outside the tensors given, which reads as zeros, so its estimate may be far "
            "off: check its arguments, and list in buffers= each tensor that their addresses lead to",
            profile.listing.kernel_name,
        )
    return model.estimate_profile(profile, warm)


def estimating(target: str, *, compute_units: int | None = None) -> AbstractContextManager[Estimator]:
    """Inside `with tz.verify.estimating("gfx950") as gpu:`, launches are estimated instead of run.

    `gpu.estimates` has one for each, and `gpu.microseconds` is their sum. Results are not computed.
    """
    if not isinstance(target, str) or target not in CHIPS:
        raise ValueError(f"target is {target!r:.80}; times are estimated for {', '.join(CHIPS)}")
    from terrazzo.runtime.devices import use_device
    from terrazzo.verify.amd.timing.programs import Estimator

    return use_device(Estimator(target, compute_units))
