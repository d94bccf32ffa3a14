"""Problems in AITER's argument names, with their results: recorded from AITER, or seeded and solved here.

The recorded ones lie beside a checkout, and not in it. Each seeded twin has their shapes and edge cases, and
is solved in float64 by formulas that share nothing with Terrazzo.
"""

from functools import cache
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from compat.support import FP8, integers, mxfp4_values, powers, randn, raw, spread, values
from safetensors.torch import load_file

FOLDER = Path(__file__).parents[2] / "shared/vectors/operators"
# -0, the least and the greatest subnormal, and the ends of the range.
SPECIAL_CODES = torch.tensor([0x80, 0x01, 0x87, 0x7E, 0xFE], dtype=torch.uint8)


def _codes(*shape, seed=0):
    codes = raw((randn(*shape, seed=seed) * 100).clamp(-448, 448).to(FP8))
    picks = integers(0, 100, *shape, seed=seed).long()
    return torch.where(picks < 5, SPECIAL_CODES[picks % 5], codes).view(FP8)


def _scales(*shape, seed=0):
    """Neighbours differ by up to 2**6."""
    return (integers(0, 6000, *shape, dtype=torch.float32, seed=seed) / 1000 - 12).exp2()


def _offsets(lengths):
    return torch.tensor([0, *lengths]).cumsum(0).int()


def _shuffled(count, seed=0):
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed)).int()


def _gemm_a8w8_blockscale():
    x, w, x_scale, w_scale = _codes(37, 640), _codes(336, 640), _scales(37, 5), _scales(3, 5, seed=1)
    expected = values(x, x_scale, (1, 128)) @ values(w, w_scale, (128, 128)).T
    return {"XQ": x, "WQ": w, "x_scale": x_scale, "w_scale": w_scale, "expected": expected.float()}


def _gemm_by_rows(x, w, **bias):
    x_scale, w_scale = _scales(len(x), 1), _scales(len(w), 1, seed=1)
    expected = (x.double() * x_scale) @ (w.double() * w_scale).T + bias.get("bias", 0)
    return {"XQ": x, "WQ": w, "x_scale": x_scale, "w_scale": w_scale, **bias, "expected": expected.float()}


def _gemm_a8w8_int8():
    x, w = (integers(-128, 128, rows, 1280, dtype=torch.int8, seed=rows) for rows in (19, 80))
    x[1], w[-1], x[-1], w[2] = 127, 127, -128, -128  # sums past 2**24
    return _gemm_by_rows(x, w, bias=randn(1, 80).bfloat16().float())


def _gemm_a4w4():
    a, b = (integers(0, 256, rows, 256, seed=rows) for rows in (23, 96))
    a_scale, b_scale = (integers(124, 131, rows, 16, seed=rows) for rows in (23, 96))
    expected = mxfp4_values(a, a_scale) @ mxfp4_values(b, b_scale).T
    return {"A": a, "B": b, "A_scale": a_scale, "B_scale": b_scale, "expected": expected.float()}


def _shuffle_weight():
    """Squares of 16 rows by 16 bytes follow each other along K."""
    x, (n, k) = integers(0, 256, 48, 160), (torch.arange(48)[:, None], torch.arange(160))
    expected = torch.empty_like(x)
    expected.view(-1)[n // 16 * 16 * 160 + k // 16 * 256 + n % 16 * 16 + k % 16] = x
    return {"x": x.view(FP8), "expected": expected}


def _through_fp8(rows):
    """In groups of 128. The two divisions are in float32, since bfloat16 values often land on ties."""
    scale = rows.float().unflatten(-1, (-1, 128)).abs().amax(-1) / 448
    return values((rows.float() / spread(scale, rows, (1, 128)).float()).to(FP8), scale, (1, 128))


def _fused_moe_blockscale():
    given = {"w1": _codes(4, 512, 384), "w2": _codes(4, 384, 256)}
    given |= {"w1_scale": _scales(4, 4, 3) / 8, "w2_scale": _scales(4, 3, 2, seed=1)}
    w1, w2 = (values(given[name], given[f"{name}_scale"], (128, 128)) for name in ("w1", "w2"))
    x, weights = randn(200, 384).bfloat16(), _scales(200, 2) * 64
    ids = torch.stack([torch.tensor([0, 2, 3])[_shuffled(3, token)[:2]] for token in range(200)])  # never 1

    def by_expert(rows, stack):
        return torch.einsum("tsk,enk->tsen", rows, stack).take_along_dim(ids[..., None, None], 2)[:, :, 0]

    def hidden(rows):
        gate, up = by_expert(rows[:, None].expand(-1, 2, -1), w1).chunk(2, -1)
        return gate * gate.sigmoid() * up

    def combined(rows):
        return (by_expert(rows, w2) * weights[..., None]).sum(1).float()

    # Only tokens are kept whose hidden codes no float32 error in the first layer can change.
    exact = hidden(_through_fp8(x))
    error = 2e-6 * exact.abs() + 1e-7 * exact.abs().amax(-1, keepdim=True)
    low, high = (_through_fp8(each.bfloat16()) for each in (exact - error, exact + error))
    kept = ((low - high).norm(dim=(1, 2)) < 1e-6 * low.norm(dim=(1, 2))).nonzero()[:37, 0]
    assert len(kept) == 37
    by_token = {"hidden_states": x, "topk_weight": weights, "topk_ids": ids.int()}
    by_token["expected"] = combined(_through_fp8(exact.bfloat16()))
    by_token["expected_unquantised_activations"] = combined(hidden(x.double()))
    return given | {name: each[kept] for name, each in by_token.items()}


def _moe_sorting():
    """53 tokens choose 3 of 8 experts, and none chooses expert 5. Blocks have 32 entries."""
    ids = torch.stack([torch.tensor([0, 1, 2, 3, 4, 6, 7])[_shuffled(7, token)[:3]] for token in range(53)])
    weights, entries, owners = randn(53, 3), [], []
    for expert in range(8):
        own = [
            (slot << 24 | token, weights[token, slot].item())
            for token, slot in (ids == expert).nonzero().tolist()
        ]
        entries += own + [(3 << 24 | 53, 0.0)] * (-len(own) % 32)
        owners += [expert] * -(-len(own) // 32)
    sorted_ids, sorted_weights = zip(*entries, *[(0, 0.0)] * (412 - len(entries)), strict=True)
    return {
        "topk_ids": ids.int(),
        "topk_weights": weights,
        "expected_num_valid_ids": torch.tensor([len(entries), 53]).int(),
        "expected_sorted_expert_ids": torch.tensor(owners + [-1] * (13 - len(owners))).int(),
        "expected_sorted_ids": torch.tensor(sorted_ids).int(),
        "expected_sorted_weights": torch.tensor(sorted_weights),
    }


def _attend(q, rows, sink=None):
    """The output and the log-sum-exp of one token's heads."""
    scores = q.double() @ rows.double().T * q.shape[-1] ** -0.5
    lse = (scores if sink is None else torch.cat([scores, sink[:, None]], 1)).logsumexp(1)
    return ((scores - lse[:, None]).exp() @ rows.double()[:, :512]).float(), lse.float()


def _rows(name, is_packed, *leading):
    """The tensors of these rows by name, and their values. A packed row's padding is NaN."""
    if not is_packed:
        rows = randn(*leading, 512).bfloat16()
        return {name: rows}, rows.double()
    codes, exponents = _codes(*leading, 448), integers(116, 122, *leading, 14, seed=leading[0])
    rope, padding = randn(*leading, 64).bfloat16(), torch.full((*leading, 50), 0xFF, dtype=torch.uint8)
    tensors = {
        f"{name}_nope": torch.cat([raw(codes), exponents, padding], -1).view(FP8),
        f"{name}_rope": rope,
    }
    return tensors, torch.cat([values(codes, powers(exponents), (1, 32)), rope], -1)


def _mla_sparse_prefill(is_packed, sizes):
    """Either list is empty, or both are as long. With packed rows, those that no token names are NaN."""
    lengths = [(0, 0), *[pair for size in sizes for pair in ((0, size), (size, 0), (size, size))]]
    (given, q), seen = _rows("q", is_packed, len(lengths), 16), []
    for number, (name, part, count) in enumerate([("unified_kv", "prefix", 150), ("kv", "extend", 90)]):
        tensors, rows = _rows(name, is_packed, count)
        lists = [_shuffled(count - 5, token)[: pair[number]] + 1 for token, pair in enumerate(lengths)]
        for each in lists:
            each[32:33] = each[:1]  # a duplicate
        for tensor in tensors.values() if is_packed else ():
            tensor.view(torch.uint8)[~torch.isin(torch.arange(count), torch.cat(lists))] = 0xFF
        given |= tensors | {
            f"kv_indices_{part}": torch.cat(lists),
            f"kv_indptr_{part}": _offsets(map(len, lists)),
        }
        seen.append([rows[each] for each in lists])
    sink = torch.linspace(-2, 9, 16)[_shuffled(16)]
    expected = [_attend(heads, torch.cat(rows), sink)[0] for heads, *rows in zip(q, *seen, strict=True)]
    return given | {"attn_sink": sink, "expected": torch.stack(expected)}


def _mla_decode_v3():
    """Each sequence has two causal queries. Its last key scores highly for both, so a wrong mask shows."""
    q, kv, indptr = randn(8, 16, 576).bfloat16(), randn(260, 576).bfloat16(), _offsets([33, 2, 129, 70])
    indices, results = _shuffled(260)[:234], []
    for pair, (first, end) in zip(q.split(2), pairwise(indptr.tolist()), strict=True):
        kv[indices[end - 1]] = pair.sum((0, 1)) / 4
        results += [_attend(heads, kv[indices[first : end - 1 + n]]) for n, heads in enumerate(pair)]
    expected, lse = map(torch.stack, zip(*results, strict=True))
    return {
        "q": q,
        "kv_buffer": kv.view(260, 1, 1, 576),
        "qo_indptr": _offsets([2] * 4),
        "kv_indptr": indptr,
        "kv_indices": indices,
        "kv_last_page_lens": torch.ones(4, dtype=torch.int32),
        "expected": expected,
        "expected_lse": lse,
    }


def _fp8_mqa_logits():
    """Row 0 spans every key, row 2 none and row 3 one."""
    q, keys, scales, weights = _codes(13, 32, 128), _codes(203, 128), _scales(203), randn(13, 32)
    starts, ends = (integers(low, low + 100, 13, dtype=torch.int32) for low in (0, 103))
    starts[0], ends[0], ends[2], ends[3] = 0, 203, starts[2], starts[3] + 1
    logits = ((q.double() @ (keys.double() * scales[:, None]).T).relu() * weights[..., None]).sum(1)
    is_seen = (starts[:, None] <= torch.arange(203)) & (torch.arange(203) < ends[:, None])
    given = {
        "Q": q,
        "KV": keys,
        "kv_scales": scales,
        "weights": weights,
        "cu_starts": starts,
        "cu_ends": ends,
    }
    return given | {"expected": logits.float().where(is_seen, -torch.inf)}


_SEEDED = {
    "fp8_mqa_logits": _fp8_mqa_logits,
    "fused_moe_blockscale": _fused_moe_blockscale,
    "gemm_a4w4": _gemm_a4w4,
    "gemm_a8w8_blockscale": _gemm_a8w8_blockscale,
    "gemm_a8w8_fp8": lambda: _gemm_by_rows(_codes(21, 384), _codes(112, 384)),
    "gemm_a8w8_int8": _gemm_a8w8_int8,
    "mla_decode_v3": _mla_decode_v3,
    "mla_sparse_prefill_bf16": lambda: _mla_sparse_prefill(False, (1, 31, 33, 65)),
    "mla_sparse_prefill_fp8": lambda: _mla_sparse_prefill(True, (1, 31, 32, 33, 64, 65)),
    "moe_sorting": _moe_sorting,
    "shuffle_weight": _shuffle_weight,
}


def recorded(name):
    return load_file(FOLDER / f"{name}.safetensors")


@cache
def _solved(name):
    return _SEEDED[name]()


def seeded(name):
    return {key: each.clone() for key, each in _solved(name).items()}


# Runs a test twice. Its `vectors(name)` gives a problem's PyTorch tensors by their names.
with_vectors = pytest.mark.parametrize(
    "vectors",
    [
        pytest.param(
            recorded, marks=pytest.mark.skipif(not FOLDER.is_dir(), reason="needs ../shared/vectors")
        ),
        seeded,
    ],
)
