"""The shapes at which each operator is timed, after DeepSeek-V3.2's, Llama 3's and Qwen3's layers."""

from collections.abc import Callable
from inspect import signature
from typing import NamedTuple

from terrazzo.bench.hardware import attention, gemms, recurrent, rows
from terrazzo.bench.hardware.problem import Problem

Shape = tuple[int, ...]
Maker = Callable[..., Problem]

_W8A8 = ((4, 128, 512), *((m, n, k) for m in (4096, 128, 16) for n, k in ((7168, 2048), (4096, 7168))))
# For each maker of problems: a shape small enough for the simulator, then the shapes to time.
_SHAPES: dict[Maker, tuple[Shape, ...]] = {
    gemms.linear_w8a8_fast: _W8A8,
    gemms.linear_w8a8: _W8A8,
    gemms.linear_w8a16: ((3, 256, 256), (1, 7168, 7168), (4096, 4096, 7168)),
    gemms.linear_16: ((3, 128, 256), (16, 7168, 7168), (4096, 4096, 7168)),
    attention.attention: ((2, 64, 64, 2, 1), (1, 4096, 4096, 32, 8), (32, 1, 2048, 32, 8)),
    gemms.moe: ((3, 4, 2, 128, 128), (64, 64, 8, 2048, 768), (2048, 64, 8, 2048, 768)),
    attention.paged_mla: ((2, 128, 16), (64, 2048, 128)),
    attention.sparse_mla: ((2, 96, 64, 16), (256, 16384, 2048, 128)),
    rows.rms_norm: ((3, 384), (4096, 7168)),
    rows.silu_mul: ((3, 384), (4096, 7168)),
    rows.quantize: ((3, 384), (4096, 7168)),
    rows.rope: ((3, 2), (4096, 32)),
    gemms.batched_linear: ((2, 3, 128, 128), (128, 64, 512, 128)),
    gemms.grouped_linear: ((2, 12, 128, 128), (8, 4096, 4096, 2048)),
    attention.indexer_logits: ((2, 128, 16), (512, 8192, 64)),
    attention.paged_indexer_logits: ((2, 128, 16), (64, 8192, 64)),
    attention.top_k_indices: ((2, 300, 16), (512, 8192, 2048)),
    gemms.moe_route: ((3, 16, 2), (4096, 256, 8)),
    gemms.moe_sort: ((9, 4, 2), (4096, 256, 8)),
    rows.sample: ((2, 300), (64, 131072)),
    rows.penalize: ((2, 300, 8), (64, 131072, 1024)),
    rows.gather_scale: ((3, 384, 2), (2048, 7168, 4)),
    rows.scatter_add: ((3, 384, 2), (2048, 7168, 4)),
    recurrent.short_conv: ((2, 3, 128), (64, 1, 8192), (1, 512, 8192)),
    recurrent.gated_delta_rule: ((2, 2, 2, 16), (64, 1, 32, 128), (1, 256, 32, 128)),
    attention.varlen_attention: ((2, 20, 64, 2, 1), (32, 1, 2048, 32, 8), (32, 512, 2048, 32, 8)),
    attention.store_kv: ((3, 2), (4096, 8)),
    attention.append_kv: ((2, 3, 2), (8, 512, 8)),
}


class Case(NamedTuple):
    make: Maker
    shape: Shape

    @property
    def name(self) -> str:
        """The operator and its sizes, such as "rms_norm rows=4096 columns=7168"."""
        sizes = zip(list(signature(self.make).parameters)[1:], self.shape, strict=True)
        return " ".join([self.make.__name__, *(f"{name}={size}" for name, size in sizes)])


def cases(*, small: bool) -> dict[str, Case]:
    """Return the cases by name, the most important first."""
    chosen = slice(1) if small else slice(1, None)
    listed = (Case(make, shape) for make, shapes in _SHAPES.items() for shape in shapes[chosen])
    return {case.name: case for case in listed}
