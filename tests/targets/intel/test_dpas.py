"""Nothing here executes DPAS, so it is held to Khronos' specification, and to Intel's compiler."""

import re

import numpy as np
import pytest
import tiers
from targets.intel import tools
from targets.intel.opencl import function_of

import terrazzo as tz
from terrazzo.targets.intel.xpu import XPU

every_atom = pytest.mark.parametrize("atom", XPU.atoms, ids=str)


def places(layout, width):
    """For each lane, the row and the column of each of its values."""
    return [[divmod(layout(lane, value), width) for value in range(layout[1].size)] for lane in range(16)]


@every_atom
def test_fragments_are_those_of_the_specification(atom):
    """cl_intel_subgroup_matrix_multiply_accumulate 1.1, for sub-groups of 16.

    Component m of `a` is a short of row m, and the work items' shorts follow each other along K. Work item n
    has column n of b, with K in order, and of the accumulator, whose component m is row m.
    """
    (a, b, c), K, per_short = atom.layouts, atom.shape[2], 2 // atom.operand_dtype.itemsize
    assert function_of(atom).count(f"matrix_mad_k{16 * per_short}") == 1 and atom.shape == (
        8,
        16,
        16 * per_short,
    )
    assert places(a, K) == [
        [(m, per_short * item + k) for m in range(8) for k in range(per_short)] for item in range(16)
    ]
    assert places(b, 16) == [[(k, item) for k in range(K)] for item in range(16)]
    assert places(c, 16) == [[(m, item) for m in range(8)] for item in range(16)]


@tz.kernel
def product(a, b, out):
    tz.set_workgroup(32)
    rows, columns, depth = tz.span(0, 16), tz.span(0, 32), tz.span(0, 64)
    out[rows, columns] = tz.dot(a[rows, depth], b[depth, columns])


@pytest.mark.parametrize("way", ["simulated", pytest.param("emulated", marks=tiers.slow)])
@every_atom
def test_a_dot_pairs_k_across_lanes_with_k_in_registers(atom, way):
    from gpu_support import running

    rng, dtype = np.random.default_rng(0), np.dtype(atom.operand_dtype.name)
    a, b = rng.integers(-9, 9, (16, 64)), rng.integers(-9, 9, (64, 32))
    out = np.zeros((16, 32), atom.accumulator_dtype.name)
    with running(f"{way} xpu"):
        product[1](a.astype(dtype), b.astype(dtype), out)
    np.testing.assert_array_equal(out, a @ b)


@tiers.slow
@tools.needed
@pytest.mark.parametrize(
    ("activations", "weights", "operand"),
    [("bf16", "fp8-block128", "bf"), ("f16", "f16", "hf"), ("int8-row", "int8-row", "b")],
)
def test_intels_compiler_makes_dpas_of_the_gemm(activations, weights, operand):
    from terrazzo.bundle.compiling.arguments import LinearOptions
    from terrazzo.bundle.compiling.compilation import compile_source

    options = LinearOptions(activations=activations, weights=weights)
    compiled = compile_source("linear", [], "xpu", options, specialized=True)
    tools.validate(compiled.link())
    code = tools.machine_code(compiled.binaries[-1].code).text
    assert re.search(rf"dpas\.8x8 \(16\|M0\)(\s+\S+){{2}}\s+r\S+:{operand}\s+r\S+:{operand}\b", code)
