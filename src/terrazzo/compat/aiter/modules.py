"""AITER's tree of modules, as a table of where each adapter is imported from."""

import inspect
import sys
from collections.abc import Callable, Mapping
from functools import cache
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

_BMM = "batched_gemm_a8w8_a_per_token_group_prequant_w_per_batched_tensor_quant"
_FP8_FUSIONS = (
    "fused_flatten_fp8_group_quant fused_rms_fp8_group_quant fused_rms_fp8_per_tensor_static_quant "
    "fused_rms_gated_fp8_group_quant"
)
_MX_QUANTIZERS = "dynamic_mxfp4_quant=triton_dynamic_mxfp4_quant dynamic_mxfp8_quant"

# The names in each module below `aiter`. "theirs=ours" renames one, where AITER has two of a name.
_MODULES = {
    "fhmoe": "supports_dsv4_i384_fhmoe",
    "fused_moe": "ActivationType GateMode QuantType fused_moe fused_topk get_cu_num get_inter_dim "
    "get_padded_M moe_sorting quant_remap",
    "fused_moe_bf16_asm": "asm_moe_tkw1",
    "jit.utils.chip_info": "get_cu_num get_gfx get_gfx_runtime=get_gfx",
    "mla": "get_meta_param mla_decode_fwd mla_decode_fwd_v4_nm mla_prefill_fwd mla_v40_decode_fwd",
    "ops.activation": "gelu_tanh_and_mul silu_and_mul",
    "ops.attention": "get_mla_metadata_info_v1 get_mla_metadata_v1 get_ps_metadata_info_v1 "
    "get_ps_metadata_v1 mla_prefill_ps_asm_fwd mla_reduce_v1 pa_fwd_asm paged_attention_common "
    "paged_attention_ragged paged_attention_v1",
    "ops.batched_gemm_op_a8w8": "batched_gemm_a8w8_mxscale lookup_mxscale_bmm_config",
    "ops.cache": "concat_and_cache_mla fused_qk_rope_concat_and_cache_mla reshape_and_cache "
    "reshape_and_cache_flash",
    "ops.enum": "ActivationType QuantType",
    "ops.flydsl": "flydsl_fp8_mqa_logits",
    "ops.flydsl.moe_common": "GateMode",
    "ops.fused_qk_norm_rope_cache_quant": "_fused_qk_rmsnorm=fused_qk_rmsnorm_into",
    "ops.fused_qk_rmsnorm_group_quant": "fused_qk_rmsnorm fused_qk_rmsnorm_group_quant "
    "fused_qk_rmsnorm_per_token_quant",
    "ops.gemm_op_a4w4": "gemm_a4w4 get_GEMM_config",
    "ops.gemm_op_a8w8": "gemm_a8w8 gemm_a8w8_CK gemm_a8w8_blockscale gemm_a8w8_blockscale_bpreshuffle "
    "gemm_a8w8_bpreshuffle gemm_a8w8_ck get_mxscale_bpreshuffle_config",
    "ops.gradlib": "hipb_create_extension hipb_mm",
    "ops.inverse_rope_group_quant": "inverse_rope_group_quant",
    "ops.mha": "flash_attn_fp8_pertensor_func flash_attn_func flash_attn_varlen_fp8_pertensor_func "
    "flash_attn_varlen_func mha_batch_prefill_func mha_varlen_fwd",
    "ops.mhc": "get_gfx_runtime=get_gfx mhc_fused_post_pre mhc_post mhc_pre",
    "ops.mla_sparse_prefill": "mla_sparse_prefill mla_sparse_prefill_fp8_asm mla_sparse_prefill_v4 "
    "mla_sparse_prefill_v41",
    "ops.moe_op": "topk_softmax",
    "ops.norm": "layernorm2d_fwd",
    "ops.pa_sparse_prefill_opus": "pa_sparse_prefill_fp8_opus pa_sparse_prefill_fp8_opus_fwd "
    "pa_sparse_prefill_opus pa_sparse_prefill_opus_fwd",
    "ops.quant": "dynamic_per_group_scaled_quant dynamic_per_tensor_quant dynamic_per_token_scaled_quant "
    "get_hip_quant get_torch_quant get_triton_quant per_1x32_f4_quant per_1x32_f4_quant_hip "
    "per_1x32_f4_quant_triton per_1x32_mx_quant_hip per_group_quant_hip per_tensor_quant per_token_quant_hip "
    "pertoken_quant static_per_tensor_quant",
    "ops.rmsnorm": "add_rmsnorm_quant rms_norm rmsnorm2d_fwd rmsnorm2d_fwd_with_add "
    "rmsnorm2d_fwd_with_add_dynamicquant rmsnorm2d_fwd_with_dynamicquant rmsnorm_quant",
    "ops.rope": "rope_cached_2c_fwd_inplace rope_cached_positions_2c_fwd_inplace",
    "ops.shuffle": "moe_shuffle_scale moe_shuffle_weight shuffle_scale shuffle_scale_a16w4 shuffle_scale_f4 "
    "shuffle_weight shuffle_weight_a16w4",
    "ops.topk": "biased_grouped_topk grouped_topk top_k_per_row_decode top_k_per_row_prefill topk_gating",
    "ops.triton.activation": "act_mul_and_fp8_group_quant",
    "ops.triton.attention.fp8_mqa_logits": "fp8_mqa_logits",
    "ops.triton.attention.mha_v3": "flash_attn_with_kvcache",
    "ops.triton.attention.pa_decode_sparse": "pa_decode_sparse",
    "ops.triton.attention.pa_mqa_logits": "deepgemm_fp8_paged_mqa_logits",
    "ops.triton.attention.pa_prefill_sparse": "pa_prefill_sparse",
    "ops.triton.attention.unified_attention": "unified_attention",
    "ops.triton.attention.unified_attention_sparse_mla": "unified_attention_sparse_mla",
    "ops.triton.fusions.fused_clamp_act_mul": "fused_clamp_act_mul",
    "ops.triton.fusions.fused_kv_cache": "fused_qk_rope_reshape_and_cache",
    "ops.triton.fusions.fused_sigmoid_mul": "fused_sigmoid_mul",
    "ops.triton.gather_kv_b_proj": "gather_kv_b_proj",
    "ops.triton.gemm.basic.gemm_a16w16": "gemm_a16w16",
    "ops.triton.gemm.basic.gemm_a8w8": "gemm_a8w8=triton_gemm_a8w8",
    "ops.triton.gemm.basic.gemm_a8w8_blockscale": "gemm_a8w8_blockscale=triton_gemm_a8w8_blockscale "
    "gemm_a8w8_blockscale_preshuffle",
    "ops.triton.gemm.basic.gemm_a8wfp4": "gemm_a8wfp4",
    "ops.triton.gemm.basic.gemm_afp4wfp4": "gemm_afp4wfp4 gemm_afp4wfp4_preshuffle",
    "ops.triton.gemm.basic.gemm_afp4wfp4_pre_quant_atomic": "gemm_afp4wfp4_pre_quant",
    "ops.triton.gemm.basic.gemm_afp8wfp8": "gemm_afp8wfp8",
    "ops.triton.gemm.batched.batched_gemm_a16wfp4": "batched_gemm_a16wfp4",
    f"ops.triton.gemm.batched.{_BMM}": _BMM,
    "ops.triton.gemm.batched.batched_gemm_bf16": "batched_gemm_bf16=triton_batched_gemm_bf16",
    "ops.triton.gluon.pa_decode_gluon": "get_recommended_splits pa_decode_gluon",
    "ops.triton.moe.moe_op_gemm_a16w4": "moe_gemm_a16w4",
    "ops.triton.moe.moe_op_gemm_a4w4": "moe_gemm_a4w4 mxfp4_quant",
    "ops.triton.moe.moe_op_gemm_a8w4": "moe_gemm_a8w4",
    "ops.triton.moe.moe_op_gemm_a8w8": "moe_gemm_a8w8",
    "ops.triton.moe.moe_routing.routing": "RoutingData routing routing_from_hash",
    "ops.triton.moe.quant_moe": "downcast_to_static_fp8",
    "ops.triton.normalization.fused_add_rmsnorm_pad": "fused_add_rmsnorm_pad",
    "ops.triton.normalization.fused_rmsnorm_add_rmsnorm": "fused_rmsnorm_add_rmsnorm",
    "ops.triton.quant": f"{_MX_QUANTIZERS} {_FP8_FUSIONS}",
    "ops.triton.quant.fused_fp8_quant": _FP8_FUSIONS,
    "ops.triton.quant.quant": _MX_QUANTIZERS,
    "ops.triton.rope.rope": "rope_cached_thd_positions_2c_fwd "
    "rope_cached_thd_positions_offsets_2c_fwd_inplace",
    "ops.triton.utils._triton.kernel_repr": "make_kernel_repr",
    "ops.triton.utils.device_info": "get_num_sms=get_cu_num",
    "ops.triton.utils.gemm_config_utils": "get_gemm_config",
    "ops.triton.utils.shuffle": "moe_weight_decode_view shuffle_scale_moe",
    "tuned_gemm": "tgemm",
    "utility.fp4_utils": "dynamic_mxfp4_quant e8m0_shuffle",
}
# A module in one of these folders of `ops.triton` is also found directly in `ops.triton`, where it once was.
_FOLDERS = ("attention", "fusions", "gemm.basic", "gemm.batched", "moe", "normalization", "quant")


def _paths(path: str) -> list[str]:
    for folder in _FOLDERS:
        if path.startswith(prefix := f"ops.triton.{folder}."):
            return [path, f"ops.triton.{path.removeprefix(prefix)}"]
    return [path]


def build_modules(names: Mapping[str, Any]) -> dict[str, ModuleType]:
    """Make `aiter`, which has all these names, and its submodules. Where names clash, a submodule wins."""
    modules: dict[str, ModuleType] = {}

    def module_at(path: str) -> ModuleType:
        if path not in modules:
            module = modules[path] = ModuleType(path, "Terrazzo's stand-in for this module of AITER.")
            module.__spec__, module.__path__ = ModuleSpec(path, None, is_package=True), []
            parent, _, last = path.rpartition(".")
            if parent:
                setattr(module_at(parent), last, module)
        return modules[path]

    vars(module_at("aiter")).update(names)
    for path, listed in _MODULES.items():
        members = {each.partition("=")[0]: names[each.rpartition("=")[2]] for each in listed.split()}
        for each in _paths(path):
            vars(module_at(f"aiter.{each}")).update(members)
    modules["aiter.dtypes"] = modules["aiter.utility.dtypes"] = names["dtypes"]
    vars(modules["aiter.utility"])["dtypes"] = names["dtypes"]
    vars(module_at("aiter.ops.triton.utils.types"))["e4m3_dtype"] = names["dtypes"].fp8
    return modules


def register_modules(modules: Mapping[str, ModuleType]) -> None:
    """Put the modules where `import` finds them first, unless another `aiter` has been imported."""
    for name, loaded in list(sys.modules.items()):
        if name.partition(".")[0] == "aiter" and loaded is not None and loaded is not modules.get(name):
            raise RuntimeError(
                f"{name} is already imported, from {getattr(loaded, '__file__', 'another package')}; "
                "call install() before anything imports aiter"
            )
    sys.modules.update(modules)


@cache  # a registration lasts as long as its library does
def register_torch_op(function: Callable[..., Any]) -> Any:
    """Define an adapter in `torch.ops.aiter`, as an operator that only fills its outputs."""

    def fill(*args: Any, **kwargs: Any) -> None:
        function(*args, **kwargs)

    # In a bundle annotations are text, and the names that only they use are not imported.
    signature = inspect.signature(function, eval_str=True, locals={"Tensor": torch.Tensor, "Any": Any})
    vars(fill)["__signature__"] = signature.replace(return_annotation=None)
    library: Any = torch.library.Library("aiter", "FRAGMENT")  # type: ignore[no-untyped-call]
    library.define(function.__name__ + torch.library.infer_schema(fill, mutates_args=vars(function)["fills"]))
    library.impl(function.__name__, fill, "CompositeExplicitAutograd")
    return library
