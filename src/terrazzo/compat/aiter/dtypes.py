"""AITER's names for dtypes. `fp8` is e4m3fn, as on every chip but gfx942."""

import torch

from terrazzo.compat.operands import E8M0, FP4_PAIRS

fp4x2, fp8, fp8_e8m0 = FP4_PAIRS, torch.float8_e4m3fn, E8M0
i4x2 = getattr(torch, "int4", torch.uint8)
fp16, bf16, fp32 = torch.float16, torch.bfloat16, torch.float32
i8, i16, i32, i64 = torch.int8, torch.int16, torch.int32, torch.int64
u8, u32, u64 = torch.uint8, torch.uint32, torch.uint64

d_dtypes = {
    name: each for name, each in globals().items() if name.islower() and isinstance(each, torch.dtype)
}
