"""The atoms of 64-bit Arm."""

from terrazzo.formats.dtypes import bfloat16, float32
from terrazzo.targets.cpu.dot_atoms import bfloat16_dot_text, lane_dot

# It rounds to odd and treats subnormals as zero; its body rounds to nearest and keeps them.
_BFDOT_TEXT = bfloat16_dot_text("aarch64.neon.bfdot.v4f32.v8bf16", 4)
BFDOT = lane_dot("bfdot", bfloat16, float32, 4, 2, (4, 4), _BFDOT_TEXT, ("bf16",))
