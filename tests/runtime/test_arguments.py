import enum
from contextlib import nullcontext
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest
import torch

import terrazzo as tz
from terrazzo.runtime.status import status


@tz.kernel
def copy(x: tz.Tensor, out: tz.Tensor):
    row = tz.program_id(0)
    for start in range(0, x.shape[1], 8):
        columns = tz.span(start, 8)
        out[row, columns] = x[row, columns].to(out.dtype)


@tz.kernel
def copy_scalar(x: tz.Tensor, out: tz.Tensor):
    out[()] = x[()]


@tz.kernel
def affine(
    out: tz.Tensor, n: int, scale: float = 2.0, *, negate: bool = False, bias: tz.Tensor | None = None
):
    value = n * scale
    if bias is not None:
        value += bias[0]
    out[0] = -value if negate else value


@tz.kernel
def spell(out: tz.Tensor, value: tz.Const[object]):
    for position, byte in enumerate(repr(value).encode()):
        out[position] = byte


@tz.kernel
def mark(out: tz.Tensor):
    out[tz.program_id(0), tz.program_id(1), tz.program_id(2)] += 1


def copied(x, shape=None):
    out = np.full(x.shape if shape is None else shape, np.nan, np.float32)
    copy[len(out)](x, out)
    return out


def grid_of_numbers():
    return np.arange(6 * 21, dtype=np.float32).reshape(6, 21)


def unaligned(x):
    result = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    result[:] = x
    return result


VIEWS = {
    "whole": lambda x: x,
    "strided": lambda x: x[::2, 1::3],
    "offset": lambda x: x[1:, 2:19],
    "transposed": lambda x: x.T,
    "one column": lambda x: x.T[:, :1],
    "no rows": lambda x: x[:0],
    "no columns": lambda x: x[:, :0],
}
NUMPY_VIEWS = VIEWS | {"reversed": lambda x: x[::-1, ::-1], "unaligned": unaligned}


class Versioned:
    def __init__(self, tensor):
        self.tensor, self.shape = tensor, tuple(tensor.shape)

    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()


class Unversioned(Versioned):
    def __dlpack__(self, stream=None):
        return self.tensor.__dlpack__()


@pytest.mark.parametrize("wrap", [np.asarray, Versioned, Unversioned])
@pytest.mark.parametrize("view", NUMPY_VIEWS)
def test_numpy_views_are_read_and_written_in_place(view, wrap):
    x, out = NUMPY_VIEWS[view](grid_of_numbers()), NUMPY_VIEWS[view](-grid_of_numbers())
    copy[len(x)](wrap(x), wrap(out))
    np.testing.assert_array_equal(out, x)


@pytest.mark.parametrize("wrap", [torch.as_tensor, Versioned, Unversioned])
@pytest.mark.parametrize("view", VIEWS)
def test_torch_views_are_written_in_place_and_nothing_around_them(view, wrap):
    whole, expected, x = torch.zeros(6, 21), torch.zeros(6, 21), VIEWS[view](torch.rand(6, 21))
    VIEWS[view](expected)[:] = x
    copy[len(x)](wrap(x), wrap(VIEWS[view](whole)))
    assert torch.equal(whole, expected)


@pytest.mark.parametrize("shape", [(1, 21), (6, 1), (1, 1)])
def test_broadcast_inputs(shape):
    x = torch.rand(shape).expand(6, 21)
    np.testing.assert_array_equal(copied(x), x)
    np.testing.assert_array_equal(copied(np.broadcast_to(x.numpy()[: shape[0], : shape[1]], (6, 21))), x)


@pytest.mark.parametrize("name", ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "int8", "bool"])
def test_narrow_dtypes_from_every_library(name):
    x = torch.linspace(-4, 4, 22).reshape(2, 11).to(getattr(torch, name))
    expected = x.float().numpy()
    for each in (x, Versioned(x), Unversioned(x), expected.astype(getattr(ml_dtypes, name, name))):
        np.testing.assert_array_equal(copied(each), expected)


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy, Versioned])
def test_tensors_without_axes(wrap):
    out = np.zeros((), np.float32)
    copy_scalar[1](wrap(np.array(3, np.float32)), wrap(out))
    assert out == 3


def test_parameters_that_need_gradients_are_read():
    x = torch.nn.Parameter(torch.rand(2, 3))
    np.testing.assert_array_equal(copied(x), x.detach())


class OnGpu(Versioned):
    def __dlpack_device__(self):
        return 2, 0


class NoCapsule(Versioned):
    def __dlpack__(self, **options):
        return "text"


def without_storage():
    x = torch.ones(2, 2)
    x.untyped_storage().resize_(0)
    return x


BAD_TENSORS = {
    "byte-swapped": lambda: np.ones((2, 2), np.dtype(np.float32).newbyteorder()),
    "byte-swapped bfloat16": lambda: np.ones((2, 2), ml_dtypes.bfloat16).view(
        np.dtype(ml_dtypes.bfloat16).newbyteorder()
    ),
    "field of a record": lambda: np.ones((2, 2), [("a", "f4"), ("b", "u1")])["a"],
    "complex": lambda: np.ones((2, 2), np.complex64),
    "objects": lambda: np.ones((2, 2), object),
    "masked": lambda: np.ma.ones((2, 2), np.float32),
    "meta": lambda: torch.ones(2, 2, device="meta"),
    "sparse": lambda: torch.ones(2, 2).to_sparse(),
    "sparse rows": lambda: torch.ones(2, 2).to_sparse_csr(),
    "negated": lambda: torch.ones(2, 2, dtype=torch.complex64).conj().imag,
    "freed": without_storage,
    "list": lambda: [[1.0, 2.0], [3.0, 4.0]],
    "number": lambda: 1.0,
    "None": lambda: None,
    "DLPack on a GPU": lambda: OnGpu(np.ones((2, 2))),
    "DLPack complex": lambda: Versioned(np.ones((2, 2), np.complex64)),
    "DLPack refused": lambda: Versioned(torch.ones(2, 2, requires_grad=True)),
    "DLPack without a capsule": lambda: NoCapsule(np.ones((2, 2))),
}


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("case", BAD_TENSORS)
def test_bad_tensors_are_refused_by_name(case):
    copied(np.ones((2, 2), ml_dtypes.bfloat16))  # a known dtype must not vouch for its look-alikes
    x = BAD_TENSORS[case]()
    with pytest.raises((TypeError, ValueError), match=r"^(the dtype of )?x "):
        copied(x, (2, 2))


@pytest.mark.parametrize("wrap", [np.asarray, Versioned])
def test_read_only_tensors_are_read_but_not_written(wrap):
    if wrap is Versioned and np.lib.NumpyVersion(np.__version__) < "2.1.0":
        pytest.skip("NumPy exports read-only arrays through DLPack from 2.1")
    x = grid_of_numbers()
    x.flags.writeable = False
    np.testing.assert_array_equal(copied(wrap(x)), x)
    with pytest.raises(ValueError, match=r"^out is read-only"):
        copy[6](-x, wrap(x))
    np.testing.assert_array_equal(x, grid_of_numbers())


def test_too_few_rows_are_an_index_error():
    with pytest.raises(IndexError, match="index 6 is outside axis 0"):
        copied(grid_of_numbers(), (7, 21))


def affine_of(*args, **kwargs):
    out = np.zeros(1)
    affine[1](out, *args, **kwargs)
    return out[0]


def test_scalars_defaults_keywords_and_none():
    assert affine_of(3) == 6
    assert affine_of(-(2**63), 1) == -(2.0**63)
    assert affine_of(1, 2**70) == 2.0**70
    assert affine_of(True, 0.1) == 0.1
    assert affine_of(np.uint8(200), np.float32(0.5), negate=np.True_) == -100
    assert affine_of(scale=3, bias=np.ones(1), n=2) == 7
    assert affine_of(2, bias=None) == 4


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("n", 1.5, TypeError),
        ("n", "3", TypeError),
        ("n", None, TypeError),
        ("n", np.ones(1), TypeError),
        ("n", 2**63, ValueError),
        ("n", np.uint64(2**63), ValueError),
        ("scale", 1j, TypeError),
        pytest.param("scale", 10**400, ValueError, id="scale-huge"),
        ("negate", 1, TypeError),
        ("bias", 1.0, TypeError),
    ],
)
def test_bad_scalars_are_refused_by_name(name, value, error):
    with pytest.raises(error, match=f"^{name} is"):
        affine_of(**{"n": 1, name: value})


def test_missing_and_unknown_arguments():
    with pytest.raises(TypeError, match=r"affine.*'n'"):
        affine_of()
    with pytest.raises(TypeError, match=r"affine.*'size'"):
        affine_of(1, size=2)


class Mode(enum.IntEnum):
    ONE = 1


@dataclass(frozen=True)
class Config:
    size: object


def test_constants_that_compare_equal_are_told_apart():
    values = [1, 1.0, True, Mode.ONE, 0.0, -0.0, (1,), (True,), Config(1), Config(1.0), None, "1", tz.int8]
    values += [tz.Layout(4, 1), tz.Layout(4, 2)]
    for value in values * 2:
        out = np.zeros(64, np.uint8)
        spell[1](out, value)
        assert out.tobytes().rstrip(b"\0").decode() == repr(value)


@pytest.mark.parametrize("value", [[1], {"a": 1}, ([1],), Config([1]), np.ones(2)], ids=repr)
def test_constants_that_can_change_are_refused(value):
    with pytest.raises(TypeError, match=r"^value holds"):
        spell[1](np.zeros(64, np.uint8), value)


@pytest.mark.parametrize("grid", [3, np.int32(3), (2, 3), (2, 3, 4), 0, (2, 0, 4)], ids=repr)
def test_each_workgroup_of_a_grid_runs_once(grid):
    out, expected = np.zeros((2, 4, 4, 4), np.int32)
    expected[tuple(slice(size) for size in (*np.atleast_1d(grid), 1, 1)[:3])] = 1
    mark[grid](out)
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize(
    "grid", [-1, (-1, -1), (), (1, 1, 1, 1), 1.0, None, [1], "1", 2**64, (2**32, 2**32)], ids=repr
)
def test_bad_grids(grid):
    with pytest.raises((TypeError, ValueError), match="grid"):
        mark[grid](np.zeros((1, 1, 1), np.int32))


def test_a_kernel_needs_a_grid_and_is_no_sequence():
    with pytest.raises(TypeError, match=r"mark\[workgroups\]"):
        mark(np.zeros((1, 1, 1), np.int32))
    with pytest.raises(TypeError, match="not iterable"):
        iter(mark)


def test_other_sizes_values_and_libraries_compile_nothing():
    copied(grid_of_numbers())
    affine_of(1)
    before = status()["compilations"]
    for shape in [(1, 1), (3, 8), (2, 131)]:
        x = torch.rand(shape)
        np.testing.assert_array_equal(copied(x), x)
        np.testing.assert_array_equal(copied(x.numpy()[::-1]), x.numpy()[::-1])
        assert affine_of(shape[1], 0.5) == shape[1] / 2
    assert status()["compilations"] == before


def test_offsets_beyond_32_bits():
    pool = np.zeros((3, 2**30 + 8), np.int8)[:, :4]  # its pages are never touched
    pool[2] = 7
    np.testing.assert_array_equal(copied(pool), pool)


@tz.program
def copy_all(x: tz.Tensor, out: tz.Tensor):
    copy[x.shape[0]](x, out)


@pytest.mark.parametrize("launch", [copy[2], copy_all], ids=["kernel", "program"])
@pytest.mark.parametrize("is_queued", [False, True])
def test_autograd_sees_what_is_written_and_nothing_else(launch, is_queued):
    leaf, x, saved = torch.ones(2, 3, requires_grad=True), torch.full((2, 3), -2.0), torch.ones(2, 3)
    for _ in range(2):  # the second call finds its code
        of_input, of_output = (leaf * x).sum(), (leaf * saved).sum()
        with tz.Stream() if is_queued else nullcontext():
            launch(x, saved[:])
        tz.synchronize()
        assert torch.equal(torch.autograd.grad(of_input, leaf)[0], saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            of_output.backward()


def test_each_replay_of_a_graph_moves_the_version_counters_of_what_it_writes():
    x, out, last, graph = torch.eye(2), torch.ones(2, 2), torch.ones(2, 2), tz.Graph()
    tz.ops.linear(x, x)  # so that the recorded call is a repeat
    with graph.record():
        copy[2](x, out)
        product = tz.ops.linear(out, x)
        tz.copy(last, product)
    tensors = x, out, product, last
    before = [each._version for each in tensors]
    graph.replay()
    assert [each._version - old for each, old in zip(tensors, before, strict=True)] == [0, 1, 1, 1]


def test_a_queued_function_moves_the_version_counters_of_its_writes():
    x, out, stream, graph = torch.full((2,), -3.0), torch.ones(2), tz.Stream(), tz.Graph()
    source, destination = x.numpy(), out.numpy()
    with graph.record():
        stream.call(lambda: np.copyto(destination, source), reads=x, writes=[out, destination])
    assert (x._version, out._version) == (0, 1)
    graph.replay()
    tz.synchronize()
    assert (x._version, out._version) == (0, 2) and torch.equal(out, x)
