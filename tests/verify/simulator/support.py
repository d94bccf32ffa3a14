"""Runs a kernel that has a mistake, and its mended twin."""

import numpy as np
import pytest

import terrazzo as tz
from terrazzo.targets.registry import CHIPS

every_chip = pytest.mark.parametrize("chip", CHIPS)


def findings(target, launch, *arguments, **options):
    try:
        with tz.simulate(target, **options) as run:
            launch(*arguments)
    except tz.verify.SimulationError as error:
        assert list(error.findings) == run.findings
    else:
        assert not run.findings
    return run.findings


def only_finding(target, launch, *arguments, **options):
    (finding,) = findings(target, launch, *arguments, **options)
    return finding


def marks(finding):
    """The kind, and the comment that ends each site's line."""
    return (finding.kind, *(site.location.text.partition("# ")[2] for site in finding.sites))


def threads(finding):
    return [site.thread for site in finding.sites]


def aligned(values, past=0):
    """A copy that starts `past` bytes after a multiple of 256."""
    memory = np.empty(values.nbytes + 512, np.uint8)
    start = -memory.ctypes.data % 256 + past
    copy = memory[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy
