"""Relocations, in what clang makes of tables of functions, virtual calls and initialised pointers."""

import functools
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
import tiers
from amd_assembly import CHIPS, ZIG

import terrazzo as tz
from terrazzo.verify.amd.isa.code_object import read_code_object

SOURCE = """
#define KERNEL extern "C" __attribute__((amdgpu_kernel, visibility("protected"))) void
#define ID __builtin_amdgcn_workitem_id_x()

static int negate(int x) { return -x; }
int square(int x) { return x * x; }
int (*functions[])(int) = {negate, square};
KERNEL by_table(int *x) { x[ID] = functions[ID % 2](x[ID]); }

struct Shape { virtual int area(int x) const { return 3 * x; } };
struct Offset : Shape { int by = 7; int area(int x) const override { return x - by; } };
Shape shape;
Offset offset;
KERNEL by_class(int *x) { x[ID] = (ID % 2 ? &offset : &shape)->area(x[ID]); }

int shared_values[] = {10, 20, 30};
static int own_values[] = {-1, -2, -3};
int *pointers[] = {shared_values + 2, own_values + 1};
extern int optional __attribute__((weak, visibility("default")));
KERNEL by_pointer(int *x) { x[ID] += *pointers[ID % 2] + (&optional ? 1000 : 0); }

extern int absent[] __attribute__((visibility("default")));
KERNEL by_undefined(int *x) { x[ID] = absent[5]; }
"""

EXPECTED = {
    "by_table": lambda x: (-x, x * x),
    "by_class": lambda x: (3 * x, x - 7),
    "by_pointer": lambda x: (x + 30, x - 2),
}


@functools.cache
def compiled(chip):
    target = ["-target", "amdgcn-amd-amdhsa", f"-mcpu={chip}", "-nogpulib", "-fvisibility=default"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.cpp").write_text(SOURCE)
        clang = ["clang", *target, "-O2", "-fno-rtti", "-fno-exceptions", "-c", "k.cpp", "-o", "k.o"]
        for command in (clang, ["ld.lld", "-shared", "k.o", "-o", "k.co"]):
            subprocess.run([ZIG, *command], cwd=folder, check=True)
        return Path(folder, "k.co").read_bytes()


@pytest.mark.parametrize("chip", [CHIPS[0], *(pytest.param(each, marks=tiers.slow) for each in CHIPS[1:])])
@pytest.mark.parametrize("name", EXPECTED)
def test_pointers_in_data_are_filled_in(chip, name):
    x = np.random.default_rng(0).integers(-1000, 1000, 64, np.int32)
    even, odd = EXPECTED[name](x)
    tz.verify.run_code_object(compiled(chip), name, 1, 64, [x])
    np.testing.assert_array_equal(x, np.where(np.arange(64) % 2, odd, even))


def test_an_undefined_symbol_is_named_where_it_is_used():
    with pytest.raises(tz.verify.EmulationError, match="offset 20 in the undefined symbol 'absent'"):
        tz.verify.run_code_object(compiled(CHIPS[0]), "by_undefined", 1, 64, [np.zeros(64, np.int32)])


@pytest.mark.parametrize(("address", "kind"), [(None, 4), (2**40, 3)])
def test_a_relocation_that_cannot_be_applied_is_refused(address, kind):
    binary = compiled(CHIPS[0])
    first = next(each for each in read_code_object(binary).relocations if each.kind == 13)
    old, new = (
        at.to_bytes(8, "little") + type.to_bytes(8, "little")
        for at, type in ((first.address, first.kind), (address or first.address, kind))
    )
    with pytest.raises(ValueError, match=f"a relocation of type {kind} at"):
        tz.verify.run_code_object(binary.replace(old, new), "by_table", 1, 64, [np.zeros(64, np.int32)])
