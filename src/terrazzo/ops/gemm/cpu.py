"""The GEMM on CPUs. Few tokens are bound by memory and many by arithmetic, so there are two schedules."""

import terrazzo as tz
from terrazzo.ops.gemm import cpu_panels, cpu_streams
from terrazzo.ops.gemm.operands import Matrix, Output


@tz.function
def multiply(tokens: Matrix, weights: Matrix, output: Output, fast: bool) -> None:
    plan = cpu_panels.plan_for(tokens, weights, fast)
    # A matrix unit finishes a whole tile of tokens sooner than vectors finish three.
    streamed = 2 if plan.atom.shape[0] > 1 else cpu_streams.max_tokens()
    if tokens.rows <= streamed:
        cpu_streams.multiply(tokens, weights, output, streamed)
    else:
        cpu_panels.multiply(tokens, weights, output, plan)
