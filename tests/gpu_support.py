"""Ways to run a GPU kernel with no GPU."""

import functools
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import tiers

import terrazzo as tz
from terrazzo.targets.registry import CHIPS

AMD_CHIPS = tuple(name for name, chip in CHIPS.items() if chip.backend.name == "rocm")
# Each chip's IR in the simulator, and its binary or PTX in the emulator.
WAYS = (*(f"simulated {chip}" for chip in CHIPS), *(f"emulated {chip}" for chip in CHIPS))
# The slow chips come last, so that cases which are dealt out in turn all reach a quick one.
BEST_WAYS = tuple(
    sorted(
        (f"emulated {chip}" for chip in (*AMD_CHIPS, "sm_90")),
        key=lambda way: bool(tiers.SLOW_CHIPS.search(f"[{way}]")),
    )
)
TMA_WAYS = tuple(way for way in WAYS if CHIPS[way.split()[1]].has_tma)


@functools.cache
def _assert_clean(code):
    report = tz.verify.check_code_object(code)
    assert report.clean, str(report)


@contextmanager
def watched(device, inspect):
    run = device.run

    def inspect_and_run(launch):
        inspect(launch.kernel.binary)
        run(launch)

    device.run = inspect_and_run
    yield device


@contextmanager
def emulated(chip):
    """Every AMD binary that is launched also has to check clean."""
    if chip == "xpu":  # which Intel's runtime for CPUs runs, in place of an emulator of ours
        from targets.intel.opencl import on_opencl

        with on_opencl() as device:
            yield device
        return
    is_amd = chip in AMD_CHIPS
    pytest.importorskip("amd_assembly" if is_amd else "llvmlite")
    with tz.emulate(chip) as device, watched(device, lambda binary: is_amd and _assert_clean(binary.code)):
        yield device


def running(way):
    """None is the CPU itself."""
    if way is None:
        return nullcontext()
    how, chip = way.split()
    return emulated(chip) if how == "emulated" else tz.simulate(chip)


def with_workers(device, count):
    """Shrink a simulated or emulated GPU, so that a persistent workgroup takes several tiles."""
    return mock.patch.object(type(device), "workers", lambda self: count)


def run_bundle_case(name, options, chip):
    """Call an operator of the JIT as a bundle's build would, and check it against its reference."""
    from terrazzo.bundle.library.cases import OPERATORS
    from terrazzo.bundle.library.shipped import linear

    operators = {each: getattr(tz.ops, each, None) for each in OPERATORS}
    operators |= {"linear": linear, "quantize": tz.quantize}
    bundle = SimpleNamespace(**operators, QuantizedTensor=tz.QuantizedTensor, target=lambda: chip)
    case = OPERATORS[name]
    case.run(bundle, **{key: each.default for key, each in case.options.items()} | options)
