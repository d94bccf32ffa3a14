"""Views at addresses that a job names, so that one kernel serves any rank, dtype and number of operands.

Such a program takes `memory`, bytes from address 0 on, and `job`, the int64 words that the glue wrote.
"""

from typing import Any

import terrazzo as tz
from terrazzo.lang.ops.views import retype_pointer

# The dtypes that the device holds, by TensorFlow's numbers.
DTYPES = {1: tz.float32, 14: tz.bfloat16, 19: tz.float16, 9: tz.int64, 3: tz.int32, 4: tz.uint8, 10: tz.bool_}


@tz.function
def lanes_of(dtype: tz.DType) -> int:
    return tz.target().vector_bytes // dtype.itemsize


@tz.function
def view_at(memory: tz.Tensor, address: tz.Index, dtype: tz.DType, count: tz.Index) -> tz.Tensor:
    return tz.Tensor(retype_pointer(memory.unchecked()[address:].pointer, dtype), tz.Layout(count, 1))


@tz.function
def offset_of(index: tz.Index, axes: tz.Tensor, count: tz.Index, words: int, column: int) -> Any:
    """Map an index over `count` axes, the innermost first. Each is `words` long: its size, then strides."""
    offset = 0
    for axis in range(count - 1):
        index, within = divmod(index, axes[axis * words])
        offset += within * axes[axis * words + column]
    return offset + (index * axes[(count - 1) * words + column] if count > 0 else 0)
