"""Philox against Random123's known answers, and the streams against each other on every target."""

import numpy as np
import pytest
import tiers
from gpu_support import AMD_CHIPS, running
from passes.random_tiles import philox_words

import terrazzo as tz
from terrazzo.lang.ops.random import philox

# The counter, the key and the result, from Random123's kat_vectors.
KNOWN_ANSWERS = (
    "00000000 00000000 00000000 00000000 00000000 00000000 6627e8d5 e169c58d bc57ac4c 9b00dbd8",
    "ffffffff ffffffff ffffffff ffffffff ffffffff ffffffff 408f276d 41c83b0e a20bc7c6 6d5451fd",
    "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 d16cfe09 94fdcceb 5001e420 24126ea1",
)
SEED, FIRST = -0x123456789ABCDEF, 2**32 - 700


@tz.kernel
def encrypt(words, out):
    row = words[tz.program_id(0), tz.lanes(0, 6)]
    out[tz.program_id(0), tz.lanes(0, 4)] = tz.vector(philox(tuple(row[:4]), tuple(row[4:])))


@tz.function
def draw_all(seed, first, integers, floats):
    size = max(4, tz.target().threads)
    for start in range(0, integers.shape[1], size):
        span = tz.span(start, size)
        for row, words in enumerate(tz.randint4x(seed, span + first)):
            integers.unchecked()[row, span] = words
        for row, values in enumerate(tz.rand4x(seed, span + first) + tz.randn4x(seed, span + first)):
            floats.unchecked()[row, span] = values


@tz.kernel
def draw(seed, first, integers, floats):
    draw_all(seed, first, integers, floats)


@tz.kernel(fast_math=True)
def draw_fast(seed, first, integers, floats):
    draw_all(seed, first, integers, floats)


def drawn(count, kernel=draw):
    integers, floats = np.zeros((4, count), np.uint32), np.zeros((8, count), np.float32)
    kernel[1](SEED, FIRST, integers, floats)
    return integers, floats


def test_known_answers():
    table = np.array([[int(word, 16) for word in line.split()] for line in KNOWN_ANSWERS], np.uint32)
    out = np.zeros((3, 4), np.uint32)
    encrypt[3](table, out)
    np.testing.assert_array_equal(out, table[:, 6:])


def test_the_streams_follow_their_definitions():
    count = 1 << 16
    integers, floats = drawn(count)
    np.testing.assert_array_equal(integers, philox_words(SEED, FIRST + np.arange(count)))
    signed = integers.view(np.int32)
    uniform = np.where(signed < 0, ~signed, signed).astype(np.float32) * np.float32(4.6566127342e-10)
    np.testing.assert_array_equal(floats[:4], uniform)
    wide = uniform.astype(np.float64)
    radius, angle = np.sqrt(-2 * np.log(np.maximum(wide[::2], 1e-7))), 2 * np.pi * wide[1::2]
    np.testing.assert_allclose(floats[4::2], radius * np.cos(angle), rtol=0, atol=2e-6)
    np.testing.assert_allclose(floats[5::2], radius * np.sin(angle), rtol=0, atol=2e-6)
    assert abs(floats[:4].mean() - 0.5) < 0.003
    np.testing.assert_allclose(np.cov(floats[4:]), np.eye(4), atol=0.02)


def check_same_bits(kernel, context):
    with context:
        integers, floats = drawn(1024, kernel)
    expected = drawn(1024)
    np.testing.assert_array_equal(integers, expected[0])
    np.testing.assert_array_equal(floats.view(np.uint32), expected[1].view(np.uint32))


@pytest.mark.parametrize("way", [None, pytest.param("simulated sm_90", marks=tiers.slow), "emulated gfx950"])
def test_every_target_gives_the_same_bits_with_fast_math(way):
    check_same_bits(draw_fast, running(way))


@tiers.slow
@pytest.mark.parametrize("kernel", [draw, draw_fast])
@pytest.mark.parametrize("chip", AMD_CHIPS)
def test_every_binary_gives_the_same_bits(kernel, chip):
    check_same_bits(kernel, running(f"emulated {chip}"))


@tiers.slow
def test_every_cpu_path_gives_the_same_bits(cpu_path):
    check_same_bits(draw, tz.simulate("gfx942"))


@tz.kernel
def draw_each_form(integers, floats):
    offsets = tz.vector(range(4), tz.int32)
    integers[0, 0], floats[0], floats[1] = (
        tz.randint(SEED, FIRST),
        tz.rand(SEED, FIRST),
        tz.randn(SEED, FIRST),
    )
    integers[1, tz.lanes(0, 4)] = tz.randint(2**64 - 1, offsets)
    integers[tz.span(2, 2), tz.span(0, 4)] = tz.randint(tz.span(7, 2)[:, None], tz.span(-2, 4))


def test_scalars_vectors_and_tiles_of_seeds():
    integers, floats = np.zeros((4, 4), np.uint32), np.zeros(2, np.float32)
    draw_each_form[1](integers, floats)
    words, values = drawn(4)
    assert (integers[0, 0], *floats) == (words[0, 0], values[0, 0], values[4, 0])
    np.testing.assert_array_equal(integers[1], philox_words(2**64 - 1, np.arange(4))[0])
    np.testing.assert_array_equal(integers[2:], [philox_words(seed, np.arange(-2, 2))[0] for seed in (7, 8)])
