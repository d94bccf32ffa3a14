"""Operands, and their values in float64, by formulas that share nothing with the adapters."""

import torch

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)
FP8 = torch.float8_e4m3fn


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape)))


def fp8(*shape, seed=0):
    return (randn(*shape, seed=seed) * 4).to(FP8)


def scales(*shape, seed=0):
    """Neighbours differ strongly."""
    return (randn(*shape, seed=seed + 1) * 1.5).exp2() / 16


def integers(low, high, *shape, dtype=torch.uint8, seed=0):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(seed + high)).to(dtype)


def raw(tensor):
    return tensor.contiguous().view(torch.uint8)


def spread(scale, like, block):
    """A scale for each element."""
    rows, columns = like.shape[-2:]
    whole = scale.double().repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return whole[..., :rows, :columns]


def values(codes, scale, block):
    return codes.double() * spread(scale, codes, block)


def nibbles(pairs):
    return torch.stack([raw(pairs) & 15, raw(pairs) >> 4], -1).flatten(-2).long()


def powers(exponents):
    return (raw(exponents).double() - 127).exp2()


def mxfp4_values(pairs, exponents):
    return values(E2M1[nibbles(pairs)], powers(exponents), (1, 32))


def assert_rows_close(found, wanted, tolerance=4e-3):
    assert found.shape == wanted.shape
    errors = (found.double() - wanted).norm(dim=-1) / wanted.norm(dim=-1).clamp(min=1e-30)
    assert errors.max() <= tolerance
