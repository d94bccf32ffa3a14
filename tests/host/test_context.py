"""The workspace arena, errors and printing."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import terrazzo as tz
from terrazzo.host import runtime
from terrazzo.host.abi import MESSAGE_BYTES, Context


@tz.kernel
def fill(out: tz.Tensor, value: int):
    for position in range(out.shape[0]):
        out[position] = value


@tz.program
def sum_pieces(total: tz.Tensor, size: int, value: int):
    first, second = tz.workspace(size, tz.int64), tz.workspace(size + 3, tz.int64)
    fill[1](first, value)
    fill[1](second, 1)
    for position in range(size):
        total[0] += first[position] + second[position + 3]


@tz.program
def take(size: int, fails: bool = False):
    piece = tz.workspace(size, tz.uint8)
    fill[1](piece[:1], 0)
    tz.require(not fails, "asked to fail")


def total_of(size, value=2):
    total = np.zeros(1, np.int64)
    sum_pieces(total, size, value)
    return total[0]


@pytest.fixture
def arena():
    """The address, size, used bytes and overflow blocks of the next call's arena, which starts empty."""
    contexts = []
    note = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(lambda context: contexts.append(context) or 0)
    runtime.run_on_cpu(ctypes.cast(note, ctypes.c_void_p).value, b"")
    words = (ctypes.c_int64 * 4).from_address(contexts[0] + ctypes.sizeof(Context))
    words[:] = [0] * 4
    return words


def test_pieces_do_not_overlap_as_the_arena_grows(arena):
    for size in (0, 1, 8, 8, 1000, 5, 1001, 100_000, 1000):
        assert total_of(size) == 3 * size


def test_callers_at_once_have_arenas_of_their_own():
    with ThreadPoolExecutor(4) as callers:
        totals = list(callers.map(lambda value: total_of(50_000, value), range(40)))
    assert totals == [50_000 * (value + 1) for value in range(40)]


def test_a_modest_arena_is_kept_and_the_rest_is_freed_even_after_an_error(arena):
    take(1000)
    address, size, used, extra_blocks = kept = list(arena)
    assert address % 64 == 0 and size >= 1000 and not used and not extra_blocks
    take(500)
    take(1 << 27)
    with pytest.raises(ValueError, match="asked to fail"):
        take(1 << 27, fails=True)
    assert list(arena) == kept


@pytest.mark.parametrize(
    ("size", "error"), [(2**48 - 4096, MemoryError), (2**63 - 1, MemoryError), (-1, ValueError)]
)
def test_impossible_workspaces(size, error):
    with pytest.raises(error):
        take(size)
    assert total_of(10) == 30


def test_a_long_message_with_percent_signs_is_cut():
    @tz.program
    def complain(n: int):
        tz.require(n < 0, f"100%s of {n} {'x' * 5000}")

    with pytest.raises(ValueError, match=r"^100%s of 3 xxx") as caught:
        complain(3)
    assert len(str(caught.value)) < MESSAGE_BYTES


def test_workgroups_print_whole_lines(capsys):
    @tz.kernel
    def greet():
        tz.print("workgroup", tz.program_id(0))

    greet[20]()
    assert sorted(capsys.readouterr().out.splitlines()) == sorted(f"workgroup {n}" for n in range(20))
