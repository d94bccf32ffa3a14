"""TensorFlow's stateless uniform numbers, bit for bit, so that dropout is the same on each device."""

import terrazzo as tz
from terrazzo.integrations.tensorflow.kernels.memory import lanes_of
from terrazzo.lang.ops.random import philox
from terrazzo.ops.rowwise.rows import my_share, workgroups_for


@tz.kernel
def _uniform(out: tz.Tensor, key: tz.Scalar, low: tz.Scalar, high: tz.Scalar, bits: tz.Scalar) -> None:
    lanes = lanes_of(tz.float32)
    steps, keys = tz.vector(list(range(lanes))), (key.to(tz.uint32), (key >> 32).to(tz.uint32))
    mask, unit = ((1 << bits) - 1).to(tz.int32), 1 / (1 << bits).to(tz.float32)
    first, last = my_share(tz.cdiv(out.shape[0], 4 * lanes))
    for group in range(first * lanes, last * lanes, lanes):
        # The counter has 128 bits, and each of its values gives four numbers.
        lows = (steps + low + group).to(tz.uint64)
        highs = tz.where(lows < low.to(tz.uint64), high + 1, high).to(tz.uint64)
        counter = [(half >> shift).to(tz.uint32) for half in (lows, highs) for shift in (0, 32)]
        words = philox(tuple(counter), keys)
        in_order = tz.vector([word[lane] for lane in range(lanes) for word in words])
        out[tz.lanes(4 * group, 4 * lanes)] = (in_order.bitcast(tz.int32) & mask).to(tz.float32) * unit


@tz.program
def uniform(out: tz.Tensor, key: int, low: int, high: int, bits: int) -> None:
    """Fill `out` with multiples of `2 ** -bits` below 1. `low` and `high` are the halves of the counter."""
    _uniform[workgroups_for(out.shape[0], 4 * out.shape[0])](out, key, low, high, bits)
