"""Every operator and adapter that writes into a caller's tensor, against one set of rules."""

import inspect
import re
from itertools import permutations

import numpy as np
import pytest
import torch
from compat.support import fp8, integers, randn, scales
from mla_support import BF16, plain
from rows_support import GFX942, assert_same_bits, run
from tiers import slow

import terrazzo as tz
from terrazzo.compat import aiter, fbgemm
from terrazzo.host.operands import prepare_writes


def halves(*shape):
    return randn(*shape).bfloat16()


def counts(*values):
    return torch.tensor(values, dtype=torch.int32)


def ids(*shape):
    return integers(0, 2, *shape, dtype=torch.int32)


def packed_rows(*leading):
    return integers(100, 120, *leading, 512).view(torch.float8_e4m3fn)


# Arguments by the names that the functions give them. A function takes those that it has.
SPARSE = {
    **dict.fromkeys(("unified_kv", "kv"), halves(4, 512)),
    **dict.fromkeys(("unified_kv_nope", "kv_nope"), packed_rows(4)),
    **dict.fromkeys(("unified_kv_rope", "kv_rope"), halves(4, 64)),
    **dict.fromkeys(("indices", "kv_indices_prefix", "kv_indices_extend"), counts(0, 3, 1)),
    **dict.fromkeys(("indptr", "kv_indptr_prefix", "kv_indptr_extend"), counts(0, 2, 3)),
    **dict.fromkeys(("attn_sink", "sink"), randn(16)),
    "q": halves(2, 16, 512),
    "q_nope": packed_rows(2, 16),
    "q_rope": halves(2, 16, 64),
    "softmax_scale": 0.05,
    "out": halves(2, 16, 512),
}
LATENT = SPARSE | {"q_scale": scales(1), "kv_scale": scales(1)}
MX = SPARSE | {"q": packed_rows(2, 16), "kv": packed_rows(4), "unified_kv": packed_rows(4)}
MX |= {f"{name}_scale": integers(115, 120, *MX[name].shape[:-1], 16) for name in ("q", "kv", "unified_kv")}
PAGED = {
    **dict.fromkeys(("o", "output"), halves(2, 16, 512)),
    **dict.fromkeys(("qo_indptr", "kv_indptr"), counts(0, 1, 2)),
    **dict.fromkeys(("kv_indices", "kv_page_indices"), counts(1, 0)),
    "q": halves(2, 16, 512),
    "kv_buffer": halves(2, 2, 1, 512),
    "kv_last_page_lens": counts(1, 2),
    "max_seqlen_q": 1,
}
PAGED_V4 = PAGED | {
    **dict.fromkeys(("qrope", "q_rope"), halves(2, 16, 64)),
    **dict.fromkeys(("kvrope", "kv_buffer_rope"), halves(2, 2, 1, 64)),
    "q": packed_rows(2, 16),
    "kv_buffer": packed_rows(2, 2, 1),
    "sink": randn(16),
}
INDEXER = {"q": fp8(2, 4, 32), "keys": fp8(6, 32), "key_scale": scales(6), "weights": randn(2, 4)}
INDEXER |= {"starts": counts(0, 1), "ends": counts(6, 5), "out": randn(2, 6)}
PAGED_INDEXER = INDEXER | {
    **dict.fromkeys(("q", "q_fp8"), fp8(2, 1, 4, 32)),
    **dict.fromkeys(("block_table", "kv_indices"), ids(2, 6)),
    "keys": fp8(6, 1, 32),
    "key_scale": scales(6, 1),
    "kv_cache": integers(0, 64, 6, 1, 1, 36),
    "context_lens": counts(6, 3),
    "out_logits": randn(2, 6),
    "max_model_len": 6,
}
TOP_K = {
    **dict.fromkeys(("starts", "rowStarts"), counts(0, 1)),
    **dict.fromkeys(("ends", "rowEnds", "seqLens"), counts(6, 5)),
    **dict.fromkeys(("out", "indices"), ids(2, 3)),
    "logits": randn(2, 6),
    "values": randn(2, 3),
    "k": 3,
    "numRows": 2,
    "stride0": 6,
    "stride1": 1,
    "next_n": 1,
}
ROUTER = {
    **dict.fromkeys(("topk_ids", "topk_indices", "token_expert_indices"), ids(3, 2)),
    "gating_output": randn(3, 8),
    "correction_bias": randn(8),
    "hidden_states": randn(3, 4),
    "topk_weights": randn(3, 2),
    "topk": 2,
    "num_expert_group": 1,
    "topk_group": 1,
    "need_renorm": True,
    "renormalize": True,
}
GEMM = {"XQ": fp8(2, 128), "WQ": fp8(16, 128), "x_scale": scales(2, 1), "w_scale": scales(16, 1)}
GEMM |= dict.fromkeys(("out", "output"), halves(2, 16))
SCATTER = {
    **dict.fromkeys(("out", "out_tokens"), randn(2, 8)),
    **dict.fromkeys(("x", "in_tokens"), randn(3, 8)),
    **dict.fromkeys(("indices", "token_indices"), counts(1, 0, 1)),
    **dict.fromkeys(("live_tokens", "valid_token_count"), counts(3)),
}
CACHE = dict.fromkeys(("k_cache", "v_cache"), randn(2, 4, 1, 8)) | dict.fromkeys("kv", randn(1, 2, 1, 8))
RAGGED = {"slots": counts(1), "query_indptr": counts(0, 3), "lengths": counts(5)}
CONV = RAGGED | {"x": randn(3, 2, 4), "weight": randn(8, 4), "state": randn(2, 4, 8)}
DELTA = RAGGED | dict.fromkeys("qk", randn(3, 2, 32)) | dict.fromkeys("ab", randn(3, 2, 2))
DELTA |= {"v": randn(3, 4, 8), "a_log": randn(4), "dt_bias": randn(4), "state": randn(2, 4, 32, 8)}
FP4 = {"XQ": integers(0, 256, 2, 16).view(aiter.dtypes.fp4x2), "WQ": integers(0, 256, 16, 16)}
FP4 |= {"x_scale": integers(120, 130, 2, 1), "w_scale": integers(120, 130, 16, 1)}

# Each function's outputs, and its arguments.
WRITERS = {
    tz.ops.append_kv: ("k_cache v_cache", CACHE | {"starts": counts(1), "page_table": ids(1, 2)}),
    tz.ops.gated_delta_rule: ("state", DELTA),
    tz.ops.indexer_logits: ("out", INDEXER),
    tz.ops.paged_indexer_logits: ("out", PAGED_INDEXER),
    tz.ops.paged_mla: ("out", LATENT | {"query_indptr": counts(0, 1, 2), "last_page_lens": counts(1, 1)}),
    tz.ops.scatter_add: ("out", SCATTER),
    tz.ops.short_conv: ("state", CONV),
    tz.ops.sparse_mla: ("out", LATENT),
    tz.ops.store_kv: ("pool", {"pool": randn(2, 4, 8), "rows": randn(2, 8), "slots": counts(5, 0)}),
    tz.ops.top_k_indices: ("out values", TOP_K),
    aiter.biased_grouped_topk: ("topk_weights topk_ids", ROUTER),
    aiter.deepgemm_fp8_paged_mqa_logits: ("out_logits", PAGED_INDEXER),
    aiter.fused_topk: ("topk_weights topk_ids", ROUTER),
    aiter.gemm_a8w8_blockscale_bpreshuffle: ("out", GEMM | {"w_scale": scales(1, 1)}),
    aiter.grouped_topk: ("topk_weights topk_ids", ROUTER),
    aiter.mla_decode_fwd: ("o", PAGED),
    aiter.mla_decode_fwd_v4_nm: ("output", PAGED_V4),
    aiter.mla_prefill_fwd: ("o", PAGED),
    aiter.mla_sparse_prefill: ("out", SPARSE),
    aiter.mla_sparse_prefill_fp8_asm: ("out", SPARSE),
    aiter.mla_sparse_prefill_v4: ("out", SPARSE),
    aiter.mla_sparse_prefill_v41: ("out", MX),
    aiter.mla_v40_decode_fwd: ("o", PAGED_V4),
    aiter.pa_prefill_sparse: ("out", SPARSE),
    aiter.pa_sparse_prefill_fp8_opus: ("out", SPARSE),
    aiter.pa_sparse_prefill_fp8_opus_fwd: ("out", SPARSE),
    aiter.pa_sparse_prefill_opus: ("out", SPARSE),
    aiter.pa_sparse_prefill_opus_fwd: ("out", SPARSE),
    aiter.top_k_per_row_decode: ("indices values", TOP_K),
    aiter.top_k_per_row_prefill: ("indices values", TOP_K),
    aiter.topk_gating: ("topk_weights topk_indices", ROUTER),
    aiter.topk_softmax: ("topk_weights topk_indices token_expert_indices", ROUTER),
    aiter.unified_attention_sparse_mla: ("out", SPARSE | {"topk_indices": ids(2, 3), "kv_lora_rank": 512}),
    fbgemm.bf16bf16bf16_grouped_stacked: (
        "out",
        GEMM | {"X": halves(2, 16), "W": halves(1, 16, 16), "M_sizes": counts(2)},
    ),
    fbgemm.f4f4bf16: ("output", GEMM | FP4),
    fbgemm.f8f8bf16_rowwise_batched: ("output", {name: each[None] for name, each in GEMM.items()}),
    fbgemm.f8f8bf16_rowwise_out: ("output", GEMM | {"bias": randn(16)}),
    fbgemm.scatter_add_dense_tokens: ("out_tokens", SCATTER),
    fbgemm.scatter_add_padded_tokens: (
        "out_tokens",
        SCATTER | {"in_tokens": randn(1, 3, 8), "token_counts": counts(3)},
    ),
}
# The operators that give only new tensors.
PURE = {"linear", "batched_linear", "grouped_linear", "moe", "moe_route", "moe_sort"}
PURE |= {"attention", "gather_scale", "quantize", "rms_norm", "rope", "silu_mul", "varlen_attention"}
PURE |= {"penalize", "sample"}
every_writer = pytest.mark.parametrize("function", WRITERS, ids=lambda each: each.__name__)


def call_of(function):
    """Its outputs' names, and arguments in memory of their own."""
    outputs, known = WRITERS[function]
    arguments = dict.fromkeys(set(getattr(function, "scheduling", ())) & required(function))
    for name in inspect.signature(function).parameters.keys() & known.keys():
        arguments[name] = moved(known[name]) if torch.is_tensor(known[name]) else known[name]
    return outputs.split(), arguments


def required(function):
    parameters = inspect.signature(function).parameters
    return {name for name, each in parameters.items() if each.default is each.empty}


def moved(tensor, memory=None):
    """A copy, in these bytes."""
    memory = torch.empty(tensor.nbytes, dtype=torch.uint8) if memory is None else memory[: tensor.nbytes]
    return memory.copy_(tensor.contiguous().view(torch.uint8).flatten()).view(tensor.dtype).view(tensor.shape)


def tensors_in(arguments):
    return {name: each for name, each in arguments.items() if torch.is_tensor(each)}


def test_the_table_has_every_function_that_writes():
    operators = {name for name in tz.ops.__all__ if name.islower()}
    assert operators - {each.__name__ for each in WRITERS} == PURE
    for function in [getattr(library, name) for library in (aiter, fbgemm) for name in library.__all__]:
        if hasattr(function, "refuses") and not function.fills:  # tests/compat/test_table.py has those
            signature = inspect.signature(function)
            names = signature.parameters.keys() - {*function.refuses, *function.scheduling}
            outputs = {name for name in names if re.fullmatch(r"o|out(put)?|out_\w+s|values", name)}
            outputs |= set(function.writes)
            copies = "filled(" in inspect.getsource(inspect.unwrap(function))
            if outputs or copies or (names and signature.return_annotation is None):
                assert outputs <= set(WRITERS[function][0].split())


@every_writer
def test_an_output_may_overlap_no_other_argument(function):
    outputs, arguments = call_of(function)
    for output, other in permutations(tensors_in(arguments), 2):
        if output in outputs:
            # The output's last four bytes are the other's first.
            memory = torch.zeros(2 * arguments[output].nbytes + arguments[other].nbytes, dtype=torch.uint8)
            aliased = {output: moved(arguments[output], memory)}
            aliased[other] = moved(arguments[other], memory[arguments[output].nbytes - 4 :])
            before = memory.clone()
            with pytest.raises(ValueError, match="shares memory with"):
                function(**arguments | aliased)
            assert torch.equal(memory, before)


@every_writer
def test_an_output_may_not_repeat_elements_or_require_a_gradient(function):
    outputs, arguments = call_of(function)
    for name in outputs:
        tensor = arguments[name]
        for stride in (0, 1):
            repeating = tensor.as_strided(tensor.shape, (*[stride] * (tensor.ndim - 1), 1))
            with pytest.raises(ValueError, match="should not repeat elements"):
                function(**arguments | {name: repeating})
        if tensor.is_floating_point():
            with pytest.raises(ValueError, match="requires a gradient"):
                function(**arguments | {name: tensor.clone().requires_grad_()})


# Each of these compiles a large program of its own, and writes as its quicker siblings do.
_COSTLY = [each for each, (_, known) in WRITERS.items() if known is MX or known is PAGED_V4]
_COSTLY += [fbgemm.f4f4bf16, fbgemm.f8f8bf16_rowwise_batched, fbgemm.bf16bf16bf16_grouped_stacked]


@pytest.mark.parametrize(
    "function",
    [pytest.param(each, id=each.__name__, marks=[slow] * (each in _COSTLY)) for each in WRITERS],
)
def test_the_version_counters_of_just_the_outputs_move(function):
    outputs, arguments = call_of(function)
    before = {name: each._version for name, each in tensors_in(arguments).items()}
    function(**arguments)
    assert {name for name, version in before.items() if arguments[name]._version != version} == set(outputs)


def test_the_extra_rows_of_sparse_mla_are_arguments_too():
    _, arguments = call_of(tz.ops.sparse_mla)
    extra = arguments["out"][0], arguments["indices"], arguments["indptr"]
    with pytest.raises(ValueError, match=r"out shares memory with extra\[0\];"):
        tz.ops.sparse_mla(**arguments, extra=extra)


@pytest.mark.parametrize("way", ["natively", pytest.param(GFX942, marks=slow)])
@pytest.mark.parametrize("splits", [1, 3])
def test_latent_attention_may_replace_its_queries(way, splits):
    rng = np.random.default_rng(0)
    q, kv, indices = plain(rng, (3, 16, 576), BF16), plain(rng, (40, 576)), rng.integers(0, 40, (3, 50))
    with run(way):
        expected = tz.ops.sparse_mla(q, kv, indices, splits=splits)
        assert_same_bits(tz.ops.sparse_mla(q, kv, indices, splits=splits, out=q[..., :512]), expected)
    with pytest.raises(ValueError, match="out shares memory with q"):
        tz.ops.sparse_mla(q, kv, indices, out=q[::-1, :, :512])


def test_views_that_interleave_are_apart():
    both = torch.empty(300, 2, 16, 8, 128, dtype=torch.bfloat16)
    prepare_writes({"k": both[:, 0], "v": both[:, 1, :, :, :64]}, {"x": both[:, 1, :, :, 64:]})
    with pytest.raises(ValueError, match="v shares memory with x"):
        prepare_writes({"v": both[:, 1, :, :, :64]}, {"x": both.view(torch.uint8)[299, 1, :, 7, 127:]})


def test_numpy_outputs_follow_the_same_rules():
    rows, indices = np.ones((3, 4), np.float32), np.int32([1, 2, 0])
    with pytest.raises(ValueError, match="out shares memory with x"):
        tz.ops.scatter_add(rows, rows[::-1], indices)
    frozen = rows.copy()
    frozen.flags.writeable = False
    with pytest.raises(ValueError, match="out is read-only"):
        tz.ops.scatter_add(frozen, rows, indices)


def test_autograd_refuses_a_saved_tensor_that_was_overwritten():
    leaf, saved = torch.ones(2, 3, requires_grad=True), torch.ones(2, 3)
    loss = (leaf * saved).sum()
    tz.ops.top_k_indices(randn(2, 6), 3, values=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        assert tz.ops.top_k_indices(torch.eye(2), 1, values=torch.ones(2, 1)).tolist() == [[0], [1]]
