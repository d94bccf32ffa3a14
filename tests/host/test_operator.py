"""Operators that a user declares: the fast path, the checks that a replay keeps, and PyTorch's tracing."""

import dataclasses
import functools
import gc
import inspect
import math
import os
import types
import weakref
from typing import NamedTuple

import numpy as np
import pytest
import torch

import terrazzo as tz
import terrazzo.integrations.torch

bodies = []
FACTOR = 2.0


@tz.kernel
def axpy_kernel(a: float, x: tz.Tensor, y: tz.Tensor, out: tz.Tensor) -> None:
    row = tz.program_id(0)
    for column in range(x.shape[1]):
        out[row, column] = a * x[row, column] + y[row, column]


@tz.operator(name="userlib::axpy")
def axpy(x: tz.Operand, y: tz.Operand, a: float = 1.0) -> tz.Operand:
    if isinstance(a, bool):
        raise TypeError("a is a bool")
    y.check(*x.check(..., "N").shape)
    out, rows = x.empty(x.shape), x.flatten()
    axpy_kernel[rows.shape[0]](a, rows, y.flatten(), out.flatten())
    return out


@tz.operator(name="userlib::accumulate", mutates="total")
def accumulate(total: tz.Operand, x: tz.Operand) -> None:
    rows = total.check(*x.shape).flatten()
    axpy_kernel[rows.shape[0]](1.0, x.flatten(), rows, rows)


@tz.operator(name="userlib::gated")
def gated(x: tz.Operand, w: tz.QuantizedOperand, *, scheme: str) -> tuple[tz.QuantizedOperand, tz.Operand]:
    total = axpy(tz.ops.linear(x, w), x, FACTOR)
    return tz.quantize(total, scheme), total


@pytest.fixture(autouse=True)
def _no_earlier_calls(monkeypatch):
    """Empties the replays, and lists in `bodies` each body that runs from then on."""
    call = tz.host.operator.Operator._call
    monkeypatch.setattr(
        tz.host.operator.Operator,
        "_call",
        lambda self, function, values: bodies.append(self.body.__name__) or call(self, function, values),
    )
    for function in (axpy, accumulate, gated):
        tz.host.operator.declarations[function].replays.clear()
    # The first call with a new kind of argument only learns its type.
    for x in (np.ones((1, 1), np.float32), torch.ones(1, 1)):
        axpy(x, x)
    torch.compiler.reset()
    bodies.clear()


def weights():
    return tz.QuantizedTensor(torch.randn(8, 8).to(torch.float8_e4m3fn), torch.rand(8, 1), "fp8-row")


@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.numpy])
def test_a_call_like_an_earlier_one_skips_the_body(convert):
    x = convert(torch.randn(2, 3, 5))
    np.testing.assert_array_equal(axpy(x, x, 2.0), 3 * x)  # recorded with one tensor as both arguments
    for _ in range(3):
        x, y = convert(torch.randn(2, 3, 5)), convert(torch.randn(2, 3, 5))
        result = axpy(y=y, x=x, a=2.0)
        assert type(result) is type(x)
        np.testing.assert_array_equal(result, 2 * x + y)
    assert bodies == ["axpy"] and list(inspect.signature(axpy).parameters) == ["x", "y", "a"]


def test_a_replay_tells_apart_all_that_the_body_can():
    x, zeros = torch.ones(2, 2), -torch.zeros(2, 2)
    assert [axpy(x, zeros, a).signbit().all().item() for a in (0.0, -0.0, 0.0)] == [False, True, False]
    assert torch.equal(axpy(x, x, 1), 2 * x)
    with pytest.raises(TypeError, match="a is a bool"):
        axpy(x, x, True)
    watched = torch.ones(2, 2, requires_grad=True)
    with torch.no_grad():
        axpy(watched, x)
    with pytest.raises(ValueError, match="x requires a gradient"):
        axpy(watched, x)
    with pytest.raises(TypeError, match="y is a list; it should be a PyTorch"):
        axpy(x, [1.0])
    with pytest.raises(ValueError, match=r"y has shape \(2, 1\); it should be \[2, 2\]"):
        axpy(x, x[:, :1])


def test_a_replay_belongs_to_its_target():
    x = torch.randn(2, 3)
    axpy(x, x)
    with tz.simulate("gfx942"):
        assert torch.equal(axpy(x, x), 2 * x) and torch.equal(axpy(-x, x), 0 * x)
    assert bodies == ["axpy"] * 2


def test_a_body_that_copies_or_reads_values_always_runs():
    @tz.operator
    def scaled_by_first(x: tz.Operand) -> tz.Operand:
        return axpy(x, x, float(x.tensor[0, 0]))

    assert [scaled_by_first(torch.full((1, 1), each)).item() for each in (1.0, 2.0, 3.0)] == [2, 6, 12]
    for _ in range(2):
        x = torch.randn(3, 2, 4).transpose(0, 1)
        assert torch.equal(axpy(x, x), 2 * x)


def test_operators_compose_and_see_a_rebound_global(monkeypatch):
    gated(torch.ones(2, 8), weights(), scheme="int8-row")
    for factor, runs in (2.0, 0), (3.0, 1), (3.0, 0):
        monkeypatch.setitem(globals(), "FACTOR", factor)
        bodies.clear()
        x, w = torch.randn(2, 8), weights()
        codes, total = gated(x, w, scheme="int8-row")
        torch.testing.assert_close(total, factor * x @ w.dequantize().T + x)
        assert torch.equal(codes.data, tz.quantize(total, "int8-row").data) and bodies.count("gated") == runs


def test_a_replay_sees_a_global_of_an_inner_operator(monkeypatch):
    @tz.operator
    def outer(x: tz.Operand, w: tz.QuantizedOperand) -> tz.Operand:
        return gated(x, w, scheme="int8-row")[1]

    x, w = torch.ones(2, 8), weights()
    before = outer(x, w), outer(x, w)
    monkeypatch.setitem(globals(), "FACTOR", 0.0)
    assert torch.equal(outer(x, w), x) and not torch.equal(before[1], x)


def test_a_replay_keeps_no_tensor_alive():
    x = torch.ones(2, 2)
    references = [weakref.ref(each) for each in (x, axpy(x, x))]
    accumulate(torch.ones(2, 2), x)
    del x
    gc.collect()
    assert [each() for each in references] == [None, None]


def test_a_replay_runs_on_a_stream_and_in_a_graph():
    x = torch.ones(2, 2)
    axpy(x, x)
    with tz.Stream() as stream:
        queued = axpy(x, x)
    stream.synchronize()
    with tz.Graph().record() as graph:
        recorded = axpy(x, x)
    x.fill_(3)
    graph.replay()
    assert (queued.tolist(), recorded.tolist(), bodies) == ([[2, 2]] * 2, [[6, 6]] * 2, ["axpy"])


def test_a_replay_still_refuses_aliasing():
    memory = torch.ones(16)
    for total, x in [(0, 8), (11, 8), (5, 8), (8, 8), (12, 8), (4, 8)]:
        arguments, before = (memory[total : total + 4], memory[x : x + 4]), memory._version
        if abs(total - x) < 4:
            with pytest.raises(ValueError, match="total shares memory with x"):
                accumulate(*arguments)
        else:
            accumulate(*arguments)
            assert memory._version > before and bodies == ["accumulate"] * (total == 0)
        bodies.clear()
    assert memory.tolist() == [2] * 8 + [1] * 4 + [2] * 4


def test_interleaved_arguments_replay_only_at_the_distance_that_was_checked():
    for _ in range(2):
        memory = torch.ones(4, 4)
        accumulate(memory[:, :2], memory[:, 2:])
        assert memory.tolist() == [[2, 2, 1, 1]] * 4
    assert bodies == ["accumulate"]
    with pytest.raises(ValueError, match="shares memory"):
        accumulate(memory[:, :2], memory[:, 1:3])


def test_a_replay_still_refuses_a_read_only_array():
    total, x = np.ones((2, 2, 2), np.float32)
    accumulate(total, x)
    total.flags.writeable = False
    with pytest.raises(ValueError, match="is read-only"):
        accumulate(total, x)


def test_a_write_that_would_go_wrong_is_an_error():
    @tz.operator
    def undeclared(total: tz.Operand, x: tz.Operand) -> None:
        accumulate(total, x)

    with pytest.raises(TypeError, match="undeclared writes to total"):
        undeclared(total := torch.ones(2, 2), torch.ones(2, 2))
    assert total.tolist() == [[1, 1]] * 2 and total._version == 0
    with pytest.raises(ValueError, match="the write was lost"):
        accumulate(torch.ones(3, 2, 4).transpose(0, 1), torch.ones(2, 3, 4))


def test_bad_declarations():
    def bare(x) -> None: ...
    def plain(x: tz.Operand) -> None: ...

    with pytest.raises(TypeError, match="x of bare has no annotation"):
        tz.operator(bare)
    with pytest.raises(ValueError, match="plain has no parameter out"):
        tz.operator(mutates="out")(plain)
    with pytest.raises(ValueError, match="should be like 'mylib::plain'"):
        tz.operator(name="plain")(plain)


def test_the_schema_comes_from_the_annotations():
    schemas = [str(getattr(torch.ops.userlib, name).default._schema) for name in ("axpy", "accumulate")]
    assert schemas == [
        "userlib::axpy(Tensor x, Tensor y, float a=1.) -> Tensor",
        "userlib::accumulate(Tensor(a0!) total, Tensor x) -> ()",
    ]
    torch.library.opcheck(torch.ops.userlib.accumulate.default, (torch.ones(2, 2), torch.ones(2, 2)))


def test_one_compiled_graph_serves_any_number_of_rows():
    w = weights()

    def block(x, running):
        codes, total = gated(axpy(x, x.sin(), 0.5), w, scheme="int8-row")
        accumulate(running, total)
        return codes.data, codes.scale

    compiled = torch.compile(block, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows, stance in (3, "default"), (5, "fail_on_recompile"):
        x, ours, theirs = torch.randn(rows, 8), torch.ones(rows, 8), torch.ones(rows, 8)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close((compiled(x, ours), ours), (block(x, theirs), theirs), rtol=0, atol=0)


def test_a_compiled_function_can_take_a_quantized_tensor_apart():
    w = weights()
    compiled = torch.compile(lambda x: axpy(x, w.scale) + w.data.float(), backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(torch.ones(8, 1)), 1 + w.scale + w.data.float())


def test_export_leaves_the_rows_unbounded():
    class Block(torch.nn.Module):
        def forward(self, x):
            weights, ids = tz.ops.moe_route(axpy(x, x), 2)
            return tz.ops.moe_sort(weights, ids, 8)[3], tz.ops.rms_norm(x)

    program = torch.export.export(Block(), (torch.randn(3, 8),), dynamic_shapes=[{0: torch.export.Dim("T")}])
    targets = {str(node.target) for node in program.graph.nodes}
    assert targets >= {"userlib.axpy.default", "terrazzo.moe_sort.default", "terrazzo.rms_norm.default"}


def test_the_autograd_hook_takes_calls_that_need_a_gradient():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return double(x.detach())

        @staticmethod
        def backward(ctx, grad):
            return double(grad)

    @tz.operator(autograd=lambda x: Double.apply(x))
    def double(x: tz.Operand) -> tz.Operand:
        return axpy(x, x)

    x = torch.randn(2, 2, requires_grad=True)
    for function in (double, torch.compile(lambda x: double(x), backend="aot_eager", fullgraph=True)):
        assert torch.equal(torch.autograd.grad(function(x), x, x)[0], 2 * x)


def compiled(function):
    return torch.compile(function, backend="aot_eager", fullgraph=True)


def exported(function, *examples, **options):
    module = type("Module", (torch.nn.Module,), {"forward": lambda self, x: function(x)})()
    return torch.export.export(module, examples, **options).module()


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


@dataclasses.dataclass
class Settings:
    factor: object = 2.0

    def scaled(self):
        return self.factor * FACTOR


class Pair(NamedTuple):
    first: float

    def scaled(self):
        return self.first * FACTOR


TABLE, SETTINGS, NAMESPACE = {"factor": 2.0}, Settings(), types.SimpleNamespace(factor=2.0)
READERS = {
    "generator": lambda: sum(FACTOR for _ in range(1)),
    "helper": logged(lambda: math.fabs(FACTOR)),
    "item": lambda: TABLE["factor"],
    "method of a dict": lambda: TABLE.get("factor"),
    "attribute": lambda: NAMESPACE.factor,
    "alias": functools.partial(lambda settings: settings.factor, SETTINGS),
    "method": SETTINGS.scaled,
    "class": lambda: Pair(tz.cdiv(3, 2)).scaled(),
    "dtypes": lambda: FACTOR * len((torch.float32, np.float32, tz.float32)),
    "unwatched environment": lambda: float(os.environ.get("SOME_FACTOR", 2)),
    "unwatched getattr": lambda: getattr(NAMESPACE, "factor", None),
    "unwatched thread count": lambda: FACTOR * bool(tz.get_num_threads()),
}


@pytest.mark.parametrize("name", READERS)
def test_a_replay_sees_all_that_its_body_reads(name, monkeypatch):
    read, x = READERS[name], torch.ones(1, 1)

    @tz.operator
    @logged
    def scaled(x: tz.Operand, more: float = 0.0, *, most: float = 0.0) -> tz.Operand:
        return axpy(x, x, read() + more + most)

    before = read()
    assert [scaled(x).item() for _ in range(3)] == [before + 1] * 3
    assert bodies.count("scaled") == (3 if "unwatched" in name else 1)
    monkeypatch.setitem(globals(), "FACTOR", 3.0)
    monkeypatch.setenv("SOME_FACTOR", "3")
    for each in (TABLE, vars(SETTINGS), vars(NAMESPACE)):
        monkeypatch.setitem(each, "factor", 3.0)
    assert scaled(x).item() == read() + 1 != before + 1


def test_a_body_that_changes_what_it_reads_always_runs():
    steps = []

    @tz.operator
    def counted(x: tz.Operand) -> tz.Operand:
        steps.append(None)
        return axpy(x, x, float(len(steps)))

    assert [counted(torch.ones(1, 1)).item() for _ in range(3)] == [2, 3, 4]


def test_a_body_that_enters_a_scope_always_runs():
    stream = tz.Stream()

    @tz.operator
    def queued(x: tz.Operand) -> tz.Operand:
        with stream:
            return axpy(x, x)

    @tz.operator
    def simulated(x: tz.Operand) -> tz.Operand:
        with tz.simulate("gfx942"):
            return axpy(x, x)

    results = [function(torch.ones(2, 3)) for function in (queued, simulated) * 2]
    stream.synchronize()
    assert all(each.eq(2).all() for each in results) and bodies.count("queued") == 2


def test_a_users_module_may_be_named_after_terrazzo():
    module = types.ModuleType("userapp.backends.terrazzo.ops")
    vars(module).update(tz=tz, axpy=axpy, factor=2.0)
    exec("@tz.operator\ndef scaled(x: tz.Operand) -> tz.Operand: return axpy(x, x, factor)", vars(module))
    assert module.scaled(torch.ones(1, 1)).item() == 3
    module.factor = 3.0
    assert module.scaled(torch.ones(1, 1)).item() == torch.ops.userapp.scaled(torch.ones(1, 1)).item() == 4


@pytest.mark.parametrize("hide", [Settings, lambda x: {"a": [x]}, lambda x: (Settings({x}),)])
def test_a_tensor_that_no_check_would_see_is_refused(hide):
    @tz.operator
    def takes_anything(x: tz.Operand, other: object) -> tz.Operand:
        return axpy(x, x)

    x = torch.ones(1, 1)
    assert takes_anything(x, hide(1.0)).item() == 2
    with pytest.raises(TypeError, match="other holds a tensor inside an object"):
        takes_anything(x, hide(x))


def test_a_tuned_kernel_takes_its_key_and_reference_inside_an_operator():
    @tz.autotune({"block": [8, 16]}, key=lambda x: x, reference=lambda x: 2 * x, progress=False)
    @tz.kernel
    def double_kernel(x: tz.Tensor, out: tz.Tensor, block: tz.Const[int]) -> None:
        out[tz.span(0, block)] = 2 * x[tz.span(0, block)]

    @tz.operator
    def doubled(x: tz.Operand) -> tz.Operand:
        out = x.empty(x.shape)
        double_kernel[1](x.flatten(0), out.flatten(0))
        return out

    for x in torch.randn(3, 2, 3):
        assert torch.equal(doubled(x), 2 * x)


def test_a_traced_call_returns_the_very_argument():
    @tz.operator(mutates="total")
    def add_to(total: tz.Operand, x: tz.Operand) -> tuple[tz.Operand, tz.Operand]:
        accumulate(total, x)
        return axpy(x, x), total

    @tz.operator(mutates="total")
    def add_and_flatten(total: tz.Operand, x: tz.Operand) -> tz.Operand:
        accumulate(total, x)
        return total.flatten()

    def chain(x):
        total, out = 0 * x, torch.zeros(2, 1, dtype=torch.int32)
        doubled, same = add_to(total, x)
        add_to(same, doubled)
        tz.ops.top_k_indices(x, 1, out=out).add_(5)
        return total, out

    x = torch.tensor([[1.0, 2.0], [4.0, 3.0]])
    for function in (chain, compiled(chain), exported(chain, x)):
        assert [each.tolist() for each in function(x)] == [(3 * x).tolist(), [[6], [5]]]
    with pytest.raises(TypeError, match="returns a view of an argument"):
        exported(lambda x: add_and_flatten(0 * x, x), torch.ones(2, 2, 2))


def test_a_traced_call_sees_the_gradients_in_a_tuple():
    @tz.operator(ignores_gradient="frozen")
    def add_firsts(xs: tuple[tz.Operand, ...], frozen: tuple[tz.Operand, ...]) -> tz.Operand:
        return axpy(xs[0], frozen[0])

    x, watched = torch.ones(1, 1), torch.ones(1, 1, requires_grad=True)
    function = compiled(lambda a, b: add_firsts((a,), (b,)))
    assert function(x, watched).item() == 2
    with pytest.raises(Exception, match="xs requires a gradient"):
        function(watched, x)


def test_export_takes_cdiv_of_a_dynamic_size_and_a_name_like_a_scales():
    @tz.operator
    def scaled(x: tz.Operand, w: tz.QuantizedOperand, w_scale: float) -> tz.Operand:
        out = x.empty(x.shape)
        axpy_kernel[tz.cdiv(2 * x.shape[0], 2)](w_scale, x, x, out)
        return out

    w, shapes = weights(), [{0: torch.export.Dim("T")}]
    function = exported(lambda x: scaled(x, w, 2.0), torch.ones(3, 2), dynamic_shapes=shapes)
    assert function(torch.ones(5, 2)).tolist() == [[3, 3]] * 5
