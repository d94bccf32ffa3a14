"""The benchmark of `linear`: bf16 activations times block-scaled FP8 weights."""

from terrazzo.bench.linear.goals import speed_goals
from terrazzo.bench.linear.ours import OURS
from terrazzo.bench.linear.peers import PEERS
from terrazzo.bench.linear.probes import probe_goals
from terrazzo.bench.linear.problem import problems
from terrazzo.bench.suite import Suite

LINEAR = Suite(
    name="linear",
    dimensions=("N", "K"),
    shapes=[(7168, 2048), (4096, 7168)],
    problems=problems,
    contenders=[*OURS, *PEERS],
    goals=speed_goals,
    probes=probe_goals,
)
