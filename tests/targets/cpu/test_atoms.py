"""Each atom's body against NumPy, and its instruction against its body."""

from dataclasses import replace

import numpy as np
import pytest

import terrazzo as tz
from terrazzo.host.provider import use_target
from terrazzo.host.tensors import numpy_dtype
from terrazzo.targets.cpu.host import host_paths
from terrazzo.targets.cpu.paths import EXTENDED_PATHS, PATHS

TARGETS = PATHS | EXTENDED_PATHS
ATOMS = list(dict.fromkeys(atom for path in TARGETS.values() for atom in path.atoms))
CASES = 16
NATIVE = [*host_paths().values()][::-1]

each_atom = pytest.mark.parametrize("atom", ATOMS, ids=lambda atom: f"{atom.name}-{atom.result[1]}")


@tz.kernel
def apply(a: tz.Tensor, b: tz.Tensor | None, c: tz.Tensor | None, out: tz.Tensor, atom: tz.Const[tz.Atom]):
    case = tz.program_id(0)
    operands = [x[case, tz.lanes(0, lanes)] for x, (_, lanes) in zip((a, b, c), atom.operands, strict=False)]
    out[case, tz.lanes(0, atom.result[1])] = atom(*operands)


def operands_of(atom):
    """Many codes for a conversion. For a product, integers whose sums are exact however they are rounded."""
    if not isinstance(atom, tz.MatrixAtom):
        ((dtype, lanes),) = atom.operands
        if dtype is tz.float32:  # those of the result, which it holds exactly
            codes = (np.arange(CASES * lanes) * 129).astype(f"u{atom.result[0].itemsize}")
            codes = codes.view(numpy_dtype(atom.result[0]))
            return [codes.astype(np.float32).reshape(CASES, -1)]
        return [
            np.arange(CASES * lanes).astype(f"u{dtype.itemsize}").view(numpy_dtype(dtype)).reshape(CASES, -1)
        ]
    random, limit = np.random.default_rng(0), 256 if atom.operand_dtype.is_float else 32767
    return [
        random.integers(-limit, limit + 1, (CASES, lanes)).astype(numpy_dtype(dtype))
        for dtype, lanes in atom.operands
    ]


def applied(atom, operands):
    out = np.zeros((CASES, atom.result[1]), numpy_dtype(atom.result[0]))
    with use_target(next((path for path in NATIVE if path.supports(atom)), NATIVE[0])):
        apply[CASES](*[*operands, None, None][:3], out, atom)
    return as_float64(out)


def as_float64(x):
    with np.errstate(invalid="ignore"):
        return x.astype(np.float64)


def as_matrices(vectors, layout, shape):
    matrices = np.zeros(vectors.shape)
    matrices[:, [layout(lane) for lane in range(vectors.shape[1])]] = as_float64(vectors)
    return matrices.reshape(CASES, *shape)


def assert_same(result, expected):
    np.testing.assert_array_equal(result, expected)
    numbers = ~np.isnan(expected)
    assert (np.signbit(result) == np.signbit(expected))[numbers].all()


@each_atom
def test_the_body_agrees_with_numpy(atom):
    operands = operands_of(atom)
    result = applied(replace(atom, llvm=None), operands)
    if not isinstance(atom, tz.MatrixAtom):
        assert_same(result, as_float64(*operands))
        return
    m, n, k = atom.shape
    a, b, c = map(as_matrices, operands, atom.layouts, ((m, k), (k, n), (m, n)))
    np.testing.assert_array_equal(as_matrices(result, atom.layouts[2], (m, n)), a @ b + c)


@each_atom
def test_the_instruction_agrees_with_the_body(atom):
    if not any(path.supports(atom) for path in NATIVE):
        pytest.skip(f"this host's paths lack {', '.join(atom.features)}")
    operands = operands_of(atom)
    assert_same(applied(atom, operands), applied(replace(atom, llvm=None), operands))


@each_atom
def test_the_instruction_compiles_as_it_is_tested(atom):
    path = next(name for name, path in TARGETS.items() if atom in path.atoms)
    out = np.zeros((CASES, atom.result[1]), numpy_dtype(atom.result[0]))
    assembly = apply.report(path)(*[*operands_of(atom), None, None][:3], out, atom).assembly
    assert atom.name in assembly.replace("vpermt2b", "vpermi2b")  # they differ in what they overwrite
