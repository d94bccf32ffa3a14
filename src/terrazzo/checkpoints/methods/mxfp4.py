"""The format of gpt-oss: experts in MXFP4, and all else in floats."""

from collections.abc import Sequence
from typing import Any

from terrazzo.checkpoints.encodings import Encoding
from terrazzo.checkpoints.methods.base import EXPONENTS, Method, Tensors, find_scale
from terrazzo.checkpoints.tensors import StoredTensor


class Mxfp4(Method):
    def encoding_of(self, codes: StoredTensor, tensors: Tensors) -> Encoding | None:
        if not codes.name.endswith("_blocks"):
            return None
        _, dtype = find_scale(codes, codes.name.removesuffix("_blocks"), ("_scales",), EXPONENTS, tensors)
        return experts_encoding(dtype)


def experts_encoding(scale_dtype: str = "U8") -> Encoding:
    return Encoding("mxfp4", (1, 32), "U8", scale_dtype, "_scales", "_blocks")


def settings_for(encoding: Encoding, float_modules: Sequence[str]) -> dict[str, Any]:
    return {"quant_method": "mxfp4", "modules_to_not_convert": list(float_modules)}
