"""The speed goals of `linear`, judged on medians."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from terrazzo.bench.report import Goal, Measurement, case_name

BANDWIDTH_SHARE = 0.75
NOISE_ALLOWANCE = 1.05

TORCH_F32 = ("torch-f32", "torch-f32-packed")
TORCH_FLOAT = (*TORCH_F32, "torch-bf16", "torch-bf16-packed")
FP8_PEERS = ("openvino-fp8", "numkong-fp8", "torch-fp8")


@dataclass(frozen=True)
class Lead:
    """At each of these batch sizes, `ours` should be `factor` times as fast as the fastest rival."""

    name: str
    batches: Collection[int] | None  # None for all
    ours: str
    factor: float
    rivals: Collection[str]
    rivals_name: str


LEADS = (
    Lead("M = 1", [1], "terrazzo", 3, TORCH_F32, "torch f32"),
    Lead("M = 2 to 16", range(2, 17), "terrazzo", 1.5, TORCH_FLOAT, "torch f32 and bf16"),
    Lead("M = 512, exact", [512], "terrazzo", 0.95, TORCH_FLOAT, "torch f32 and bf16"),
    Lead("M = 512, fast", [512], "terrazzo-fast", 1.2, TORCH_F32, "torch f32"),
    Lead("Every M", None, "terrazzo", 1, FP8_PEERS, "FP8 peers"),
)


def bandwidth_goals(measurements: Sequence[Measurement], wanted: float) -> Iterator[Goal]:
    for one in (one for one in measurements if one.contender == "terrazzo" and one.m == 1):
        share = one.bandwidth_share
        goal = Goal("M = 1", case_name(one), f"{wanted:.0%} of read bandwidth", share, "", None)
        if one.out_of_cache:
            goal = replace(goal, measured=f"{share:.0%}", met=share >= wanted)
        else:
            goal = replace(goal, value=None, measured="the weights fit in cache")
        yield _failed_if_wrong(goal, [one])


def lead_goals(measurements: Sequence[Measurement], leads: Sequence[Lead]) -> Iterator[Goal]:
    for lead in leads:
        ours = [one for one in measurements if one.contender == lead.ours]
        if ours := [one for one in ours if lead.batches is None or one.m in lead.batches]:
            yield _failed_if_wrong(_judge_lead(lead, ours, measurements), ours)


def speed_goals(measurements: Sequence[Measurement]) -> Iterator[Goal]:
    """Judges one shape at one thread count. Goals for batch sizes that did not run are left out."""
    yield from bandwidth_goals(measurements, BANDWIDTH_SHARE)
    yield from lead_goals(measurements, LEADS)
    exact = {one.m: one for one in measurements if one.contender == "terrazzo" and one.m}
    if len(exact) > 1:
        in_order = [exact[m] for m in sorted(exact)]
        yield _failed_if_wrong(_judge_order(in_order), in_order)


def _judge_lead(lead: Lead, ours: Sequence[Measurement], measurements: Sequence[Measurement]) -> Goal:
    case, target = case_name(ours[0]), f"{lead.factor:g}x {lead.rivals_name}"
    rivals = [one for one in measurements if one.contender in lead.rivals and one.correct]
    pairs = [(own, rival) for own in ours for rival in rivals if rival.m == own.m]
    if {own.m for own, _ in pairs} != {own.m for own in ours}:
        return Goal(lead.name, case, target, None, "no such peer ran", None)
    own, rival = min(pairs, key=lambda pair: pair[1].median / pair[0].median)
    ratio = rival.median / own.median
    where = f" at M = {own.m}" if len(ours) > 1 else ""
    return Goal(
        lead.name, case, target, ratio, f"{ratio:.2f}x {rival.contender}{where}", ratio >= lead.factor
    )


def _judge_order(in_order: Sequence[Measurement]) -> Goal:
    pairs = itertools.combinations(in_order, 2)
    smaller, larger = max(pairs, key=lambda pair: pair[0].median / pair[1].median)
    ratio = smaller.median / larger.median
    return Goal(
        "No M slower than a larger M",
        case_name(smaller),
        f"at most {NOISE_ALLOWANCE}x, for noise",
        ratio,
        f"M = {smaller.m} takes {ratio:.2f}x M = {larger.m}",
        ratio <= NOISE_ALLOWANCE,
    )


def _failed_if_wrong(goal: Goal, ours: Sequence[Measurement]) -> Goal:
    if all(one.correct for one in ours):
        return goal
    return replace(goal, value=None, measured="wrong result", met=False)
