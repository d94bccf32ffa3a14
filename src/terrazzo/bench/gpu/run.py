"""Runs the GPU benchmark, and judges its goals."""

from collections.abc import Callable, Iterator
from importlib.metadata import version

from terrazzo.bench.gpu import ours, triton_peer
from terrazzo.bench.gpu.figures import FACTS, Figures, Report
from terrazzo.bench.packages import is_installed
from terrazzo.bench.report import Goal
from terrazzo.bundle.compiling.compilation import chip_named
from terrazzo.targets.gpu.binary import toolchain_key
from terrazzo.targets.gpu.chips import CHIPS
from terrazzo.version import terrazzo_version


def run(gpus: str, peers: str | None, progress: Callable[[str], None]) -> Report:
    """`gpus` is "all" or a comma-separated list; `peers` is "triton", "none", or None for the default."""
    names = CHIPS if gpus == "all" else dict.fromkeys(name.strip() for name in gpus.split(","))
    targets = [chip_named(name, "an item of --gpus") for name in names]
    if peers not in (None, "triton", "none"):
        raise ValueError(f"--peers is {peers!r}; with --gpus it should be triton or none")
    versions = {"terrazzo": terrazzo_version()} | {each.vendor: toolchain_key(each) for each in targets}
    has_triton = peers != "none" and is_installed("triton")
    skipped = [] if has_triton or peers == "none" else ["triton is not installed: pip install triton"]
    if has_triton:
        versions["triton"] = version("triton")
    figures: list[Figures] = []
    goals: list[Goal] = []
    for target in targets:
        progress(f"{target.name}: compiling and simulating")
        ours.warm_up(target)
        is_fnuz = FACTS[target.name].is_fnuz
        measured = [ours.measure(target, "terrazzo", is_fnuz=is_fnuz)]
        if is_fnuz:
            measured.append(ours.measure(target, "terrazzo, e4m3fn", is_fnuz=False))
        peer = triton_peer.measure(target, ours.chosen_config(target).tokens) if has_triton else None
        figures += [*measured, *filter(None, [peer])]
        goals += judge(measured[0], peer)
    return Report(versions, figures, goals, skipped)


def judge(own: Figures, peer: Figures | None) -> Iterator[Goal]:
    """A goal is undecided without the peer that it names."""

    def at_most(name: str, whose: str, value: float, limit: float | None, unit: str = "") -> Goal:
        against = "" if limit is None else f" against {limit:.2f}{unit}"
        met = None if limit is None else value <= limit
        return Goal(name, own.target, f"at most {whose}", value, f"{value:.2f}{unit}{against}", met)

    lost, ratio = own.bank_conflict_cycles, own.per_matrix_instruction
    yield Goal("Spills", own.target, "none", own.spills, f"{own.spills} registers", not own.spills)
    yield Goal("Bank conflicts in the loop", own.target, "none", lost, f"{lost} cycles", lost == 0)
    name = "Instructions a matrix instruction"
    yield at_most(name, "Triton's", ratio, peer.per_matrix_instruction if peer else None)
    if flydsl := FACTS[own.target].flydsl:
        yield at_most(name, "FlyDSL's", ratio, flydsl)
    yield at_most("Compile time", "Triton's", own.kernel_seconds, peer.kernel_seconds if peer else None, " s")
