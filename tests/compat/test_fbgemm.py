import pytest
import torch
from compat.support import (
    E2M1,
    assert_rows_close,
    fp8,
    integers,
    mxfp4_values,
    nibbles,
    randn,
    raw,
    scales,
    values,
)
from torch.nn.functional import silu

from terrazzo.compat import fbgemm

XQ, WQ, X_SCALE, W_SCALE = fp8(6, 256), fp8(144, 256), scales(6), scales(144)
X, W = XQ.double() * X_SCALE[:, None], WQ.double() * W_SCALE[:, None]


def test_rowwise():
    found = fbgemm.f8f8bf16_rowwise(XQ.view(2, 3, 256), WQ, X_SCALE, W_SCALE[:, None], bias := randn(144))
    assert found.dtype == torch.bfloat16
    assert_rows_close(found, (X @ W.T + bias).view(2, 3, 144))
    assert_rows_close(
        fbgemm.f8f8bf16_rowwise_preshuffle(XQ, fbgemm.ck_preshuffle(WQ), X_SCALE, W_SCALE), X @ W.T
    )
    with pytest.raises(TypeError, match="the dtype of output"):
        fbgemm.f8f8bf16_rowwise_out(XQ, WQ, X_SCALE, W_SCALE, torch.empty(6, 144))


@pytest.mark.parametrize("namespace", ["fbgemm", "mslk"])
def test_aliases_in_torch_ops(namespace):
    for _ in range(2):
        fbgemm.register_torch_ops(namespace)
    operators, out = getattr(torch.ops, namespace), torch.empty(6, 144, dtype=torch.bfloat16)
    operators.f8f8bf16_rowwise_out(XQ, WQ, X_SCALE, W_SCALE, out, use_fast_accum=False)
    assert_rows_close(out, X @ W.T)
    assert operators.scatter_add_dense_tokens.default._schema.is_mutable
    with pytest.raises(ValueError, match="stochastic_rounding"):
        operators.quantize_fp8_per_row(X.bfloat16(), stochastic_rounding=True)


def test_stacks():
    stack, exact = (WQ.view(3, 48, 256), W_SCALE.view(3, 48)), W.view(3, 48, 256)
    found = fbgemm.f8f8bf16_rowwise_batched(XQ.view(3, 2, 256), stack[0], X_SCALE.view(3, 2), stack[1])
    assert_rows_close(found, X.view(3, 2, 256) @ exact.mT)
    counts, owners = torch.tensor([4, 0, 2]), [0, 0, 0, 0, 2, 2]
    found = fbgemm.f8f8bf16_rowwise_grouped_stacked(XQ, stack[0], X_SCALE, stack[1], counts)
    assert_rows_close(found, torch.einsum("mk,mnk->mn", X, exact[owners]))
    with pytest.raises(ValueError, match="counts, not offsets"):
        fbgemm.f8f8bf16_rowwise_grouped_stacked(XQ, stack[0], X_SCALE, stack[1], counts.cumsum(0))
    x, w = X.bfloat16(), exact.bfloat16()
    found = fbgemm.bf16bf16bf16_grouped_stacked(x, w, counts)
    assert_rows_close(found, torch.einsum("mk,mnk->mn", x.double(), w.double()[owners]))


def test_blocks_and_groups():
    by_block, by_group, w_scale = scales(1, 2), scales(6, 2), scales(2, 2)
    w = values(WQ, w_scale, (128, 128))
    assert_rows_close(
        fbgemm.f8f8bf16_blockwise(XQ, WQ, by_block, w_scale), values(XQ, by_block, (128, 128)) @ w.T
    )
    found = fbgemm.f8f8bf16_groupwise(XQ, WQ, by_group.T.contiguous(), w_scale.T.contiguous())
    assert_rows_close(found, values(XQ, by_group, (1, 128)) @ w.T)


def test_int4():
    pairs, scale, zero = integers(-128, 128, 48, 128, dtype=torch.int8), scales(2, 48), randn(2, 48) / 4
    w = values((nibbles(pairs) ^ 8) - 8, scale.T, (1, 128)) + zero.T.repeat_interleave(128, 1)
    assert_rows_close(
        fbgemm.bf16i4bf16_rowwise(X.bfloat16(), pairs, scale, zero), X.bfloat16().double() @ w.T
    )
    w = ((nibbles(pairs) ^ 8) - 8).double() * scale[:1].T + zero[:1].T
    assert_rows_close(fbgemm.f8i4bf16_rowwise(XQ, pairs, X_SCALE, scale[:1], zero[:1]), X @ w.T)
    with pytest.raises(ValueError, match="groups in w_scale_group is 4"):
        fbgemm.bf16i4bf16_rowwise(X.bfloat16(), pairs, scales(4, 48), randn(4, 48))


def test_int8():
    x, w = (integers(-128, 128, rows, 100, dtype=torch.int8, seed=rows) for rows in (5, 40))
    assert_rows_close(fbgemm.i8i8bf16(x, w, 0.01), x.double() @ w.double().T * 0.01)


def in_cudas_order(scale):
    (rows, columns), tiles = scale.shape, -(-scale.shape[1] // 4)
    r, c = torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij")
    stored = torch.full((-(-rows // 128) * tiles * 512,), 0xFF, dtype=torch.uint8)
    stored[(r // 128 * tiles + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4] = raw(scale)
    return stored


def test_fp4():
    pairs = [integers(0, 256, rows, 80, seed=rows) for rows in (6, 144)]
    exponents = [integers(123, 131, len(each), 5, seed=len(each)) for each in pairs]
    x, w = map(mxfp4_values, pairs, exponents)
    assert_rows_close(fbgemm.f4f4bf16(*pairs, *exponents), x @ w.T)
    assert_rows_close(fbgemm.f4f4bf16(*pairs, *map(in_cudas_order, exponents)), x @ w.T)
    factors = [(scales(len(each), 10) * 16).to(XQ.dtype) for each in pairs]
    x, w = (values(E2M1[nibbles(each)], scale, (1, 16)) for each, scale in zip(pairs, factors, strict=True))
    stored = [in_cudas_order(each).view(-1, 12).view(XQ.dtype) for each in factors]
    assert_rows_close(fbgemm.f4f4bf16(*pairs, *stored, global_scale=torch.tensor(0.3)), x @ w.T * 0.3)


def test_a_layer_of_experts_from_its_parts():
    x, scores, live = randn(9, 64).bfloat16(), randn(9, 8), torch.tensor([7], dtype=torch.int32)
    counts, experts, tokens = fbgemm.index_shuffling(scores, 2, 6, live, top_k=2)
    chosen = scores[:7].topk(2).indices.tolist()
    pairs = sorted((each - 2, token) for token, both in enumerate(chosen) for each in both if 2 <= each < 6)
    per_expert = [sum(each == expert - 2 for each, _ in pairs) for expert in range(8)]
    assert counts.dtype == torch.int32 and counts.tolist() == [*per_expert, 9, len(pairs)]
    assert torch.stack([experts, tokens], 1).tolist() == [*map(list, pairs), *[[-1, -1]] * (18 - len(pairs))]

    gathered = fbgemm.gather_scale_dense_tokens(x, tokens, experts, scores[:, 2:], counts[-1:])
    wanted = torch.stack([x[token].double() * scores[token, each + 2] for each, token in pairs])
    assert_rows_close(gathered[: len(pairs)], wanted)
    codes, scale = fbgemm.gather_scale_quant_dense_tokens(x, tokens, experts, scores[:, 2:])
    assert_rows_close((codes.double() * scale[:, None])[: len(pairs)], wanted, 0.05)

    gate, up = x.chunk(2, 1)
    wanted = silu(gate.double()) * up
    assert_rows_close(fbgemm.silu_mul(gate, up), wanted)
    codes, scale = fbgemm.silu_mul_quant(gate, up, torch.tensor([1.0]))
    assert_rows_close(codes.double() * scale[:, None], wanted.clamp(-1, 1), 0.05)

    dense, padded, slabs = x.clone(), x.clone(), torch.full((2, 18, 64), torch.nan, dtype=torch.bfloat16)
    split = sum(per_expert[:4])
    slabs[0, :split], slabs[1, split:] = gathered[:split], gathered[split:]
    fbgemm.scatter_add_dense_tokens(dense, gathered, tokens, counts[-1:])
    fbgemm.scatter_add_padded_tokens(slabs, counts[:8], tokens, padded)
    for found in (dense, padded):
        assert_rows_close(
            found, x.double().index_add(0, tokens[: len(pairs)], gathered[: len(pairs)].double())
        )
